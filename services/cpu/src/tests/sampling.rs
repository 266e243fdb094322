//! The sampler's distribution and filters.

use std::collections::BTreeSet;

use baton_model::sampling::gumbel;

use super::*;
use crate::sampler::pick;

const PROBABILITIES: [f32; 6] = [0.05, 0.4, 0.1, 0.25, 0.1, 0.1];

fn sampling(temperature: f32, top_k: u32, top_p: f32) -> Sampling {
    Sampling { temperature, top_k, top_p, min_p: 0.0, seed: 7 }
}

fn draw(logits: &[f32], sampling: Sampling, position: u32) -> u32 {
    pick(logits, &Read { offset: 0, pick: Pick::Sample(sampling), logprobs: None }, None, position)
        .token
}

fn draws(sampling: Sampling, count: u32) -> impl Iterator<Item = u32> {
    (0..count).map(move |position| draw(&PROBABILITIES.map(f32::ln), sampling, position))
}

fn drawn(sampling: Sampling) -> Vec<u32> {
    draws(sampling, 500).collect::<BTreeSet<_>>().into_iter().collect()
}

#[test]
fn draws_follow_the_tempered_distribution() {
    for temperature in [0.5, 1.0, 2.0] {
        let mut shares = [0.0; 6];
        draws(sampling(temperature, 0, 1.0), 20_000).for_each(|id| shares[id as usize] += 5e-5);
        let tempered = PROBABILITIES.map(|p| p.powf(1.0 / temperature));
        for (share, expected) in shares.iter().zip(tempered) {
            assert!((share - expected / tempered.iter().sum::<f32>()).abs() < 0.01, "{shares:?}");
        }
    }
}

#[test]
fn top_k_keeps_the_largest_with_their_ties() {
    assert_eq!(drawn(sampling(1.0, 1, 1.0)), [1]);
    assert_eq!(drawn(sampling(1.0, 2, 1.0)), [1, 3]);
    assert_eq!(drawn(sampling(1.0, 3, 1.0)), [1, 2, 3, 4, 5]);
    assert_eq!(drawn(sampling(1.0, 99, 1.0)), [0, 1, 2, 3, 4, 5]);
}

#[test]
fn top_p_keeps_the_token_that_reaches_it_with_its_ties() {
    assert_eq!(drawn(sampling(1.0, 0, 1e-9)), [1]);
    assert_eq!(drawn(sampling(1.0, 0, 0.41)), [1, 3]);
    assert_eq!(drawn(sampling(1.0, 0, 0.66)), [1, 2, 3, 4, 5]);
    assert_eq!(drawn(sampling(1.0, 0, 0.96)), [0, 1, 2, 3, 4, 5]);
}

#[test]
fn top_p_is_a_share_of_what_temperature_and_top_k_leave() {
    assert_eq!(drawn(sampling(1.0, 2, 0.6)), [1]);
    assert_eq!(drawn(sampling(0.5, 0, 0.6)), [1]);
}

#[test]
fn the_draw_is_the_largest_logit_plus_the_shared_noise() {
    let mut rng = fastrand::Rng::with_seed(4);
    let logits: Vec<f32> = (0..1000).map(|_| rng.f32() * 30.0).collect();
    for position in 0..200 {
        let sampling = Sampling { seed: rng.u64(..), ..sampling(0.8, 0, 1.0) };
        let noisy = |&id: &u32| logits[id as usize] / 0.8 + gumbel(sampling.key(position), id);
        let best = (0..1000).max_by(|a, b| noisy(a).total_cmp(&noisy(b)));
        assert_eq!(Some(draw(&logits, sampling, position)), best);
    }
}

#[test]
fn zero_and_tiny_temperatures_take_the_likeliest() {
    assert_eq!(draw(&[1.0, 3.0, 3.0], Sampling::GREEDY, 0), 1);
    assert_eq!(drawn(sampling(1e-4, 0, 0.9)), [1]);
    assert_eq!(drawn(sampling(1e-42, 0, 1.0)), [1]);
}

#[test]
fn nan_logits_still_give_a_token_of_the_vocabulary() {
    for sampling in [Sampling::GREEDY, sampling(1.0, 2, 0.5)] {
        assert!(draw(&[f32::NAN; 3], sampling, 0) < 3);
    }
}

#[test]
fn logprobs_ignore_temperature_and_filters() {
    let read = Read { offset: 0, pick: Pick::Sample(sampling(0.3, 1, 0.5)), logprobs: Some(3) };
    let picked = pick(&PROBABILITIES.map(|p| p.ln() + 9.0), &read, None, 0);
    assert_eq!(picked.top.iter().map(|&(id, _)| id).collect::<Vec<_>>(), [1, 3, 2]);
    for (id, logprob) in picked.top.into_iter().chain([(picked.token, picked.logprob.unwrap())]) {
        assert!((logprob.exp() - PROBABILITIES[id as usize]).abs() < 1e-6);
    }
}

#[test]
fn min_p_keeps_what_is_nearly_as_likely_as_the_best_after_temperature() {
    let drawn = |temperature, top_p, min_p| {
        let sampling = Sampling { min_p, ..sampling(temperature, 0, top_p) };
        let logits = [0.4f32, 0.1, 0.3, 0.2].map(f32::ln);
        let read = Read { offset: 0, pick: Pick::Sample(sampling), logprobs: None };
        let tokens = (0..300).map(|position| pick(&logits, &read, None, position).token);
        Vec::from_iter(tokens.collect::<std::collections::BTreeSet<_>>())
    };
    assert_eq!(drawn(1.0, 1.0, 0.4), [0, 2, 3]);
    assert_eq!(drawn(0.5, 1.0, 0.4), [0, 2]);
    assert_eq!(drawn(1.0, 1.0, 1.0), [0]);
    assert_eq!(drawn(1.0, 0.75, 0.4), [0, 2], "top-p is a share of what min-p leaves");
}
