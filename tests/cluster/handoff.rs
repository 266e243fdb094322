//! Prefill and generation on different workers. Replies equal those of one worker to the last bit,
//! unless tensor parallelism reorders sums.

use baton_tests::{Cluster, Folder, Golden, Process, Reply, Seeded, Via, baton, random_ids, with};
use serde_json::{Value, json};

use crate::greedy;
use crate::invariance::mixture;

/// Sends every prompt through the prefill side.
pub const ALWAYS: &str = "--local-prefill-tokens=0";

pub fn split(model: &str, options: &[&str]) -> Cluster {
    Cluster::start(baton(&["up", model, ALWAYS]).args(options))
}

pub fn alone(folder: &Folder, requests: &[Value]) -> Vec<Reply> {
    Cluster::up(folder.path(), &[]).ask_alone(Via::Grpc, requests)
}

fn moved(cluster: &Cluster, field: &str) -> u64 {
    cluster.links().iter().map(|link| link[field].as_u64().unwrap()).sum()
}

fn passes(golden: &Golden, via: Via, unequal: [&str; 2]) {
    for sides in [["--prefill=1", "--generation=1"], ["--prefill=2", "--generation=2"], unequal] {
        let cluster = split(&golden.model, &sides);
        golden.check(&cluster, via, &cluster.ask_together(via, &golden.requests()));
        assert!(cluster.handoffs("done") > 0 && cluster.handoffs("recomputes") == 0);
        cluster.returns_to_baseline();
    }
}

#[test]
fn smollm2_says_what_was_recorded() {
    passes(
        &Golden::smollm2(),
        Via::HttpStream,
        ["--prefill-tensor-parallel=3", "--generation-tensor-parallel=2"],
    );
}

#[test]
fn granite_says_what_was_recorded() {
    passes(&Golden::granite(), Via::Grpc, ["--prefill-tensor-parallel=2", "--generation-ranks=3"]);
}

#[test]
fn a_latent_cache_is_handed_between_sides_of_any_kind() {
    let folder = Folder::of(Seeded::DeepSeekV3);
    let same = ["--prefill-tensor-parallel=2", "--generation-tensor-parallel=2"];
    for (sides, aggregated) in
        [(["--prefill=1", "--generation-ranks=2"], "--groups=1"), (same, "--tensor-parallel=2")]
    {
        let expected = Cluster::up(folder.path(), &[aggregated]).ask_alone(Via::Grpc, &mixture());
        let cluster = split(folder.path(), &sides);
        Reply::assert_same(&cluster.ask_together(Via::Grpc, &mixture()), &expected, sides[0]);
        assert!(cluster.handoffs("done") > 0 && cluster.handoffs("recomputes") == 0);
        cluster.returns_to_baseline();
    }
}

#[test]
fn sides_of_any_rank_counts_answer_as_one_worker() {
    let folder = Folder::of(Seeded::GraniteMoe);
    let requests = [mixture(), vec![greedy(7, 2, 2)]].concat();
    let expected = alone(&folder, &requests);
    for sides in [
        ["--prefill=1", "--generation=1"],
        ["--prefill=2", "--generation=2"],
        ["--prefill-ranks=3", "--generation-ranks=2"],
    ] {
        let cluster = split(folder.path(), &sides);
        for via in Via::ALL {
            Reply::assert_same(&cluster.ask_together(via, &requests), &expected, sides[0]);
        }
        assert_eq!((cluster.handoffs("done"), cluster.handoffs("recomputes")), (21, 0));
        cluster.returns_to_baseline();
    }
}

#[test]
fn two_kv_heads_reach_the_right_ranks_between_any_tensor_parallelisms() {
    let (folder, requests) =
        (Folder::of(Seeded::GraniteMoe), [greedy(1, 17, 6), greedy(2, 300, 6)]);
    let expected = alone(&folder, &requests);
    for (from, to) in [(1, 4), (4, 1), (2, 2), (2, 3), (3, 2), (4, 4)] {
        let sides = [
            format!("--prefill-tensor-parallel={from}"),
            format!("--generation-tensor-parallel={to}"),
        ];
        let cluster = split(folder.path(), &[&sides[0], &sides[1]]);
        for (got, want) in cluster.ask_alone(Via::Grpc, &requests).iter().zip(&expected) {
            assert_eq!(got.ids, want.ids, "from {from} to {to}");
            let mut scores = got.scores.iter().zip(&want.scores);
            assert!(scores.all(|(got, want)| (got.logprob - want.logprob).abs() < 1e-3));
        }
        assert_eq!(cluster.handoffs("done"), 2);
        cluster.returns_to_baseline();
    }
}

#[test]
fn a_reply_that_ends_at_its_first_token_is_the_same_and_holds_nothing() {
    let folder = Folder::of(Seeded::Llama);
    let firsts = alone(&folder, &[1, 2, 3, 4, 5, 6, 7, 8].map(|seed| greedy(seed, 300, 1)));
    let (seed, first) = (1..).zip(&firsts).find(|(_, first)| first.text.is_ascii()).unwrap();
    let (plain, eos) = (greedy(seed, 300, 6), json!({ "eos_token_id": first.ids }));
    std::fs::write(format!("{}/generation_config.json", folder.path()), eos.to_string()).unwrap();
    let requests = [
        json!({ "ignore_eos": false }),
        json!({ "stop_token_ids": first.ids }),
        json!({ "stop": [first.text] }),
        json!({ "max_tokens": 1 }),
        json!({ "max_tokens": 0, "echo": true }),
        json!({}),
    ];
    let requests = requests.map(|fields| with(&plain, fields));
    let expected = alone(&folder, &requests);
    let lengths: Vec<_> = expected.iter().map(|reply| reply.completion_tokens).collect();
    assert_eq!(lengths, [1, 1, 1, 1, 0, 6]);

    let cluster = split(folder.path(), &["--prefill=1"]);
    assert_eq!(cluster.ask_alone(Via::Grpc, &requests), expected);
    cluster.returns_to_baseline();
}

#[test]
fn chunks_move_early_only_missing_pages_move_and_usage_shows_the_prefill_sides_reuse() {
    let (folder, request) = (Folder::of(Seeded::Llama), greedy(1, 63 * 16 + 1, 2));
    let cluster = split(folder.path(), &["--prefill=1"]);
    assert_eq!(cluster.ask(Via::Http, &request).cached_tokens, 0);
    let cold = moved(&cluster, "bytes");
    assert!(moved(&cluster, "pulls") > 1 && moved(&cluster, "copy_micros") > 0);

    for (via, pages) in [(Via::Http, 65), (Via::HttpStream, 66)] {
        assert_eq!(cluster.ask(via, &request).cached_tokens, 63 * 16);
        assert_eq!(moved(&cluster, "bytes"), cold / 64 * pages);
    }
}

#[test]
fn short_and_cached_prompts_stay_on_the_generation_side() {
    let folder = Folder::of(Seeded::Llama);
    let cluster = Cluster::up(folder.path(), &["--generation=1", "--local-prefill-tokens=64"]);
    let longer =
        json!({ "prompt": ([random_ids(2, 200), random_ids(3, 30)].concat()), "max_tokens": 4 });
    for (request, done) in
        [(greedy(1, 64, 4), 0), (greedy(2, 200, 4), 1), (longer, 1), (greedy(4, 65, 4), 2)]
    {
        cluster.ask(Via::Grpc, &request);
        assert_eq!(
            (cluster.handoffs("done"), cluster.each_of("prefill", "placed")),
            (done, vec![done as u32])
        );
    }
}

#[test]
fn up_names_a_forced_transport_that_does_not_work() {
    let folder = Folder::of(Seeded::Llama);
    for transport in ["ipc", "nccl"] {
        let mut up = baton(&["up", folder.path(), "--prefill=1", "--transport", transport]);
        Process::run(&mut up, "").failed_with(&["cannot pair", transport]);
    }
    Process::run(&mut baton(&["up", folder.path(), "--kv-cache=fp8"]), "")
        .failed_with(&["--kv-cache"]);
}
