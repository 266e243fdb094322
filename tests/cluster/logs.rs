//! `--log-format json`: every line is an object, and none holds what a client sent.

use baton_tests::{Cluster, Folder, Process, Seeded, Signal, Via, baton, signal};
use serde_json::{Value, json};

use crate::greedy;

fn objects(stderr: &str) -> Vec<Value> {
    let parse = |line| serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}"));
    let logs: Vec<Value> = stderr.lines().map(parse).collect();
    for log in &logs {
        assert!(["timestamp", "level", "target"].iter().all(|key| log[key].is_string()), "{log}");
    }
    logs
}

#[test]
fn a_cluster_and_its_workers_log_objects_without_prompts() {
    let folder = Folder::of(Seeded::Llama);
    let mut up = baton(&["up", folder.path(), "--log=baton=trace", "--log-format=json"]);
    let mut cluster = Cluster::start(up.env("BATON_FAULTS", "step-fails:0:300"));
    for via in Via::ALL {
        cluster.ask(via, &json!({ "prompt": "xyzzy", "max_tokens": 4 }));
        cluster.try_ask(via, &json!({ "prompt": "xyzzy", "max_tokens": 1 << 20 })).unwrap_err();
    }
    cluster.try_ask(Via::Http, &greedy(4, 290, 20)).unwrap_err();
    cluster.process.logged("restarting it");
    signal(cluster.process.pid(), Signal::TERM);

    let stderr = cluster.process.wait().stderr;
    let logs = objects(&stderr);
    assert!(logs.iter().any(|log| log["message"] == "replaying a request" && log["request"] == 3));
    assert!(logs.iter().any(|log| log["entry"] == "step-fails:0:300" && log["local_index"] == 0));
    assert!(!stderr.contains("xyzzy") && !stderr.contains("baton_exit"));
}

#[test]
fn the_cause_of_a_failure_is_the_last_object_whatever_the_filter() {
    let mut plan = baton(&["plan", "/no/such/model", "--log=off"]);
    let ended = Process::run(plan.env("BATON_LOG_FORMAT", "json"), "");
    let last = objects(&ended.stderr).pop().unwrap();
    assert_eq!((ended.status.code(), last["level"].as_str()), (Some(1), Some("ERROR")));
    assert!(last["message"].as_str().unwrap().contains("/no/such/model"), "{last}");
}
