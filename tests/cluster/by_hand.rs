//! `baton coordinator` and `baton worker`, started one by one.

use baton_tests::{Cluster, Folder, Process, Reply, Seeded, Signal, Via};
use baton_tests::{baton, eventually, signal};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::greedy;

/// Waits until both protocols' health checks say the same.
pub fn becomes(cluster: &Cluster, healthy: bool) {
    let wanted = match healthy {
        true => (200, ServingStatus::Serving),
        false => (503, ServingStatus::NotServing),
    };
    let mut health = HealthClient::new(cluster.channel.clone());
    eventually(&format!("the health is {wanted:?}"), || {
        let request = HealthCheckRequest { service: "baton.v1.Inference".into() };
        let grpc = cluster.runtime.block_on(health.check(request)).unwrap().into_inner().status();
        ((cluster.get("/health").0, grpc) == wanted).then_some(())
    });
}

#[test]
fn a_coordinator_serves_while_it_has_a_worker() {
    let folder = Folder::of(Seeded::Qwen3MoeFp8);
    let request = [greedy(1, 20, 8)];
    let from_up = Cluster::up(folder.path(), &[]).ask_alone(Via::Grpc, &request);
    let cluster = Cluster::start(&mut baton(&["coordinator", folder.path()]));

    for _ in 0..2 {
        becomes(&cluster, false);
        assert_eq!(cluster.try_ask(Via::Grpc, &request[0]).unwrap_err().status, "Unavailable");
        assert_eq!(cluster.try_ask(Via::HttpStream, &request[0]).unwrap_err().status, "503");

        let mut command = baton(&["worker", "--role=both", "--group=7", "--rank=0"]);
        let mut worker = Process::spawn(command.args(["--coordinator", &cluster.internal]));
        becomes(&cluster, true);
        assert_eq!((cluster.each("group"), cluster.each("pid")), (vec![7], vec![worker.pid()]));
        Reply::assert_same(&cluster.ask_alone(Via::Http, &request), &from_up, "by hand");

        signal(worker.pid(), Signal::TERM);
        assert!(worker.wait().status.success());
    }
}

#[test]
fn a_worker_needs_the_secret_and_ends_with_its_coordinator() {
    let folder = Folder::of(Seeded::Llama);
    let mut cluster = Cluster::start(&mut baton(&["coordinator", folder.path(), "--secret=right"]));
    let worker = || baton(&["worker", "--coordinator", &cluster.internal]);

    Process::run(&mut worker(), "").failed_with(&["secret"]);
    Process::run(worker().arg("--secret=wrong"), "").failed_with(&["secret"]);
    assert!(cluster.workers().is_empty());

    let mut member = Process::spawn(worker().env("BATON_SECRET", "right"));
    becomes(&cluster, true);
    Process::run(worker().arg("--secret=right"), "").failed_with(&["already", "group 0"]);

    signal(cluster.process.pid(), Signal::INT);
    assert!(cluster.process.wait().status.success());
    member.wait().failed_with(&["coordinator"]);
}

#[test]
fn up_hands_its_secret_to_its_own_workers() {
    let folder = Folder::of(Seeded::Llama);
    let cluster = Cluster::up(folder.path(), &["--secret=right"]);
    let mut stranger = baton(&["worker", "--group=1", "--coordinator", &cluster.internal]);
    Process::run(&mut stranger, "").failed_with(&["secret"]);
    assert_eq!(cluster.each("group"), [0]);
}
