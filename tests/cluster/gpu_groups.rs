//! Groups of ranks on a GPU, which they may share, against the CPU. Ranks that share one take
//! milliseconds a layer, so each test runs only some dozens of steps.

use std::process::Command;

use baton_tests::{Cluster, Folder, Seeded, Signal, Via, baton, random_ids, signal, with};
use serde_json::json;

use crate::gpu::{BF16, FP8, GPU, distances, mean};
use crate::greedy;

const STRATEGIES: [&str; 3] = ["one-sided", "nccl-send-recv", "nccl-all-gather"];

/// Small enough for these tests to share one GPU.
const SMALL: &str = "--cache-tokens=8192";

fn up(folder: &Folder, options: &[&str]) -> Command {
    let mut command = baton(&["up", folder.path(), "--device=cuda", "--groups=1"]);
    command.arg("--max-sequences=8").args(options);
    command
}

/// One request beside empty ranks, and then several on each rank.
fn agrees(gpu: &Cluster, folder: &Folder, bound: f32, what: &str) {
    let cpu = Cluster::up(folder.path(), &[]);
    let mut errors = Vec::new();
    for cases in [&[(1, 70)][..], &[(2, 1), (3, 700), (4, 65), (5, 2), (6, 129), (7, 33)]] {
        let request = |&(seed, length)| with(&greedy(seed, length, 12), json!({ "echo": true }));
        let replies = gpu.ask_together(Via::Grpc, &cases.iter().map(request).collect::<Vec<_>>());
        for (&(seed, length), reply) in cases.iter().zip(&replies) {
            assert_eq!(reply.ids.len(), 12);
            errors.push(distances(&cpu, &random_ids(seed, length), reply));
        }
    }
    let generated: Vec<_> = errors.iter().flat_map(|errors| &errors[..12]).copied().collect();
    let (all, generated) = (mean(&errors.concat()), mean(&generated));
    println!("{what}: mean error {all:.4}, and {generated:.4} over generated tokens");
    assert!(all <= bound && generated <= 2.0 * bound, "{what} is past the bound of {bound}");
    gpu.returns_to_baseline();
}

fn all_use(gpu: &Cluster, strategy: &str) {
    assert!(gpu.workers().iter().all(|worker| worker["strategy"] == strategy), "not {strategy}");
}

fn serves_by(strategy: &str) {
    let _shared = GPU.read();
    for (kind, bound) in [(Seeded::Qwen3MoeFp8, FP8), (Seeded::GraniteMoe, BF16)] {
        let folder = Folder::of(kind);
        for ranks in ["--ranks=2", "--ranks=4"] {
            let gpu = Cluster::start(&mut up(&folder, &[SMALL, ranks, "--strategy", strategy]));
            all_use(&gpu, strategy);
            agrees(&gpu, &folder, bound, &format!("{} {ranks} by {strategy}", kind.name()));
        }
    }
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn one_sided_ranks_score_as_the_cpu() {
    serves_by("one-sided");
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn nccl_send_recv_ranks_score_as_the_cpu() {
    serves_by("nccl-send-recv");
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn nccl_all_gather_ranks_score_as_the_cpu() {
    serves_by("nccl-all-gather");
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn tensor_parallel_ranks_score_as_the_cpu() {
    let _shared = GPU.read();
    for (kind, ranks, strategy, bound) in [
        (Seeded::GraniteMoe, "2", "one-sided", BF16),
        (Seeded::Qwen3Moe, "2", "nccl-send-recv", BF16),
        (Seeded::Qwen3MoeFp8, "4", "one-sided", FP8),
        (Seeded::Qwen3MoeFp8, "4", "nccl-send-recv", FP8),
    ] {
        let folder = Folder::of(kind);
        let options = [SMALL, "--tensor-parallel", ranks, "--strategy", strategy];
        let gpu = Cluster::start(&mut up(&folder, &options));
        agrees(&gpu, &folder, bound, &format!("{} over {ranks} by {strategy}", kind.name()));
    }
}

/// Every rank holds the shared expert, which must count once.
fn serves_however_it_is_split(kind: Seeded) {
    let _shared = GPU.read();
    let folder = Folder::of(kind);
    for split in [
        ["--ranks=2", "--strategy=one-sided"],
        ["--ranks=3", "--strategy=nccl-all-gather"],
        ["--tensor-parallel=2", "--strategy=one-sided"],
    ] {
        let gpu = Cluster::start(up(&folder, &split).arg(SMALL));
        agrees(&gpu, &folder, FP8, &format!("{} with {split:?}", kind.name()));
    }
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn deepseek_ranks_score_as_the_cpu() {
    serves_however_it_is_split(Seeded::DeepSeekV3Fp8);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn qwen3_next_ranks_score_as_the_cpu() {
    serves_however_it_is_split(Seeded::Qwen3NextFp8);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn an_exchange_aborted_during_decode_frees_the_ranks_and_they_serve_again() {
    let _shared = GPU.read();
    let folder = Folder::of(Seeded::Qwen3MoeFp8);
    for strategy in STRATEGIES {
        let mut command = up(&folder, &[SMALL, "--ranks=2", "--strategy", strategy]);
        let gpu = Cluster::start(command.env("BATON_FAULTS", "abort-at-step:1:9"));
        agrees(&gpu, &folder, FP8, &format!("aborted {strategy}"));
        assert!(gpu.each("epoch").iter().all(|&epoch| epoch > 1));
    }
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn a_warmup_shape_without_memory_is_skipped() {
    let _shared = GPU.read();
    let folder = Folder::of(Seeded::Qwen3MoeFp8);
    for strategy in STRATEGIES {
        let mut command = up(&folder, &[SMALL, "--ranks=2", "--strategy", strategy]);
        let gpu =
            Cluster::start(command.env("BATON_FAULTS", "between-dispatch-and-combine:1:3000"));
        gpu.process.logged("serving only what was proved");
        agrees(&gpu, &folder, FP8, &format!("{strategy} in smaller steps"));
    }
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn all_ranks_fall_back_alike_when_peer_access_fails_on_one() {
    let _shared = GPU.read();
    let folder = Folder::of(Seeded::Qwen3MoeFp8);
    for fault in ["peer-access-absent:1", "peer-writes-dropped:1", "probe-error:0"] {
        let gpu = Cluster::start(up(&folder, &[SMALL, "--ranks=2"]).env("BATON_FAULTS", fault));
        gpu.process.logged("passed over one-sided");
        all_use(&gpu, "nccl-send-recv");
        agrees(&gpu, &folder, FP8, fault);
    }
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn a_failed_one_sided_workspace_in_58_layers_is_tried_once_and_costs_no_pages() {
    let _alone = GPU.write();
    let folder = Folder::changed(Seeded::Qwen3MoeFp8, |draft| {
        draft.config["num_hidden_layers"] = 58.into();
        let first = draft.tensors.iter().filter(|(name, _)| name.contains("layers.0."));
        let copies = first.flat_map(|(name, tensor)| {
            (2..58).map(|layer| {
                (name.replace("layers.0.", &format!("layers.{layer}.")), tensor.clone())
            })
        });
        draft.tensors.extend(copies.collect::<Vec<_>>());
    });
    let options = ["--ranks=2", "--cache-tokens=1000000000"];
    let mut never_tried = Cluster::start(up(&folder, &options).arg("--strategy=nccl-send-recv"));
    let pages = never_tried.each("total_pages");
    signal(never_tried.process.pid(), Signal::TERM);
    never_tried.process.wait();

    let gpu = Cluster::start(up(&folder, &options).env("BATON_FAULTS", "one-sided-workspace:1"));
    all_use(&gpu, "nccl-send-recv");
    assert_eq!((gpu.each("total_pages"), gpu.each("epoch")), (pages, vec![2, 2]));
    assert_eq!(gpu.ask(Via::Grpc, &greedy(1, 20, 3)).ids.len(), 3);
}
