//! What a group of real processes does when one rank runs out of memory, aborts, stalls or dies.

use baton_tests::{Cluster, Folder, Process, Reply, Seeded, Signal, Via};
use baton_tests::{baton, eventually, signal};

use crate::greedy;
use crate::invariance::mixture;

fn alone(folder: &Folder) -> Vec<Reply> {
    Cluster::up(folder.path(), &[]).ask_alone(Via::Grpc, &mixture())
}

#[test]
fn a_warmup_shape_that_one_rank_has_no_memory_for_is_skipped_by_all() {
    let folder = Folder::of(Seeded::GraniteMoe);
    let mut up = baton(&["up", folder.path(), "--ranks=3", "--max-sequences=80"]);
    let cluster = Cluster::start(up.env("BATON_FAULTS", "between-dispatch-and-combine:1:100"));
    for skipped in ["80 × 3 tokens: rank 1: out of memory", "40 × 3 tokens: rank 1"] {
        cluster.process.logged(&format!("skipped the warmup shape of {skipped}"));
    }
    cluster.process.logged("64 sequences, steps of 64");
    assert_eq!(cluster.each("total_rows"), [64; 3]);

    // The fault is still armed, and a long prompt goes to each rank in turn.
    let long = [1, 2, 3].map(|seed| greedy(seed, 300, 4));
    let expected = Cluster::up(folder.path(), &[]).ask_alone(Via::Grpc, &long);
    Reply::assert_same(&cluster.ask_alone(Via::Grpc, &long), &expected, "in smaller steps");
    assert_eq!((cluster.each("placed"), cluster.each("epoch")), (vec![1; 3], vec![3; 3]));
}

#[test]
fn an_empty_rank_with_a_full_pool_steps_with_the_others_and_its_cache_is_untouched() {
    let folder = Folder::of(Seeded::GraniteMoe);
    let options =
        ["--ranks=2", "--cache-tokens=64", "--max-sequences=1", "--log=baton_cache=trace"];
    let cluster = Cluster::up(folder.path(), &options);
    // The ranks take turns, and each request leaves two of the four pages in the prefix cache.
    let filling = [1, 2, 3, 4].map(|seed| greedy(seed, 32, 1));
    cluster.ask_alone(Via::Grpc, &filling);
    let request = [greedy(5, 20, 40)];
    let expected = Cluster::up(folder.path(), &[]).ask_alone(Via::Grpc, &request);
    Reply::assert_same(&cluster.ask_alone(Via::Grpc, &request), &expected, "beside a full rank");

    for (worker, empty_steps) in [("worker 0: ", 2), ("worker 1: ", 42)] {
        let steps = eventually("every step is logged", || {
            Some(cluster.process.log(worker)).filter(|steps| steps.len() == 44)
        });
        let empty = |line: &String| line.contains("planned=false");
        let checksum = |line: &String| line.rsplit_once("checksum=").unwrap().1.to_owned();
        assert_eq!(steps.iter().filter(|line| empty(line)).count(), empty_steps);
        for [before, after] in steps.array_windows() {
            assert_eq!(checksum(before) == checksum(after), empty(after), "{after}");
        }
    }
}

#[test]
fn streams_go_on_unchanged_through_aborted_exchanges() {
    let folder = Folder::of(Seeded::GraniteMoe);
    for layout in ["--ranks=3", "--tensor-parallel=2"] {
        let mut up = baton(&["up", folder.path(), layout]);
        let undisturbed = Cluster::start(&mut up).ask_alone(Via::Grpc, &mixture());
        let cluster = Cluster::start(up.env("BATON_FAULTS", "abort-at-step:1:5"));
        Reply::assert_same(&cluster.ask_together(Via::Grpc, &mixture()), &undisturbed, layout);
        assert!(cluster.each("epoch").iter().all(|&epoch| epoch > 1));
        cluster.returns_to_baseline();
    }
}

#[test]
fn a_dead_ranks_requests_move_to_another_group_and_its_own_re_forms() {
    let folder = Folder::of(Seeded::Qwen3Moe);
    let (expected, secret) = (alone(&folder), "--secret=sesame");
    let cluster = Cluster::start(&mut baton(&["coordinator", folder.path(), "--ranks=2", secret]));
    let start = |group, rank| Process::spawn(cluster.worker(group, rank).arg(secret));
    let [survivor, doomed, other, _] = &[(0, 0), (0, 1), (1, 0), (1, 1)].map(|(g, r)| start(g, r));
    cluster.until(4, "ready");

    let kill = || signal(doomed.pid(), Signal::KILL);
    let replies = cluster.ask_together_while(Via::Grpc, &mixture(), kill);
    Reply::assert_same(&replies, &expected, "after a replay");
    assert_ne!(cluster.get("/v1/cluster").1["replays"], 0);
    cluster.until(1, "warming");

    let _replacement = start(0, 1);
    cluster.until(4, "ready");
    assert!(cluster.each("pid").contains(&survivor.pid()));
    signal(other.pid(), Signal::KILL);
    cluster.until(2, "ready");
    Reply::assert_same(&cluster.ask_together(Via::Grpc, &mixture()), &expected, "once re-formed");
    cluster.returns_to_baseline();
}

#[test]
fn with_no_other_group_and_no_restart_a_dead_ranks_requests_end_with_a_retryable_error() {
    let folder = Folder::of(Seeded::GraniteMoe);
    let options = ["coordinator", folder.path(), "--ranks=2", "--restart-wait=1"];
    let cluster = Cluster::start(&mut baton(&options));
    let ranks = [0, 1].map(|rank| Process::spawn(&mut cluster.worker(0, rank)));
    cluster.until(2, "ready");
    signal(ranks[1].pid(), Signal::STOP);
    std::thread::scope(|scope| {
        let asking = scope.spawn(|| cluster.try_ask(Via::Grpc, &greedy(1, 8, 8)));
        eventually("the request is placed", || (cluster.live_requests() == 1).then_some(()));
        signal(ranks[1].pid(), Signal::KILL);
        assert_eq!(asking.join().unwrap().unwrap_err().status, "Unavailable");
    });
    assert_eq!((cluster.get("/health").0, cluster.each("pid")), (503, vec![ranks[0].pid()]));
}

#[test]
fn a_rank_that_stalls_in_warmup_is_named_and_can_be_replaced() {
    let folder = Folder::of(Seeded::GraniteMoe);
    let options = ["coordinator", folder.path(), "--ranks=2", "--warmup-timeout=3"];
    let cluster = Cluster::start(&mut baton(&options));
    let stalled = Process::spawn(&mut cluster.worker(0, 1));
    cluster.until(1, "warming");
    signal(stalled.pid(), Signal::STOP);
    let _sound = Process::spawn(&mut cluster.worker(0, 0));
    cluster.process.logged("rank 1 did not finish planning memory within 3s");

    let _replacement = Process::spawn(&mut cluster.worker(0, 1));
    cluster.until(2, "ready");
}
