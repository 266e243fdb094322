//! Start-up, readiness and liveness, in that order.

use baton_tests::{Cluster, Folder, Process, Seeded, Signal, Via};
use baton_tests::{baton, eventually, is_running, signal};

use crate::greedy;
use crate::recovery::TIMEOUT;

#[test]
fn a_worker_starts_when_it_has_loaded_and_is_ready_when_its_group_is_of_use() {
    let folder = Folder::of(Seeded::GraniteMoe);
    let options = ["coordinator", folder.path(), "--rollout=b", "--generation-ranks=2"];
    let mut cluster = Cluster::start(&mut baton(&options));
    cluster.process.until_probes([true, false, true]);
    let start = |role, rank, rollout| {
        Process::spawn(cluster.worker(0, rank).args(["--role", role, "--rollout", rollout]))
    };
    let mut early = start("generation", 0, "c");
    early.logged("its --rollout is `b`");
    early.until_probes([false, false, true]);

    let [mut prefill, mut first] = ["prefill", "generation"].map(|role| start(role, 0, "b"));
    cluster.until(1, "ready");
    prefill.until_probes([true, false, true]);
    first.until_probes([true, false, true]);
    let mut second = start("generation", 1, "b");
    for process in [&mut prefill, &mut first, &mut second, &mut cluster.process] {
        process.until_probes([true; 3]);
    }

    drop(second);
    prefill.until_probes([true, false, true]);
    first.until_probes([true, false, true]);
    // Requests may wait for the restart, so they must still reach it.
    assert_eq!((cluster.get("/health").0, cluster.process.probe("/readyz")), (503, 200));
}

#[test]
fn probes_pass_while_every_row_and_the_queue_are_full_and_a_step_crawls() {
    let folder = Folder::of(Seeded::Llama);
    let options = ["coordinator", folder.path(), "--max-sequences=1", "--max-queue=1"];
    let mut cluster = Cluster::start(&mut baton(&options));
    let mut worker = Process::spawn(cluster.worker(0, 0).env("BATON_FAULTS", "step-crawls:0:300"));
    worker.until_probes([true; 3]);
    let _held = [1, 2].map(|seed| cluster.begin(&greedy(seed, 300, 50)));
    for path in ["/startupz", "/readyz", "/livez"] {
        assert_eq!(cluster.try_ask(Via::Http, &greedy(3, 8, 1)).unwrap_err().status, "429");
        assert_eq!([cluster.process.probe(path), worker.probe(path)], [200; 2]);
    }
}

#[test]
fn a_stuck_step_fails_liveness() {
    let folder = Folder::of(Seeded::Llama);
    let cluster = Cluster::start(&mut baton(&["coordinator", folder.path(), TIMEOUT]));
    let mut worker = Process::spawn(cluster.worker(0, 0).env("BATON_FAULTS", "step-hangs:0:300"));
    worker.until_probes([true; 3]);
    let _hanging = cluster.begin(&greedy(1, 300, 1));
    let answer = eventually("it fails", || Some(worker.probe("/livez")).filter(|&it| it != 200));
    assert_eq!(answer, 503);
    worker.wait().failed_with(&["no progress"]);
}

#[test]
fn ranks_that_share_a_parent_are_probed_as_one_and_restarted_alone() {
    let folder = Folder::of(Seeded::GraniteMoe);
    let cluster = Cluster::start(&mut baton(&["coordinator", folder.path(), "--ranks=4"]));
    let start =
        |host| Process::spawn(cluster.worker(0, host).args(["--processes=2", "--group=pod"]));
    let mut first = start(0);
    first.until_probes([true, false, true]);
    let _second = start(1);
    first.until_probes([true; 3]);
    assert_eq!(cluster.workers()[0]["group_name"], "pod");

    let before = cluster.each_of("both", "pid");
    signal(before[1], Signal::STOP);
    assert!(first.logged("restarting it now").contains("worker 1: it is frozen"));
    cluster.ask(Via::Grpc, &greedy(1, 20, 8));
    let after = cluster.each_of("both", "pid");
    assert_eq!([0, 1, 2, 3].map(|rank| after[rank] == before[rank]), [true, false, true, true]);

    signal(first.pid(), Signal::TERM);
    assert!(first.wait().status.success() && !after[..2].iter().any(|&pid| is_running(pid)));
}
