//! Hand-offs between workers on a GPU, which they may share, against the CPU.

use baton_tests::{Cluster, Folder, Process, Seeded, Via, baton, random_ids};

use crate::gpu::{BF16, FP8, GPU, distances, mean};
use crate::greedy;
use crate::handoff::ALWAYS;

const OUTPUT: usize = 12;

fn hands_off(transport: &str, sides: &str) {
    hands_off_model(Seeded::Qwen3Moe, BF16, transport, sides);
}

fn hands_off_model(kind: Seeded, bound: f32, transport: &str, sides: &str) {
    let _shared = GPU.read();
    let folder = Folder::of(kind);
    let mut up =
        baton(&["up", folder.path(), "--device=cuda", ALWAYS, sides, "--transport", transport]);
    let gpu = Cluster::start(up.args(["--max-sequences=8", "--cache-tokens=8192"]));
    let cpu = Cluster::up(folder.path(), &[]);

    // Alone, then in company, when the generation side has most of the second one's pages.
    let mut errors = Vec::new();
    for cases in [&[(1, 700)][..], &[(2, 1), (1, 900), (3, 64), (4, 65), (5, 129)]] {
        let requests: Vec<_> =
            cases.iter().map(|&(seed, length)| greedy(seed, length, OUTPUT)).collect();
        for (&(seed, length), reply) in cases.iter().zip(gpu.ask_together(Via::Grpc, &requests)) {
            assert_eq!(reply.ids.len(), OUTPUT);
            errors.extend(&distances(&cpu, &random_ids(seed, length), &reply)[..OUTPUT]);
        }
    }
    println!("{sides} by {transport}: mean error {:.4}; {:?}", mean(&errors), gpu.links());
    assert!(mean(&errors) <= 2.0 * bound);
    assert!(gpu.links().iter().all(|link| link["transport"] == transport && link["bytes"] != 0));
    assert_eq!((gpu.handoffs("done"), gpu.handoffs("recomputes")), (6, 0));
    gpu.returns_to_baseline();
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn pages_move_by_ipc() {
    hands_off("ipc", "--prefill=1");
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn pages_move_by_nccl() {
    hands_off("nccl", "--prefill=1");
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn pages_move_by_grpc() {
    hands_off("grpc", "--prefill=1");
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn heads_are_gathered_and_shared_out_between_tensor_parallel_ranks() {
    for transport in ["ipc", "nccl", "grpc"] {
        hands_off(transport, "--prefill-tensor-parallel=2");
        hands_off(transport, "--generation-tensor-parallel=2");
    }
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn deepseek_moves_its_cache_to_every_rank_that_holds_it() {
    hands_off_model(Seeded::DeepSeekV3Fp8, FP8, "grpc", "--prefill=1");
    hands_off_model(Seeded::DeepSeekV3Fp8, FP8, "ipc", "--generation-tensor-parallel=2");
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn qwen3_next_moves_its_state_with_its_pages() {
    hands_off_model(Seeded::Qwen3NextFp8, FP8, "grpc", "--prefill=1");
    hands_off_model(Seeded::Qwen3NextFp8, FP8, "ipc", "--generation-tensor-parallel=2");
    hands_off_model(Seeded::Qwen3NextFp8, FP8, "nccl", "--prefill-tensor-parallel=2");
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn sides_that_start_together_on_one_card_get_the_pages_of_a_start_in_turn() {
    let _whole = GPU.write();
    let folder = Folder::of(Seeded::Qwen3Moe);
    let pages = |together: bool| {
        // More than a card holds, so that memory decides.
        let options = ["coordinator", folder.path(), "--cache-tokens=2000000000"];
        let cluster = Cluster::start(&mut baton(&options));
        let sides = [(0, "prefill"), (1, "generation")];
        let _workers = sides.map(|(index, role)| {
            if !together {
                cluster.until(index, "ready");
            }
            let mut worker = cluster.worker(0, 0);
            worker.args(["--device=cuda", "--local-workers=2", "--role", role]);
            Process::spawn(worker.arg(format!("--local-index={index}")))
        });
        cluster.until(2, "ready");
        sides.map(|(_, role)| cluster.each_of(role, "total_pages"))
    };
    assert_eq!(pages(true), pages(false));
}
