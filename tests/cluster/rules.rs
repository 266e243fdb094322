//! Grammars and penalties on a hybrid model, whose replies must not depend on where they run.

use baton_tests::{Cluster, Folder, Reply, Seeded, Via, with};
use serde_json::{Value, json};

use crate::greedy;
use crate::handoff::split;
use crate::handoff_faults::{coordinator, up, worker};

/// Each needs over half of a cache of 400 tokens by its end.
fn requests() -> [Value; 3] {
    let penalties =
        json!({ "presence_penalty": 0.5, "frequency_penalty": 0.2, "repetition_penalty": 1.2 });
    let regex = json!({ "guided_regex": "([0-4][q-z][5-9]-){60}", "seed": 1, "temperature": 1 });
    let list =
        json!({ "type": "array", "items": { "type": "boolean" }, "minItems": 45, "maxItems": 45 });
    // JSON's white space is banned, as random weights would never end it.
    let schema = json!({ "guided_json": list, "logit_bias": { "12": -100, "13": -100, "16": -100, "35": -100 } });
    [
        with(&greedy(1, 20, 250), penalties.clone()),
        with(&with(&greedy(2, 17, 250), penalties), regex),
        with(&greedy(3, 30, 300), schema),
    ]
}

fn by_http(folder: &Folder, requests: &[Value]) -> Vec<Reply> {
    Cluster::up(folder.path(), &[]).ask_alone(Via::Http, requests)
}

#[test]
fn preemption_ranks_and_a_hand_off_change_nothing() {
    let folder = Folder::of(Seeded::Qwen3Next);
    let expected = by_http(&folder, &requests());
    assert_ne!(expected[0].ids, by_http(&folder, &[greedy(1, 20, 250)])[0].ids);
    assert_eq!((expected[1].text.len(), expected[1].text.matches('-').count()), (240, 60));
    assert_eq!(serde_json::from_str::<Vec<bool>>(&expected[2].text).unwrap().len(), 45);

    for options in ["--cache-tokens=400", "--ranks=2", "--prefill=1"] {
        let cluster = split(folder.path(), &[options]);
        Reply::assert_same(&cluster.ask_together(Via::Http, &requests()), &expected, options);
        assert_eq!(cluster.each("preemptions").iter().any(|&n| n > 0), options.contains("cache"));
        assert_eq!(cluster.handoffs("done") > 0, options.contains("prefill"));
        cluster.returns_to_baseline();
    }
}

#[test]
fn aborted_exchanges_and_a_cut_transfer_change_nothing() {
    let folder = Folder::of(Seeded::Qwen3Next);
    let expected = by_http(&folder, &requests());
    for (fault, option) in [("abort-at-step:1:70", "--ranks=2"), ("stream-cut:0:2", "--prefill=1")]
    {
        let cluster = up(&folder, fault, &[option]);
        let epoch = cluster.each("epoch")[0];
        Reply::assert_same(&cluster.ask_together(Via::Http, &requests()), &expected, fault);
        assert!(cluster.each("epoch")[0] > epoch || cluster.handoffs("recomputes") > 0);
        cluster.returns_to_baseline();
    }
}

#[test]
fn a_replay_after_a_worker_dies_in_the_middle_changes_nothing() {
    let folder = Folder::of(Seeded::Qwen3Next);
    let (expected, cluster) = (by_http(&folder, &requests()), coordinator(&folder, &[]));
    let _prefill = worker(&cluster, "prefill", 0, "");
    for (round, (request, expected)) in (1..).zip(requests().iter().zip(expected)) {
        let mut doomed = worker(&cluster, "generation", 0, "step-fails:0:100");
        cluster.until_linked(1);
        let spare = std::thread::scope(|scope| {
            let reply = scope.spawn(|| cluster.ask(Via::HttpStream, request));
            doomed.wait().failed_with(&["injected"]);
            cluster.until_linked(0);
            let spare = worker(&cluster, "generation", 0, "");
            Reply::assert_same(&[reply.join().unwrap()], &[expected], "after a replay");
            spare
        });
        assert_eq!(cluster.get("/v1/cluster").1["replays"], round);
        cluster.returns_to_baseline();
        drop(spare);
        cluster.until_linked(0);
    }
}

/// A rank that drew another token than rank 0 would spoil the sums of every later step.
#[test]
fn all_tensor_parallel_ranks_are_steered() {
    let (folder, requests) = (
        Folder::of(Seeded::Qwen3Next),
        requests().map(|all| with(&all, json!({ "max_tokens": 30 }))),
    );
    let cluster = Cluster::up(folder.path(), &["--tensor-parallel=2"]);
    for (got, want) in
        cluster.ask_together(Via::Http, &requests).iter().zip(by_http(&folder, &requests))
    {
        assert_eq!(got.ids, want.ids);
        let mut scores = got.scores.iter().zip(&want.scores);
        assert!(scores.all(|(got, want)| (got.logprob - want.logprob).abs() < 1e-3));
    }
}
