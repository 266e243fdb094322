//! Plans: which requests a run sends, and when. The same options always give the same lengths and
//! arrival times, so two servers face the same work.

use std::time::Duration;

use rand_mt::Mt;

use crate::options::Lengths;
use crate::prompt::{Block, Source};

/// One run.
pub struct Plan {
    /// How hard it pushes, such as "8 users".
    pub load: String,
    /// What it sends, in words.
    pub workload: String,
    pub window: Window,
    /// In order of their starts.
    pub lanes: Vec<Lane>,
}

/// The part of a run that is timed.
#[derive(Clone, Copy, PartialEq)]
pub enum Window {
    Whole,
    /// From when the last reply is generating until the first one ends.
    Generation,
}

/// Requests sent one after another: a user's, or a single arrival.
pub struct Lane {
    pub start: Duration,
    pub requests: Vec<Request>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub prompt: Source,
    pub output: u32,
}

pub fn users(count: u32, rounds: u32, lengths: &Lengths) -> Plan {
    let lane = |user| Lane { start: Duration::ZERO, requests: requests(user, rounds, lengths) };
    let lanes = (0..count).map(lane).collect();
    Plan { load: name_users(count), workload: describe(lengths), window: Window::Whole, lanes }
}

/// Every reply has the full length, as the first to end closes the window.
pub fn generation(count: u32, lengths: &Lengths) -> Plan {
    let mut plan = users(count, 1, lengths);
    plan.lanes.iter_mut().for_each(|lane| lane.requests[0].output = lengths.output);
    Plan { load: format!("{count} generating"), window: Window::Generation, ..plan }
}

/// The gaps are scaled to a mean of exactly `1 / rate`, so a short run offers the rate it names.
pub fn poisson(rate: f64, count: u32, lengths: &Lengths) -> Plan {
    let mut random = fastrand::Rng::with_seed(0);
    let gaps: Vec<f64> = (0..count).map(|_| -(1.0 - random.f64()).ln()).collect();
    let scale = f64::from(count) / rate / gaps.iter().sum::<f64>();
    let mut plan = users(count, 1, lengths);
    let mut clock = 0.0;
    for (lane, gap) in plan.lanes.iter_mut().zip(gaps) {
        lane.start = Duration::from_secs_f64(clock);
        clock += gap * scale;
    }
    Plan { load: format!("{rate} req/s"), ..plan }
}

/// Short requests, no longer than the first of `plan`, so they fit wherever it does.
pub fn warm_up(count: u32, plan: &Plan) -> Plan {
    let first = &plan.lanes[0].requests[0];
    let (input, output) = (first.prompt.tokens().clamp(1, 512), first.output.min(16));
    let lengths = Lengths { input, output, spread: 0, prefix_tokens: None, prefixes: 1 };
    Plan { load: "warm-up".into(), ..users(count, 2, &lengths) }
}

pub fn name_users(count: u32) -> String {
    format!("{count} user{}", if count == 1 { "" } else { "s" })
}

/// Draws as Python's `random.Random(user).uniform` does, which gives the very lengths that
/// `bench/load.py` sends. With other draws, a run of a few requests would not compare with it.
fn requests(user: u32, rounds: u32, lengths: &Lengths) -> Vec<Request> {
    let mut random = Mt::new_with_key([user]);
    let spread = f64::from(lengths.spread) / 100.0;
    let mut vary = |mean: u32| {
        let bits = u64::from(random.next_u32() >> 5) << 26 | u64::from(random.next_u32() >> 6);
        let factor = 1.0 - spread + 2.0 * spread * bits as f64 / (1u64 << 53) as f64;
        ((f64::from(mean) * factor).round() as u32).max(1)
    };
    let id = u64::from(user % lengths.prefixes);
    let shared = Vec::from_iter(lengths.prefix_tokens.map(|tokens| Block { id, tokens }));
    let request = |_| Request {
        prompt: Source::Random { shared: shared.clone(), fresh: vary(lengths.input) },
        output: vary(lengths.output),
    };
    (0..rounds).map(request).collect()
}

fn describe(lengths: &Lengths) -> String {
    let Lengths { input, output, spread, prefix_tokens, prefixes } = lengths;
    let prefix = prefix_tokens.map(|tokens| format!(", after {tokens} shared in {prefixes} ways"));
    format!("{input} in, {output} out, ±{spread}%{}", prefix.unwrap_or_default())
}
