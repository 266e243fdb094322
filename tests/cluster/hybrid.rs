//! Qwen3-Next, whose recurrent state must follow its pages wherever they go.

use baton_tests::{Cluster, Folder, Reply, Seeded, Via, random_ids, with};
use serde_json::{Value, json};

use crate::greedy;
use crate::handoff::{alone, split};
use crate::invariance::mixture;

/// Prompts of one and two tokens, on either side of a page, and of several chunks.
fn requests() -> Vec<Value> {
    [mixture(), vec![greedy(7, 2, 4)]].concat()
}

#[test]
fn ranks_and_hand_offs_answer_as_one_worker() {
    let folder = Folder::of(Seeded::Qwen3Next);
    let expected = alone(&folder, &requests());
    for (sides, handoffs) in [
        (&["--ranks=2"][..], 0),
        (&["--prefill=1"], 14),
        (&["--prefill-ranks=2", "--generation-ranks=3"], 14),
    ] {
        let cluster = split(folder.path(), sides);
        for via in [Via::Grpc, Via::Http] {
            Reply::assert_same(&cluster.ask_together(via, &requests()), &expected, sides[0]);
        }
        assert_eq!((cluster.handoffs("done"), cluster.handoffs("recomputes")), (handoffs, 0));
        cluster.returns_to_baseline();
    }
}

/// Its two KV heads and five heads of state are split at different places.
#[test]
fn state_reaches_the_right_ranks_between_all_tensor_parallelisms() {
    let (folder, requests) = (Folder::of(Seeded::Qwen3Next), [greedy(1, 16, 6), greedy(2, 40, 6)]);
    let expected = alone(&folder, &requests);
    for (from, to) in (1..=4).flat_map(|from| (1..=4).map(move |to| (from, to))) {
        let sides = [
            format!("--prefill-tensor-parallel={from}"),
            format!("--generation-tensor-parallel={to}"),
        ];
        let cluster = split(folder.path(), &[&sides[0], &sides[1]]);
        // The second time, the prefill side's ranks start from snapshots.
        for cached in [0, 32] {
            let replies = cluster.ask_alone(Via::Grpc, &requests);
            for (got, want) in replies.iter().zip(&expected) {
                assert_eq!(got.ids, want.ids, "from {from} to {to}");
                let mut scores = got.scores.iter().zip(&want.scores);
                assert!(scores.all(|(got, want)| (got.logprob - want.logprob).abs() < 1e-3));
            }
            assert_eq!(replies[1].cached_tokens, cached);
        }
        assert_eq!((cluster.handoffs("done"), cluster.handoffs("recomputes")), (4, 0));
        cluster.returns_to_baseline();
    }
}

#[test]
fn a_second_turn_computes_only_what_is_new_and_answers_as_if_it_had_not() {
    let folder = Folder::of(Seeded::Qwen3NextFp8);
    let (cluster, first) = (Cluster::up(folder.path(), &[]), greedy(1, 50, 35));
    let answer = cluster.ask(Via::Grpc, &first).ids;
    let turn = |answer: &[u32]| {
        with(
            &first,
            json!({ "prompt": ([&random_ids(1, 50), answer, &random_ids(2, 20)].concat()) }),
        )
    };
    let second = [turn(&answer), turn(&[])];
    let replies = cluster.ask_alone(Via::Grpc, &second);
    assert_eq!([0, 1].map(|index| replies[index].cached_tokens), [80, 48]);
    let cold = second.map(|request| alone(&folder, &[request]).remove(0));
    Reply::assert_same(&replies, &cold, "from a snapshot");
}

#[test]
fn a_second_turn_goes_to_the_side_that_has_most_of_the_first() {
    for model in [Seeded::Qwen3Next, Seeded::Llama] {
        let (folder, first) = (Folder::of(model), greedy(1, 200, 100));
        let cluster = Cluster::up(folder.path(), &["--generation=1", "--local-prefill-tokens=64"]);
        let answer = cluster.ask(Via::Grpc, &first).ids;
        let turn = |answer: &[u32]| {
            let prompt = [&random_ids(1, 200), answer, &random_ids(2, 20)].concat();
            with(&first, json!({ "prompt": prompt, "max_tokens": 4 }))
        };
        let second = [turn(&[]), turn(&answer)];
        let replies = cluster.ask_alone(Via::Grpc, &second);
        assert_eq!([0, 1].map(|index| replies[index].cached_tokens), [192, 288]);
        Reply::assert_same(&replies, &alone(&folder, &second), "on the other side");
    }
}

#[test]
fn its_prediction_tensors_are_skipped_and_counted_and_a_stray_one_is_reported() {
    let folder = Folder::changed(Seeded::Qwen3Next, |draft| {
        let spare = draft.tensors["model.norm.weight"].clone();
        let names = ["mtp.fc.weight", "mtp.norm.weight", "model.stray.weight"];
        draft.tensors.extend(names.map(|name| (name.into(), spare.clone())));
    });
    let cluster = Cluster::up(folder.path(), &["--log=info"]);
    assert!(cluster.process.logged("skipped tensors").contains("count=2"));
    assert!(cluster.process.logged("does not use some tensors").contains("model.stray.weight"));
}
