//! The chart in a real API server, with its pods run as local processes.
//!
//! These need `etcd`, `kube-apiserver`, `kube-controller-manager` and `helm` on the path.

mod node;
mod pod;
mod release;
mod server;

use std::time::{Duration, Instant};

use baton_tests::{Certificate, Collector, Signal, Via, agent, eventually, signal};
use serde_json::{Value, json};

use crate::greedy;
use pod::{items, text};
use release::Release;
use server::path;

const FAILOVER: Duration = Duration::from_secs(10);

#[test]
#[ignore = "needs Kubernetes' programs"]
fn one_gpu_fails_over_when_its_leader_dies_or_freezes_and_rolls_with_no_failed_request() {
    let mut release = Release::install("one-gpu", "serviceMonitor.enabled=true", None);
    let workers = release.each("pid");
    for fault in [Signal::KILL, Signal::STOP] {
        let (leader, term) =
            (release.leader().process.pid(), release.lease()["leaseTransitions"].take());
        let [first, second, third, timed] =
            [(); 4].map(|()| release.caller(Some(release.standby())));
        // The standby's own streams go on.
        release.under_load_of(&[first, second, third], |release| {
            let began = Instant::now();
            signal(leader, fault);
            timed.tokens(Via::Http, &greedy(1, 8, 1)).unwrap();
            println!("served {:?} after {fault:?}", began.elapsed());
            assert!(began.elapsed() < FAILOVER);
            if fault == Signal::STOP {
                signal(leader, Signal::CONT);
            }
            release.settle();
        });
        assert_eq!(release.lease()["leaseTransitions"], term.as_u64().unwrap() + 1);
        assert_eq!(release.each("pid"), workers);
        for pod in release.node.pods.iter().filter(|pod| pod.ports.contains_key("http")) {
            let caller = release.caller(Some(pod));
            eventually("it serves", || caller.tokens(Via::Grpc, &greedy(1, 8, 1)).ok());
            let gives_gauges = caller.send("GET", "/metrics").unwrap().1.contains("baton_workers");
            assert_eq!(gives_gauges, pod.name() == release.leader().name());
        }
    }

    // As `helm upgrade --force` would. Workers would never join a term that had started again.
    release.under_load(|release| {
        let lease = path("apis/coordination.k8s.io/v1", "leases/baton");
        let term = release.lease()["leaseTransitions"].as_u64();
        release.server.send("PATCH", &lease, &json!({ "spec": null }));
        release.until("it is taken", |release| release.lease()["holderIdentity"].is_string());
        assert!(release.lease()["leaseTransitions"].as_u64() > term);
    });

    let key = release.server.secret("baton", "api-key");
    release.under_load(|release| release.upgrade("coordinator.options.max-queue=100"));
    assert_eq!((release.each("pid"), release.server.secret("baton", "api-key")), (workers, key));
    // With no GPU to spare, requests wait for the new worker.
    release.under_load(|release| release.upgrade("image.tag=next,options.max-sequences=5"));
    assert_eq!(release.each("total_rows"), [5]);
    for change in ["model=other", "revision=other"] {
        assert!(release.try_upgrade(change).stderr.contains("other as another"));
    }
}

#[test]
#[ignore = "needs Kubernetes' programs"]
fn disaggregated_groups_scale_and_change_their_shape_over_tls_with_no_failed_request() {
    let collector = Collector::start();
    let values = format!(
        "coordinator.options.local-prefill-tokens=0,\
         coordinator.env[0].name=OTEL_EXPORTER_OTLP_ENDPOINT,coordinator.env[0].value={}",
        collector.endpoint
    );
    let mut release = Release::install("disaggregated", &values, Some(Certificate::default()));
    release.under_load(|release| {
        release.upgrade("groups.prefill.replicas=2,groups.generation.replicas=2");
        assert_eq!(release.each("pid").len(), 6);
        release.upgrade("groups.prefill.replicas=1,groups.generation.replicas=1");
        assert_eq!(release.each("rank"), [0, 0, 1]);
        release.upgrade("image.tag=next,groups.generation.ranksPerHost=3,options.max-sequences=5");
    });
    assert_eq!((release.each("rank"), release.each("total_rows")), (vec![0, 0, 1, 2], vec![5; 4]));
    assert!(release.each("placed").into_iter().sum::<u64>() > 0);
    assert!(release.node.pods.iter().all(|pod| pod.restarts == 0));

    // A standby's request is one trace, and is timed, across both coordinators.
    let address = &release.standby().ports["http"];
    let call =
        agent(release.certificate.as_ref()).post(format!("https://{address}/v1/completions"));
    let key = release.server.secret("baton", "api-key").unwrap();
    let call = call.header("authorization", format!("Bearer {key}"));
    let call = call.header("traceparent", format!("00-{}-{}-01", "07".repeat(16), "07".repeat(8)));
    let reply: Value = call.send_json(greedy(99, 100, 8)).unwrap().into_body().read_json().unwrap();
    assert!(reply["usage"]["timing"]["transfer_ms"].as_f64().unwrap() > 0.0, "{reply}");
    let spans = eventually("its spans arrive", || {
        let spans = collector.spans().into_iter().filter(|span| span.trace_id == [7; 16]);
        Some(spans.collect::<Vec<_>>()).filter(|spans| spans.len() == 8)
    });
    let parent_of = |name| {
        let own = spans.iter().find(|span| span.name == name).unwrap();
        spans.iter().find(|span| span.span_id == own.parent_span_id).unwrap().name.as_str()
    };
    assert_eq!(["transfer", "leader", "forward"].map(parent_of), ["leader", "forward", "request"]);

    outlasts_its_api_server(&release);
}

/// Even for longer than a Lease lasts, unless the leader also loses its standby.
fn outlasts_its_api_server(release: &Release) {
    let (leader, standby) = (release.leader(), release.standby());
    let callers = [leader, standby].map(|pod| release.caller(Some(pod)));
    signal(release.server.api.pid(), Signal::STOP);
    let began = Instant::now();
    while began.elapsed() < Duration::from_secs(8) {
        callers.iter().for_each(|caller| drop(caller.tokens(Via::Http, &greedy(1, 8, 1)).unwrap()));
    }
    let changes = || leader.process.log("with no leader").len();
    let before = changes();
    signal(standby.process.pid(), Signal::KILL);
    eventually("the leader steps down", || (changes() > before).then_some(()));
    signal(release.server.api.pid(), Signal::CONT);
    callers[0].tokens(Via::Http, &greedy(1, 8, 1)).unwrap();
}

#[test]
#[ignore = "needs Kubernetes' programs"]
fn a_group_over_hosts_answers_only_with_its_key_and_its_pods_have_time_to_drain() {
    let mut release = Release::install("multi-host", "groups.both.maxReplicas=3", None);
    release.under_load(|_| {});
    assert_eq!(release.each("rank"), [0, 1, 2, 3]);
    let stranger =
        agent(None).get(format!("http://{}/v1/models", release.node.addresses["baton:8000"]));
    assert_eq!(stranger.call().unwrap().status(), 401);

    for spec in release.node.pods.iter().map(|pod| &pod.object["spec"]) {
        let container = &spec["containers"][0];
        let drain =
            items(&container["args"]).find_map(|it| text(it).strip_prefix("--drain-timeout="));
        let sleep = container["lifecycle"]["preStop"]["sleep"]["seconds"].as_u64().unwrap_or(0);
        let needed = sleep + drain.unwrap().parse::<u64>().unwrap();
        assert!(spec["terminationGracePeriodSeconds"].as_u64().unwrap() > needed);
    }
    let gpus = |pod: &pod::Pod| {
        pod.object.pointer("/spec/containers/0/resources/limits/nvidia.com~1gpu").cloned()
    };
    assert_eq!(release.node.pods.iter().filter_map(gpus).collect::<Vec<_>>(), ["2", "2"]);
    let (_, metrics) = release.caller(Some(release.leader())).send("GET", "/metrics").unwrap();
    let scaler: Value =
        release.server.get("apis/autoscaling/v2", "horizontalpodautoscalers/baton-both");
    assert!(metrics.contains(text(&scaler["spec"]["metrics"][0]["external"]["metric"]["name"])));
}
