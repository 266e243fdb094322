//! Served on a GPU, a model scores tokens as it does on the CPU, to within rounding. Rounding may
//! change which token is drawn, so the CPU scores whatever the GPU generated.
//!
//! `BATON_SMOLLM2` may name a folder that holds SmolLM2, for a machine with no network.

use std::sync::RwLock;

use baton_tests::{Cluster, Folder, Golden, Reply, Seeded, Via, random_ids, with};
use serde_json::json;

use crate::greedy;

/// Read by tests that share the GPU, and written by one that fills it.
pub static GPU: RwLock<()> = RwLock::new(());

/// Small enough for these tests to share one GPU.
const ON_GPU: [&str; 4] =
    ["--device=cuda", "--groups=1", "--max-sequences=64", "--cache-tokens=32768"];

/// Bounds on the mean distance of log-probabilities, in nats. Single tokens stray further, where
/// rounding changes which experts they go to.
pub const BF16: f32 = 0.03;
pub const FP8: f32 = 0.10;
/// How many times the bound one request's own mean may be.
const ONE_REQUEST: f32 = 3.0;
const OUTPUT: usize = 32;

#[test]
#[ignore = "needs a Hopper GPU"]
fn llama_scores_as_on_the_cpu() {
    agrees(Seeded::Llama, BF16);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn granitemoe_scores_as_on_the_cpu() {
    agrees(Seeded::GraniteMoe, BF16);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn mixtral_scores_as_on_the_cpu() {
    agrees(Seeded::Mixtral, BF16);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn qwen2_scores_as_on_the_cpu() {
    agrees(Seeded::Qwen2, BF16);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn qwen3_scores_as_on_the_cpu() {
    agrees(Seeded::Qwen3, BF16);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn qwen3_moe_scores_as_on_the_cpu() {
    agrees(Seeded::Qwen3Moe, BF16);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn qwen3_in_fp8_scores_as_on_the_cpu() {
    agrees(Seeded::Qwen3Fp8, FP8);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn qwen3_moe_in_fp8_scores_as_on_the_cpu() {
    agrees(Seeded::Qwen3MoeFp8, FP8);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn qwen3_next_in_fp8_scores_as_on_the_cpu() {
    agrees(Seeded::Qwen3NextFp8, FP8);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn deepseek_in_fp8_scores_as_on_the_cpu() {
    agrees(Seeded::DeepSeekV3Fp8, FP8);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn smollm2_says_what_was_recorded() {
    let _shared = GPU.read();
    let golden = Golden::smollm2();
    let model = std::env::var("BATON_SMOLLM2").unwrap_or(golden.model.clone());
    let cluster = Cluster::up(&model, &ON_GPU);
    golden.check(&cluster, Via::Grpc, &cluster.ask_alone(Via::Grpc, &golden.requests()));
    let together = cluster.ask_together(Via::HttpStream, &golden.requests());
    golden.check(&cluster, Via::HttpStream, &together);
    cluster.returns_to_baseline();
}

fn agrees(kind: Seeded, bound: f32) {
    let _shared = GPU.read();
    let folder = Folder::of(kind);
    let (cpu, gpu) = (Cluster::up(folder.path(), &[]), Cluster::up(folder.path(), &ON_GPU));
    let few = [1, 2, 63, 64, 65, 129, 300, 1111];
    let many: Vec<_> = (0..45).map(|index| 1 + index * 37 % 250).chain([2500]).collect();
    let (scored, plain) = (json!({ "echo": true }), json!({ "logprobs": null }));
    // The last run repeats the seed of the one before, so its prompts come from the prefix cache.
    let runs = [
        ("scored alone", 100, &few[..], &scored, false),
        ("generated alone", 200, &few, &json!({}), false),
        ("scored together", 300, &many, &scored, true),
        ("together without logprobs", 400, &many, &plain, true),
        ("cached together", 400, &many, &json!({}), true),
    ];
    let mut failed = Vec::new();
    for (name, seed, lengths, fields, together) in runs {
        let cases = || (seed..).zip(lengths.iter().copied());
        let request = |(seed, length)| with(&greedy(seed, length, OUTPUT), fields.clone());
        let requests: Vec<_> = cases().map(request).collect();
        let ask = if together { Cluster::ask_together } else { Cluster::ask_alone };
        let replies = ask(&gpu, Via::Grpc, &requests);

        assert!(replies.iter().all(|reply| reply.ids.len() == OUTPUT));
        let judge = |((seed, length), reply)| distances(&cpu, &random_ids(seed, length), reply);
        let each: Vec<_> = cases().zip(&replies).map(judge).collect();
        let all = mean(&each.concat());
        let worst = each.iter().map(|errors| mean(errors)).fold(0.0, f32::max);
        println!("{}, {name}: mean error {all:.4}, worst request {worst:.4}", kind.name());
        if !(all <= bound && worst <= ONE_REQUEST * bound) {
            failed.push(name);
        }
    }
    assert!(failed.is_empty(), "past the bound of {bound}: {failed:?}");
    gpu.returns_to_baseline();
}

/// For each token, how far its log-probability is from the CPU's. For a generated one, at least how
/// far the CPU puts it below the best.
pub fn distances(cpu: &Cluster, prompt: &[u32], reply: &Reply) -> Vec<f32> {
    let output = reply.ids.len();
    let tokens = [prompt, &reply.ids].concat();
    let request = json!({ "prompt": tokens, "max_tokens": 0, "echo": true, "logprobs": 1 });
    let reference = cpu.ask(Via::Grpc, &request).scores;

    let mut distances: Vec<_> =
        reference.iter().rev().take(output).map(|score| score.best - score.logprob).collect();
    distances.resize(output.max(reply.scores.len()), 0.0);
    let pairs = reply.scores.iter().rev().zip(reference.iter().rev());
    for (distance, (got, want)) in distances.iter_mut().zip(pairs) {
        assert!(got.logprob.is_finite(), "a log-probability is {}", got.logprob);
        *distance = distance.max((got.logprob - want.logprob).abs());
    }
    distances
}

pub fn mean(values: &[f32]) -> f32 {
    values.iter().sum::<f32>() / values.len() as f32
}
