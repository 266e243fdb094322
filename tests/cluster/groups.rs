//! Groups of ranks on the CPU. With attention split, replies equal one rank's to the last bit.
//! Tensor parallelism reorders sums, and is held to the golden files.

use baton_tests::{Cluster, Folder, Golden, Reply, Seeded, Via, with};
use serde_json::json;

use crate::greedy;
use crate::invariance::mixture;

#[test]
fn granite_answers_as_one_rank_in_every_mix_of_empty_prefilling_and_decoding_ranks() {
    let model = Golden::granite().model;
    // A step scores 64 tokens, so one of these is still prefilling when the others decode.
    let prefilling = |seed| with(&greedy(seed, 68, 1), json!({ "echo": true }));
    let requests = [[0, 1, 2, 3].map(prefilling), [4, 5, 6, 7].map(|seed| greedy(seed, 2, 3))];
    let alone = Cluster::up(&model, &[]).ask_alone(Via::Grpc, requests.as_flattened());

    for ranks in 2..=4 {
        let cluster = Cluster::up(&model, &[&format!("--ranks={ranks}"), "--prefill-hold-ms=0"]);
        let mixes = (0..=ranks).flat_map(|long| (0..=ranks - long).map(move |short| (long, short)));
        for (long, short) in mixes.skip(1) {
            let mix = [&requests[0][..long], &requests[1][..short]].concat();
            let expected = [&alone[..long], &alone[4..][..short]].concat();
            let what = format!("with {long} prefilling and {short} decoding of {ranks} ranks");
            let replies = cluster.ask_together_while(Via::Grpc, &mix, || {
                assert!(cluster.each("requests").iter().all(|&requests| requests <= 1), "{what}");
            });
            Reply::assert_same(&replies, &expected, &what);
        }
        cluster.returns_to_baseline();
    }
}

#[test]
fn uneven_shares_of_experts_answer_as_one_rank() {
    for (kind, ranks) in [
        (Seeded::GraniteMoe, 3),
        (Seeded::Qwen3Moe, 4),
        (Seeded::Qwen3MoeFp8, 5),
        (Seeded::DeepSeekV3, 2),
    ] {
        let folder = Folder::of(kind);
        let alone = Cluster::up(folder.path(), &[]).ask_alone(Via::Grpc, &mixture());
        let cluster = Cluster::up(folder.path(), &[&format!("--ranks={ranks}")]);
        Reply::assert_same(&cluster.ask_together(Via::Grpc, &mixture()), &alone, kind.name());
        assert!(cluster.each("placed").iter().all(|&placed| placed > 0));
        cluster.returns_to_baseline();
    }
}

#[test]
fn full_batches_that_all_route_to_one_rank_answer_as_one_rank() {
    // Every expert ties, so each token takes the first four, which are all on rank 0.
    let folder = Folder::changed(Seeded::GraniteMoe, |draft| {
        let routers = draft.tensors.iter_mut().filter(|(name, _)| name.contains("router"));
        assert_eq!(routers.map(|(_, router)| router.bytes.fill(0)).count(), 2);
    });
    let requests = [1, 2].map(|seed| greedy(seed, 1000, 4));
    let alone = Cluster::up(folder.path(), &[]).ask_alone(Via::Grpc, &requests);
    let cluster = Cluster::up(folder.path(), &["--ranks=2", "--prefill-hold-ms=0"]);
    Reply::assert_same(
        &cluster.ask_together(Via::Grpc, &requests),
        &alone,
        "on one rank's experts",
    );
}

#[test]
fn smollm2_over_three_tensor_parallel_ranks_says_what_was_recorded() {
    passes(&Golden::smollm2(), 3);
}

#[test]
fn granite_over_two_and_four_tensor_parallel_ranks_says_what_was_recorded() {
    passes(&Golden::granite(), 2);
    passes(&Golden::granite(), 4);
}

fn passes(golden: &Golden, ranks: u32) {
    let cluster = Cluster::up(&golden.model, &[&format!("--tensor-parallel={ranks}")]);
    golden.check(&cluster, Via::Grpc, &cluster.ask_together(Via::Grpc, &golden.requests()));
    cluster.returns_to_baseline();
}
