//! Under `baton up`, a worker that dies, freezes or hangs costs a client only a pause.

use std::time::Duration;

use baton_tests::{Cluster, Folder, Process, Reply, Seeded, Signal, Via};
use baton_tests::{baton, generate_request, is_running, signal};

use crate::greedy;
use crate::handoff::alone;

/// Below the crawl of a step, and well above a stall of a busy machine.
pub const TIMEOUT: &str = "--worker-timeout=2";

fn up(folder: &Folder, fault: &str, options: &[&str]) -> Cluster {
    Cluster::start(baton(&["up", folder.path()]).args(options).env("BATON_FAULTS", fault))
}

#[test]
fn requests_wait_for_a_killed_or_frozen_rank_and_its_peer_keeps_its_weights() {
    let (folder, request) = (Folder::of(Seeded::GraniteMoe), [greedy(1, 20, 8)]);
    let expected = alone(&folder, &request);
    let cluster = Cluster::up(folder.path(), &["--ranks=2", TIMEOUT]);
    for (fault, cause) in [(Signal::KILL, "SIGKILL"), (Signal::STOP, "silent for 2s")] {
        let (before, epoch) = (cluster.each_of("both", "pid"), cluster.each("epoch")[0]);
        signal(before[1], fault);
        Reply::assert_same(&cluster.ask_alone(Via::HttpStream, &request), &expected, cause);
        assert!(cluster.process.logged("restarting it now").starts_with("worker 1"));
        cluster.process.logged(cause);
        assert!(!is_running(before[1]) && cluster.each("pid").contains(&before[0]));
        assert!(cluster.each("epoch").iter().all(|&now| now > epoch));
    }
}

#[test]
fn a_request_that_kills_workers_is_given_up_and_those_beside_it_finish() {
    let (folder, others) =
        (Folder::of(Seeded::GraniteMoe), [1, 2, 3].map(|seed| greedy(seed, 20, 200)));
    let expected = alone(&folder, &others);
    let cluster = up(&folder, "step-fails:0:300", &[]);
    std::thread::scope(|scope| {
        let beside = others.each_ref().map(|other| scope.spawn(|| cluster.ask(Via::Grpc, other)));
        let refused = cluster.try_ask(Via::Http, &greedy(4, 290, 20)).unwrap_err();
        assert!(refused.status == "500" && refused.message.contains("3 times"), "{refused:?}");
        Reply::assert_same(&beside.map(|one| one.join().unwrap()), &expected, "beside a killer");
    });
    cluster.until(1, "ready");
    cluster.returns_to_baseline();
}

#[test]
fn a_rank_whose_step_hangs_is_restarted_and_not_the_one_that_waits_for_it() {
    let folder = Folder::of(Seeded::GraniteMoe);
    let cluster = up(&folder, "step-hangs:1:300", &["--tensor-parallel=2", TIMEOUT]);
    let (pids, hanging) = (cluster.each_of("both", "pid"), cluster.begin(&greedy(1, 300, 1)));
    cluster.process.logged("worker 1: a step made no progress for 2s");
    cluster.process.logged("a group has stalled");
    drop(hanging);
    cluster.ask(Via::Grpc, &greedy(2, 20, 8));
    assert!(!is_running(pids[1]) && cluster.each("pid").contains(&pids[0]));
}

#[test]
#[ignore = "keeps a core busy for half a minute"]
fn a_step_that_spins_for_ever_is_noticed() {
    let folder = Folder::of(Seeded::Llama);
    let cluster = up(&folder, "step-spins:0:300", &[TIMEOUT]);
    let _spinning = cluster.begin(&greedy(1, 300, 1));
    cluster.process.logged("worker 0: a step made no progress");
}

#[test]
fn a_step_that_is_only_slow_disturbs_neither_its_rank_nor_one_that_waits_for_it() {
    let folder = Folder::of(Seeded::GraniteMoe);
    let cluster = up(&folder, "step-crawls:1:300", &["--tensor-parallel=2", TIMEOUT]);
    let before = (cluster.each("pid"), cluster.each("epoch"));
    cluster.ask(Via::Grpc, &greedy(1, 300, 1));
    assert_eq!((cluster.each("pid"), cluster.each("epoch")), before);
}

#[test]
fn restarts_back_off_while_they_fail() {
    let folder = Folder::of(Seeded::Llama);
    let cluster = Cluster::up(folder.path(), &[]);
    let [shard, aside] =
        ["model-2.safetensors", "aside"].map(|to| format!("{}/{to}", folder.path()));
    std::fs::rename(&shard, &aside).unwrap();
    signal(cluster.each("pid")[0], Signal::KILL);
    for pause in ["250ms", "500ms", "1s"] {
        let line = cluster.process.logged(&format!("restarting it in {pause}"));
        assert!(line.contains("model-2.safetensors"), "{line}");
    }
    std::fs::rename(&aside, &shard).unwrap();
    cluster.ask(Via::Grpc, &greedy(1, 20, 8));
}

#[test]
fn a_call_with_a_deadline_outwaits_those_that_have_none() {
    let (folder, request) = (Folder::of(Seeded::Llama), greedy(1, 20, 8));
    let cluster = Cluster::start(&mut baton(&["coordinator", folder.path(), "--restart-wait=0"]));
    let doomed = Process::spawn(&mut cluster.worker(0, 0));
    cluster.until(1, "ready");
    signal(doomed.pid(), Signal::STOP);
    let mut call = tonic::Request::new(generate_request(&request));
    call.set_timeout(Duration::from_mins(3));
    let mut timed = cluster.runtime.block_on(cluster.inference().generate(call)).unwrap();
    let mut plain = cluster.begin(&request);
    drop(doomed);
    let refused = cluster.runtime.block_on(plain.message()).unwrap_err();
    assert_eq!(refused.code(), tonic::Code::Unavailable);

    let _again = Process::spawn(&mut cluster.worker(0, 0));
    let deltas = std::iter::from_fn(|| cluster.next(timed.get_mut()));
    assert_eq!(deltas.flat_map(|delta| delta.token_ids).count(), 8);
}
