//! What an OTLP collector receives: one connected trace for each request.

use std::net::TcpListener;
use std::process::Command;

use baton_tests::{Cluster, Collector, Folder, Process, Seeded, Signal, Span, Via};
use baton_tests::{baton, eventually, generate_request, signal};
use serde_json::json;

use crate::greedy;
use crate::handoff::ALWAYS;

fn traced(folder: &Folder, collector: &Collector) -> Command {
    let mut up = baton(&["up", folder.path()]);
    up.env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.endpoint).env("OTEL_BSP_SCHEDULE_DELAY", "10");
    up
}

/// Waits for the spans of so many requests. Each comes after its stages, which keep it open.
fn requests(collector: &Collector, count: usize) -> Vec<Span> {
    eventually("the requests' spans arrive", || {
        let found = collector.spans().into_iter().filter(|span| span.name == "request");
        Some(found.collect::<Vec<_>>()).filter(|found| found.len() == count)
    })
}

/// The names of the rest of a request's trace, which must be its children and follow each other.
fn stages(collector: &Collector, request: &Span) -> Vec<String> {
    let mut stages = collector.spans();
    stages.retain(|span| span.trace_id == request.trace_id && span != request);
    assert!(stages.iter().all(|stage| stage.parent_span_id == request.span_id));
    let times = stages.iter().flat_map(|span| [span.start_time_unix_nano, span.end_time_unix_nano]);
    let (start, end) = (request.start_time_unix_nano, request.end_time_unix_nano);
    assert!([start].into_iter().chain(times).chain([end]).is_sorted(), "{request:?} {stages:?}");
    stages.into_iter().map(|stage| stage.name).collect()
}

#[test]
fn a_hand_off_is_one_trace_under_the_callers_span_without_the_prompt() {
    let (folder, collector) = (Folder::of(Seeded::Llama), Collector::start());
    let cluster = Cluster::start(traced(&folder, &collector).args(["--prefill=1", ALWAYS]));
    let body = |prompt| json!({ "prompt": prompt, "max_tokens": 8, "ignore_eos": true });
    let parent = |byte: &str| format!("00-{}-{}-01", byte.repeat(16), byte.repeat(8));

    let agent: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
    let post = agent.post(format!("http://{}/v1/completions", cluster.http));
    post.header("traceparent", parent("01")).send_json(body("xyzzy")).unwrap();
    let mut call = tonic::Request::new(generate_request(&body("xyzzy plugh")));
    call.metadata_mut().insert("traceparent", parent("02").parse().unwrap());
    let reply = cluster.runtime.block_on(cluster.inference().generate(call));
    let mut reply = reply.unwrap().into_inner();
    while cluster.next(&mut reply).is_some() {}

    for (request, byte) in requests(&collector, 2).iter().zip([1, 2]) {
        assert!(request.trace_id == [byte; 16] && request.parent_span_id == [byte; 8]);
        assert_eq!(stages(&collector, request), ["queue", "prefill", "transfer", "generation"]);
        let output = request.attributes.iter().find(|it| it.key == "gen_ai.usage.output_tokens");
        assert!(format!("{output:?}").contains("IntValue(8)"), "{output:?}");
    }
    assert_eq!(collector.spans().len(), 10);
    assert!(!collector.dump().contains("xyzzy") && !collector.dump().contains("unknown_service"));
}

#[test]
fn replays_stay_in_the_trace_and_a_failure_marks_it() {
    let (folder, collector) = (Folder::of(Seeded::Llama), Collector::start());
    let cluster =
        Cluster::start(traced(&folder, &collector).env("BATON_FAULTS", "step-fails:0:300"));
    cluster.try_ask(Via::HttpStream, &greedy(4, 290, 20)).unwrap_err();
    let request = &requests(&collector, 1)[0];
    let stages = stages(&collector, request);
    assert_eq!(stages[..4], ["queue", "prefill", "generation", "queue"]);
    assert_eq!(request.events.iter().filter(|it| it.name == "replaying a request").count(), 2);
    assert!(request.parent_span_id.is_empty());
    assert_eq!(request.status.as_ref().unwrap().code().as_str_name(), "STATUS_CODE_ERROR");
}

#[test]
fn spans_are_sent_at_exit_unless_tracing_is_disabled() {
    let folder = Folder::of(Seeded::Llama);
    for (disabled, count) in [("false", 4), ("true", 0)] {
        let collector = Collector::start();
        let mut up = traced(&folder, &collector);
        up.env("OTEL_BSP_SCHEDULE_DELAY", "600000").env("OTEL_SDK_DISABLED", disabled);
        let mut cluster = Cluster::start(&mut up);
        cluster.ask(Via::Http, &greedy(1, 20, 4));
        signal(cluster.process.pid(), Signal::TERM);
        assert!(cluster.process.wait().status.success());
        assert_eq!(collector.spans().len(), count);
    }
}

#[test]
fn a_collector_that_never_answers_stops_neither_requests_nor_the_exit() {
    let (folder, deaf) = (Folder::of(Seeded::Llama), TcpListener::bind("127.0.0.1:0").unwrap());
    let mut up = baton(&["up", folder.path()]);
    up.env("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", format!("http://{}", deaf.local_addr().unwrap()));
    let mut cluster = Cluster::start(up.env("OTEL_BSP_SCHEDULE_DELAY", "10"));
    cluster.ask(Via::Http, &greedy(1, 20, 4));
    let _export = deaf.accept().unwrap();
    cluster.ask(Via::Http, &greedy(2, 20, 4));
    signal(cluster.process.pid(), Signal::TERM);
    let ended = cluster.process.wait();
    assert!(ended.status.success() && !ended.stderr.contains("panicked"), "{ended:#?}");
    assert!(ended.stderr.contains("the last spans were not exported"), "{ended:#?}");
}

#[test]
fn a_protocol_other_than_grpc_is_refused_at_the_start() {
    let (folder, collector) = (Folder::of(Seeded::Llama), Collector::start());
    let mut up = traced(&folder, &collector);
    let ended = Process::run(up.env("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf"), "");
    ended.failed_with(&["OTEL_", "grpc"]);
}
