//! From one row of logits to a token, by the rule in [`baton_model::sampling`].

use baton_model::sampling::gumbel;
use baton_model::{Pick, Picked, Read, Sampling, Steering};

use crate::kernels::math;

/// More than the widest gap between two values of [`gumbel`]. A token that far behind cannot win.
const NOISE_RANGE: f32 = 20.0;

/// Answers `read` for the token at `position`. Logits that are NaN still give a valid id.
pub fn pick(logits: &[f32], read: &Read, steering: Option<&Steering>, position: u32) -> Picked {
    let token = match (read.pick, steering) {
        (Pick::Given(token), _) => token,
        (Pick::Sample(sampling), None) => draw(logits, &sampling, position),
        (Pick::Sample(sampling), Some(steering)) => {
            let mut steered = logits.to_vec();
            steering.apply(&mut steered);
            draw(&steered, &sampling, position)
        }
    };
    let Some(count) = read.logprobs else {
        return Picked { token, logprob: None, top: Vec::new() };
    };
    let max = math::max(logits);
    let log_total = math::exponentiate(&mut logits.to_vec(), 1.0).ln();
    let logprob = |logit: f32| logit - max - log_total;
    let top = largest(logits, count.into()).into_iter().map(|(id, logit)| (id, logprob(logit)));
    Picked { token, logprob: Some(logprob(logits[token as usize])), top: top.collect() }
}

/// The few largest values with their indices, best first. Ties go to the lower index.
pub fn largest(values: &[f32], count: usize) -> Vec<(u32, f32)> {
    let mut best: Vec<(u32, f32)> = Vec::with_capacity(count + 1);
    for (index, &value) in (0..).zip(values) {
        if best.len() < count || best.last().is_some_and(|&(_, least)| value > least) {
            best.insert(best.partition_point(|&(_, other)| other >= value), (index, value));
            best.truncate(count);
        }
    }
    best
}

fn draw(logits: &[f32], sampling: &Sampling, position: u32) -> u32 {
    let max = math::max(logits);
    if sampling.temperature == 0.0 || max == f32::INFINITY {
        return logits.iter().position(|&logit| logit == max).unwrap_or(0) as u32;
    }
    let scaled = |logit: f32| (logit - max) / sampling.temperature;
    let (floor, key) = (least_kept(logits, max, sampling, scaled), sampling.key(position));
    let mut best = (0, f32::NEG_INFINITY);
    for (token, &logit) in (0..).zip(logits) {
        if logit >= floor && scaled(logit) > -NOISE_RANGE {
            let noisy = scaled(logit) + gumbel(key, token);
            if noisy > best.1 {
                best = (token, noisy);
            }
        }
    }
    best.0
}

/// The smallest logit that min-p, top-k and top-p let through.
fn least_kept(logits: &[f32], max: f32, sampling: &Sampling, scaled: impl Fn(f32) -> f32) -> f32 {
    let falling = |a: &f32, b: &f32| b.total_cmp(a);
    let mut floor = max + sampling.temperature * sampling.min_p.ln();
    if (1..logits.len()).contains(&(sampling.top_k as usize)) {
        floor = floor
            .max(*logits.to_vec().select_nth_unstable_by(sampling.top_k as usize - 1, falling).1);
    }
    if sampling.top_p == 1.0 {
        return floor;
    }
    let mut kept: Vec<f32> = logits.iter().copied().filter(|&logit| logit >= floor).collect();
    let mass = |logit: f32| f64::from(scaled(logit).exp());
    let total: f64 = kept.iter().map(|&logit| mass(logit)).sum();
    let mut wanted = total * f64::from(sampling.top_p);
    // Tokens below this hold less than the share left out even all together, so need no sorting.
    let slight = ((total - wanted) / (2 * kept.len()) as f64).ln() as f32;
    kept.retain(|&logit| scaled(logit) >= slight);
    kept.sort_unstable_by(falling);
    let last = kept.into_iter().find(|&logit| {
        wanted -= mass(logit);
        wanted <= 0.0
    });
    last.unwrap_or(floor)
}
