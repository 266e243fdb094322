//! Whole clusters as real processes. `golden` downloads two real models; the rest use seeded ones.
//!
//! To run these where there is no Cargo, copy this executable and `baton`, and set `BATON_BIN`.

mod access;
mod bad_input;
mod by_hand;
mod calls;
mod chaos;
mod clients;
mod download;
mod drains;
mod faults;
mod features;
mod golden;
mod gpu;
mod gpu_groups;
mod gpu_handoff;
mod groups;
mod handoff;
mod handoff_faults;
mod hybrid;
mod invariance;
mod kubernetes;
mod lifecycle;
mod logs;
mod metrics;
mod partitions;
mod pauses;
mod plan;
mod ports;
mod probes;
mod recovery;
mod rules;
mod saturation;
mod traces;

use baton_tests::random_ids;
use serde_json::{Value, json};

/// A greedy request of exactly these sizes, with log-probabilities. Other seeds share no prefix.
fn greedy(seed: u64, prompt: usize, output: usize) -> Value {
    json!({
        "prompt": random_ids(seed, prompt), "max_tokens": output,
        "temperature": 0, "ignore_eos": true, "logprobs": 1,
    })
}
