//! The head and the sampler, launched one by one and as graphs.

use baton_model::{Backend, Pick, Picked, Read, Sampling, Steering};

use crate::blocks::FP8;
use crate::layer::{Block, Shapes};
use crate::rig::{Slice, rigs};

/// At this width every normed value is exact in bf16, so both back ends see the same logits.
const EXACT: Shapes = Shapes { hidden: 128, ..FP8 };

/// A different kind of read for each index.
fn read(offset: u32, index: u32) -> Read {
    let (temperature, top_k, top_p) = [
        (1.0, 0, 1.0),
        (0.0, 0, 1.0),
        (0.7, 20, 0.9),
        (1.5, 5, 1.0),
        (1.0, 0, 0.3),
        (1e-4, 0, 1.0),
        (2.0, 1, 1.0),
    ][index as usize % 7];
    let min_p = [0.0, 0.0, 0.2][index as usize % 3];
    let pick = Pick::Sample(Sampling { temperature, top_k, top_p, min_p, seed: index.into() });
    Read { offset, pick, logprobs: [Some(3), None, Some(0), Some(20)][index as usize % 4] }
}

fn decodes(count: u32, position: u32, sampled: bool) -> Vec<Slice> {
    let slice = |row| Slice {
        reads: vec![read(0, row + count)],
        sampled,
        ..Slice::new(row, position..position + 1)
    };
    (0..count).map(slice).collect()
}

fn assert_same(got: &[Picked], want: &[Picked]) {
    assert_eq!(got.len(), want.len());
    let tokens =
        |picked: &Picked| (picked.token, picked.top.iter().map(|top| top.0).collect::<Vec<_>>());
    let logprobs = |picked: &Picked| {
        picked.top.iter().map(|top| top.1).chain(picked.logprob).collect::<Vec<_>>()
    };
    for (index, (got, want)) in got.iter().zip(want).enumerate() {
        let (ours, theirs) = (logprobs(got), logprobs(want));
        let close = ours.len() == theirs.len()
            && ours.iter().zip(theirs).all(|(a, b)| (a - b).abs() < 1e-3);
        assert!(close && tokens(got) == tokens(want), "read {index}: {got:?}, not {want:?}");
    }
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn draws_and_logprobs_match_the_cpu() {
    for vocab in [63, 4097, 49_155, 151_936] {
        let (mut cpu, mut gpu) = rigs(&Shapes { vocab, ..EXACT });
        let scored = |tokens: u32| {
            let given = |offset| Read {
                pick: Pick::Given(offset * 31 % vocab as u32),
                ..read(offset, offset)
            };
            let reads = (1..tokens - 1).map(given).chain([read(tokens - 1, tokens)]).collect();
            vec![Slice::new(1, 0..2), Slice { reads, ..Slice::new(0, 0..tokens) }]
        };
        let batches = [0, 1, 2, 3, 7, 8, 9, 127, 129, 257].map(|count| decodes(count, 0, false));
        for slices in batches.into_iter().chain([2, 5, 130].map(scored)) {
            cpu.launch(Block::Sample, &slices);
            gpu.launch(Block::Sample, &slices);
            assert_same(&gpu.finish(), &cpu.finish());
        }
    }
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn steered_draws_match_the_cpu() {
    for vocab in [63, 4097, 151_936] {
        let (mut cpu, mut gpu) = rigs(&Shapes { vocab, ..EXACT });
        (cpu.steered, gpu.steered) = (true, true);
        let mut random = fastrand::Rng::with_seed(3);
        for count in [1, 9, 130, 3] {
            let steering = |read: u32| {
                let [repeated, allowed] = [read % 2, read % 3].map(|unused| {
                    let words = if unused == 0 { vocab.div_ceil(32) } else { 0 };
                    (0..words).map(|_| random.u32(..)).collect()
                });
                let tokens = (0..vocab as u32).step_by(1 + 17 * read as usize);
                let offsets = tokens.map(|token| (token, (4.0 * random.f32() - 1.0).max(0.0).ln()));
                Steering { read, repeated, repetition: 1.7, offsets: offsets.collect(), allowed }
            };
            let steerings: Vec<_> = (0..count).filter(|read| read % 5 != 4).map(steering).collect();
            cpu.launch(Block::Sample, &decodes(count, 0, false));
            gpu.launch(Block::Sample, &decodes(count, 0, false));
            cpu.device.steer(&steerings).unwrap();
            gpu.device.steer(&steerings).unwrap();
            assert_same(&gpu.finish(), &cpu.finish());
        }
    }
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn a_step_goes_on_from_tokens_that_the_host_has_not_read() {
    let (mut cpu, mut gpu) = rigs(&EXACT);
    for count in [1, 5, 40] {
        gpu.launch(Block::Sample, &decodes(count, 0, false));
        for position in 0..4 {
            gpu.launch(Block::Sample, &decodes(count, position + 1, true));
            cpu.launch(Block::Sample, &decodes(count, position, position > 0));
            assert_same(&gpu.finish(), &cpu.finish());
        }
        gpu.finish();
    }
}
