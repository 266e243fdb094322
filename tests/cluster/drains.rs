//! SIGTERM while requests run. A frozen worker holds them in place for as long as a test needs.

use std::net::TcpStream;

use baton_tests::{Cluster, Folder, Process, Reply, Seeded, Signal, Via};
use baton_tests::{baton, eventually, signal};

use crate::greedy;
use crate::handoff::{ALWAYS, alone};

/// Asks by each way while `frozen` is, and does `meanwhile` once all three have arrived.
fn undisturbed_by(cluster: &Cluster, folder: &Folder, frozen: u32, meanwhile: impl FnOnce()) {
    let requests = [1, 2, 3].map(|seed| greedy(seed, 100, 20));
    let expected = alone(folder, &requests);
    signal(frozen, Signal::STOP);
    let replies = std::thread::scope(|scope| {
        let requests = &requests;
        let asking =
            [0, 1, 2].map(|at| scope.spawn(move || cluster.ask(Via::ALL[at], &requests[at])));
        eventually("all have arrived", || {
            (cluster.get("/v1/cluster").1["coordinator"]["requests"] == 3).then_some(())
        });
        meanwhile();
        signal(frozen, Signal::CONT);
        asking.map(|thread| thread.join().unwrap())
    });
    Reply::assert_same(&replies, &expected, "in a drain");
}

#[test]
fn a_workers_streams_finish_while_new_ones_go_elsewhere_and_move_if_they_take_too_long() {
    let folder = Folder::of(Seeded::GraniteMoe);
    for (limit, replays) in [("--drain-timeout=600", 0), ("--drain-timeout=0", 3)] {
        let cluster = Cluster::start(&mut baton(&["coordinator", folder.path(), "--ranks=2"]));
        let start = |group, rank| Process::spawn(cluster.worker(group, rank).arg(limit));
        let (mut leaving, peer, mut other) = (start(0, 0), start(0, 1), None);
        leaving.until_probes([true; 3]);
        undisturbed_by(&cluster, &folder, peer.pid(), || {
            signal(leaving.pid(), Signal::TERM);
            if replays == 0 {
                cluster.until(2, "draining");
                leaving.until_probes([true, false, true]);
            } else {
                eventually("it has left", || (cluster.workers().len() == 1).then_some(()));
            }
            other = Some([start(1, 0), start(1, 1)]);
            cluster.ask(Via::Grpc, &greedy(4, 20, 8));
        });
        assert!(leaving.wait().status.success());
        assert_eq!(cluster.get("/v1/cluster").1["replays"], replays);
    }
}

#[test]
fn a_prefill_worker_stays_until_its_cache_has_been_read() {
    let folder = Folder::of(Seeded::GraniteMoe);
    let cluster = Cluster::start(&mut baton(&["coordinator", folder.path(), ALWAYS]));
    let [mut prefill, generation] = ["--role=prefill", "--role=generation"]
        .map(|role| Process::spawn(cluster.worker(0, 0).arg(role)));
    cluster.until_linked(1);
    undisturbed_by(&cluster, &folder, generation.pid(), || {
        cluster.until_each("generation", "requests", &[3]);
        signal(prefill.pid(), Signal::TERM);
        cluster.until(1, "draining");
        prefill.until_probes([true, false, true]);
    });
    assert!(prefill.wait().status.success());
    assert_eq!([cluster.handoffs("done"), cluster.handoffs("recomputes")], [3, 0]);
    cluster.returns_to_baseline();
}

#[test]
fn a_coordinator_refuses_new_work_and_finishes_its_streams() {
    let folder = Folder::of(Seeded::Llama);
    let mut cluster = Cluster::up(folder.path(), &[]);
    let readiness = cluster.process.printed("Probes") + "/readyz";
    undisturbed_by(&cluster, &folder, cluster.each("pid")[0], || {
        signal(cluster.process.pid(), Signal::TERM);
        eventually("it is not ready", || {
            (baton_tests::agent(None).get(&readiness).call().unwrap().status() == 503).then_some(())
        });
        for address in [&cluster.http, &cluster.grpc] {
            eventually("the port is closed", || TcpStream::connect(address).err());
        }
    });
    assert!(cluster.process.wait().status.success());
}

#[test]
fn callers_that_say_nothing_do_not_hold_a_drain_up() {
    let folder = Folder::of(Seeded::Llama);
    let mut cluster = Cluster::up(folder.path(), &["--drain-timeout=600"]);
    let _silent = [&cluster.http, &cluster.grpc].map(|port| TcpStream::connect(port).unwrap());
    cluster.ask(Via::Http, &greedy(1, 20, 8));
    signal(cluster.process.pid(), Signal::TERM);
    assert!(cluster.process.wait().status.success());
}

#[test]
fn streams_that_outlast_a_coordinators_drain_end_with_a_retryable_error() {
    let folder = Folder::of(Seeded::Llama);
    let mut cluster = Cluster::up(folder.path(), &["--drain-timeout=1"]);
    signal(cluster.each("pid")[0], Signal::STOP);
    let mut reply = cluster.begin(&greedy(1, 20, 8));
    signal(cluster.process.pid(), Signal::TERM);
    let refused = cluster.runtime.block_on(reply.message()).unwrap_err();
    assert_eq!(refused.code(), tonic::Code::Unavailable);
    assert!(cluster.process.wait().status.success());
}
