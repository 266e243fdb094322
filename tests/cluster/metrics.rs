//! `GET /metrics` after known requests, and the dashboard that reads it.

use std::process::Command;

use baton_tests::{Cluster, Folder, Metrics, Process, Seeded, Via};
use baton_tests::{baton, eventually, with};
use serde_json::{Value, json};

use crate::greedy;
use crate::handoff::{ALWAYS, split};

/// A cluster that has every metric, and a model's name that must be escaped.
fn after_a_hand_off(folder: &Folder) -> Cluster {
    let cluster = split(folder.path(), &["--prefill=1", r#"--served-name=a "b" \c"#]);
    cluster.ask(Via::Grpc, &greedy(1, 100, 8));
    cluster.returns_to_baseline();
    eventually("experts are counted", || Metrics::of(&cluster).0.find("baton_expert_tokens_total"));
    cluster
}

#[test]
fn tokens_latencies_and_endings_are_those_of_the_replies() {
    let folder = Folder::of(Seeded::Llama);
    let cluster = Cluster::up(folder.path(), &[]);
    let mut replies = Via::ALL.map(|via| cluster.ask(via, &greedy(1, 100, 8))).to_vec();
    let private = json!({ "prompt": "xyzzy plugh", "max_tokens": 20, "temperature": 0 });
    let private = with(&private, json!({ "ignore_eos": true }));
    replies.push(cluster.ask(Via::Http, &private));
    // The gateway ends this one, and the coordinator sees only that it is cancelled.
    let stop = replies[3].text.chars().find(char::is_ascii_alphanumeric).unwrap();
    replies.push(cluster.ask(Via::Http, &with(&private, json!({ "stop": stop }))));
    cluster.try_ask(Via::Http, &greedy(1, 100, 1 << 20)).unwrap_err();
    cluster.returns_to_baseline();

    let (prompt, output, cached) = replies.iter().fold((0, 0, 0), |sum, reply| {
        (sum.0 + reply.prompt_tokens, sum.1 + reply.completion_tokens, sum.2 + reply.cached_tokens)
    });
    assert!(cached > 0);
    let metrics = Metrics::of(&cluster);
    metrics.has(&[
        ("prompt_tokens_total", prompt),
        ("generation_tokens_total", output),
        ("prefix_cache_queries_total", prompt),
        ("prefix_cache_hits_total", cached),
        ("request_success_total", 5),
        (r#"request_success_total{finished_reason="length"}"#, 4),
        (r#"request_success_total{finished_reason="stop"}"#, 1),
        (r#"request_refusals_total{reason="invalid"}"#, 1),
        ("time_to_first_token_seconds_count", 5),
        ("inter_token_latency_seconds_count", output - 5),
        ("e2e_request_latency_seconds_count", 5),
        ("num_requests_running", 0),
        ("kv_cache_usage_perc", 0),
        ("serving", 1),
        (r#"workers{state="ready"}"#, 1),
    ]);
    let [queue, prefill, first, between, whole] = [
        "request_queue_time",
        "request_prefill_time",
        "time_to_first_token",
        "inter_token_latency",
        "e2e_request_latency",
    ]
    .map(|name| metrics.sum(&format!("{name}_seconds_sum")));
    assert!(0.0 < queue && queue + prefill < first && first + between < whole, "{}", metrics.0);
    assert!(!metrics.0.contains("xyzzy"));
}

#[test]
fn stalled_requests_show_in_the_gauges_and_count_as_aborted() {
    let folder = Folder::of(Seeded::Llama);
    let mut up = baton(&["up", folder.path(), ALWAYS, "--prefill=2", "--max-sequences=1"]);
    up.args(["--max-queue=1", "--transfer-timeout=600"]).env("BATON_FAULTS", "stream-stalls:0:10");
    let cluster = Cluster::start(&mut up);
    let stalled = [greedy(1, 160, 4), greedy(2, 160, 4)].map(|request| {
        let mut reply = cluster.begin(&request);
        cluster.next(&mut reply).unwrap();
        reply
    });
    let queued = cluster.begin(&greedy(3, 160, 4));
    cluster.try_ask(Via::Http, &greedy(4, 20, 4)).unwrap_err();
    let metrics = Metrics::of(&cluster);
    metrics.has(&[
        (r#"num_requests_running{role="prefill"}"#, 2),
        (r#"num_requests_running{role="generation"}"#, 1),
        ("num_requests_waiting", 1),
        ("num_handoffs_waiting", 1),
        ("handoff_retries_total", 1),
        (r#"request_refusals_total{reason="queue_full"}"#, 1),
    ]);
    assert!(metrics.sum(r#"kv_cache_usage_perc{role="prefill"}"#) > 0.0);

    drop((stalled, queued));
    eventually("all three count as aborted", || {
        let aborted =
            Metrics::of(&cluster).sum(r#"request_success_total{finished_reason="abort"}"#);
        (aborted == 3.0).then_some(())
    });
}

#[test]
fn replays_failures_and_preemptions_are_counted() {
    let folder = Folder::of(Seeded::GraniteMoe);
    let mut up = baton(&["up", folder.path(), "--cache-tokens=512"]);
    let cluster = Cluster::start(up.env("BATON_FAULTS", "step-fails:0:300"));
    cluster.try_ask(Via::Http, &greedy(4, 290, 20)).unwrap_err();
    cluster.until(1, "ready");
    cluster.ask_together(Via::Grpc, &[1, 2, 3, 4].map(|seed| greedy(seed, 20, 200)));
    let preemptions = cluster.each("preemptions")[0];
    assert!(preemptions > 0);
    Metrics::of(&cluster).has(&[
        ("request_replays_total", 2),
        (r#"request_success_total{finished_reason="error"}"#, 1),
        ("num_preemptions_total", preemptions),
    ]);
}

#[test]
fn a_tensor_parallel_group_counts_each_preemption_once() {
    let folder = Folder::of(Seeded::GraniteMoe);
    let cluster = Cluster::up(folder.path(), &["--cache-tokens=512", "--tensor-parallel=2"]);
    cluster.ask_together(Via::Grpc, &[1, 2, 3, 4].map(|seed| greedy(seed, 20, 200)));
    let preemptions = cluster.each_of("both", "preemptions")[0];
    assert!(preemptions > 0);
    Metrics::of(&cluster).has(&[("num_preemptions_total", preemptions)]);
}

#[test]
fn each_token_is_counted_once_for_each_expert_that_it_is_routed_to() {
    let folder = Folder::of(Seeded::GraniteMoe);
    let config = std::fs::read_to_string(format!("{}/config.json", folder.path())).unwrap();
    let config: Value = serde_json::from_str(&config).unwrap();
    let [top_k, layers] =
        ["num_experts_per_tok", "num_hidden_layers"].map(|key| config[key].as_f64().unwrap());
    for layout in ["--ranks=2", "--tensor-parallel=2"] {
        let cluster = Cluster::up(folder.path(), &[layout]);
        cluster.ask_alone(Via::Grpc, &[1, 2].map(|seed| greedy(seed, 40, 11)));
        eventually("all are counted", || {
            let metrics = Metrics::of(&cluster);
            let all = metrics
                .0
                .contains("baton_expert_tokens_total")
                .then(|| metrics.sum("expert_tokens_total"))?;
            assert!(all <= 100.0 * top_k * layers, "{layout}: {all}");
            (all == 100.0 * top_k * layers).then_some(())
        });
        assert_eq!(Metrics::of(&cluster).sum(r#"expert_tokens_total{layer="1"}"#), 100.0 * top_k);
    }
}

#[test]
fn transfers_are_those_of_the_cluster_status() {
    let folder = Folder::of(Seeded::GraniteMoe);
    let cluster = after_a_hand_off(&folder);
    let of_link = |field: &str| cluster.links()[0][field].as_u64().unwrap() as u32;
    assert!(of_link("bytes") > 0);
    Metrics::of(&cluster).has(&[
        ("handoffs_total", 1),
        ("handoff_recomputes_total", 0),
        ("kv_transfers_total", of_link("pulls")),
        ("kv_transfer_bytes_total", of_link("bytes")),
    ]);
}

#[test]
#[ignore = "needs promtool on the path"]
fn promtool_accepts_the_metrics() {
    let folder = Folder::of(Seeded::GraniteMoe);
    let metrics = Metrics::of(&after_a_hand_off(&folder));
    let check = Process::run(Command::new("promtool").args(["check", "metrics"]), &metrics.0);
    assert!(check.status.success(), "{check:#?}");
}

#[test]
fn every_query_of_the_dashboard_names_metrics_that_exist() {
    let folder = Folder::of(Seeded::GraniteMoe);
    let metrics = Metrics::of(&after_a_hand_off(&folder));
    let dashboard: Value =
        serde_json::from_str(include_str!("../../deploy/grafana/baton.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = panels.flat_map(|panel| panel["targets"].as_array().unwrap());
    let of_models = &dashboard["templating"]["list"][1]["query"];
    for query in targets.map(|target| &target["expr"]).chain([of_models]) {
        let words = query.as_str().unwrap().split(|c: char| !c.is_alphanumeric() && c != '_');
        let names: Vec<_> = words.filter_map(|word| word.strip_prefix("baton_")).collect();
        assert!(!names.is_empty(), "{query} names no metric");
        assert!(names.iter().all(|name| metrics.sum(name).is_finite()), "{query}");
    }
}
