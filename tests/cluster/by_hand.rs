//! `baton coordinator` and `baton worker`, started one by one.

use baton_tests::{Cluster, Folder, Process, Reply, Seeded, Signal, Via};
use baton_tests::{baton, eventually, signal};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::greedy;
use crate::handoff::ALWAYS;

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
fn a_worker_needs_the_secret() {
    let folder = Folder::of(Seeded::Llama);
    let cluster = Cluster::start(&mut baton(&["coordinator", folder.path(), "--secret=right"]));
    let worker = || baton(&["worker", "--coordinator", &cluster.internal]);

    Process::run(&mut worker(), "").failed_with(&["secret"]);
    Process::run(worker().arg("--secret=wrong"), "").failed_with(&["secret"]);
    assert!(cluster.workers().is_empty());

    let _member = Process::spawn(worker().env("BATON_SECRET", "right"));
    becomes(&cluster, true);
    Process::run(worker().arg("--secret=right"), "").failed_with(&["already", "group 0"]);
}

#[test]
fn workers_outlive_a_crashed_coordinator_and_serve_the_next_as_they_are() {
    let (folder, request) = (Folder::of(Seeded::GraniteMoe), [greedy(1, 100, 8)]);
    let options =
        ["coordinator", folder.path(), ALWAYS, "--generation-ranks=2", "--max-sequences=3"];
    let first = Cluster::start(&mut baton(&options));
    let mut workers = [("prefill", 0), ("generation", 0), ("generation", 1)]
        .map(|(role, rank)| Process::spawn(first.worker(0, rank).args(["--role", role])));
    first.until_linked(2);
    let expected = first.ask_alone(Via::Grpc, &request);

    signal(workers[2].pid(), Signal::STOP);
    let mut open = first.begin(&greedy(2, 100, 8));
    first.next(&mut open).unwrap();
    signal(first.process.pid(), Signal::KILL);
    assert!(first.runtime.block_on(open.message()).is_err());
    signal(workers[2].pid(), Signal::CONT);
    let start = |model: &str| {
        Cluster::start(&mut baton(&["coordinator", model, ALWAYS, "--internal", &first.internal]))
    };
    eventually("the port is free", || std::net::TcpStream::connect(&first.internal).err());

    // It would have planned otherwise.
    let second = start(folder.path());
    second.until_linked(2);
    Reply::assert_same(&second.ask_alone(Via::Http, &request), &expected, "under the next");
    assert_eq!((second.each("total_rows"), second.handoffs("done")), (vec![3; 3], 1));
    assert!(workers.iter().all(|worker| worker.log("Load weights ...").len() == 1));
    second.returns_to_baseline();

    drop(second);
    let other = Folder::of(Seeded::GraniteMoe);
    let _third = start(other.path());
    workers[0].wait().failed_with(&["now serves", other.path()]);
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
    for (role, seat) in [("--role=both", "of group 1"), ("--role=prefill", "of prefill group 1")] {
        Process::run(cluster.worker(1, 0).arg(role), "").failed_with(&[seat, "checkpoint"]);
    }
}
