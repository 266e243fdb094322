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
    let cluster = Cluster::start(&mut baton(&["coordinator", folder.path(), "--restart-wait=0"]));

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

#[test]
fn a_worker_that_finds_a_fine_tune_in_the_models_place_is_refused() {
    let base = Folder::of(Seeded::Qwen3Moe);
    let tuned = Folder::changed(Seeded::Qwen3Moe, |draft| {
        let values = draft.tensors.iter_mut().filter(|(name, _)| name.contains("v_proj"));
        values.for_each(|(_, tensor)| tensor.bytes.iter_mut().step_by(2).for_each(|low| *low ^= 1));
    });
    let home = tempfile::tempdir().unwrap();
    let link = home.path().join("model");
    let point_at = |folder: &Folder| {
        std::os::unix::fs::symlink(folder.path(), home.path().join("next")).unwrap();
        std::fs::rename(home.path().join("next"), &link).unwrap();
    };
    point_at(&base);
    let cluster = Cluster::start(&mut baton(&["coordinator", link.to_str().unwrap(), "--ranks=2"]));
    let _first = Process::spawn(&mut cluster.worker(0, 0));
    cluster.until(1, "warming");
    point_at(&tuned);
    Process::run(&mut cluster.worker(0, 1), "").failed_with(&["rank 1 of group 0", "checkpoint"]);

    point_at(&base);
    let _second = Process::spawn(&mut cluster.worker(0, 1));
    cluster.until(2, "ready");
    point_at(&tuned);
    for role in ["--role=both", "--role=prefill"] {
        Process::run(cluster.worker(1, 0).arg(role), "").failed_with(&["group 1", "checkpoint"]);
    }
}
