//! Cancels, stalls and deaths at each stage of a hand-off.

use std::net::TcpListener;

use baton_tests::{Cluster, Folder, Process, Reply, Seeded, Signal, Via};
use baton_tests::{baton, eventually, signal};
use serde_json::Value;

use crate::greedy;
use crate::handoff::{ALWAYS, alone};

/// Holds a transfer of ten pages or more for as long as a test lasts.
const STALL: &str = "stream-stalls:0:10";
const PATIENT: &str = "--transfer-timeout=600";

fn long(seed: u64) -> Value {
    greedy(seed, 160, 6)
}

fn short(seed: u64) -> Value {
    greedy(seed, 100, 6)
}

pub fn up(folder: &Folder, fault: &str, options: &[&str]) -> Cluster {
    Cluster::start(baton(&["up", folder.path(), ALWAYS]).args(options).env("BATON_FAULTS", fault))
}

pub fn coordinator(folder: &Folder, options: &[&str]) -> Cluster {
    Cluster::start(baton(&["coordinator", folder.path(), ALWAYS, PATIENT]).args(options))
}

pub fn worker(cluster: &Cluster, role: &str, group: u32, fault: &str) -> Process {
    Process::spawn(cluster.worker(group, 0).args(["--role", role]).env("BATON_FAULTS", fault))
}

#[test]
fn a_cancel_at_any_stage_frees_both_sides() {
    let folder = Folder::of(Seeded::Llama);
    let cluster = up(&folder, STALL, &["--prefill=2", "--max-sequences=1", PATIENT]);
    let started = |request| {
        let mut reply = cluster.begin(&request);
        cluster.next(&mut reply);
        reply
    };
    for seed in [10, 20, 30] {
        let pids = cluster.each_of("prefill", "pid");
        pids.iter().for_each(|&pid| signal(pid, Signal::STOP));
        drop(cluster.begin(&long(seed)));
        cluster.until_each("prefill", "requests", &[0, 0]);
        pids.iter().for_each(|&pid| signal(pid, Signal::CONT));

        let (moving, waiting) = (started(long(seed + 1)), started(short(seed + 2)));
        cluster.until_each("generation", "free_rows", &[0]);
        assert_eq!(cluster.handoffs("waiting"), 1);
        drop(waiting);
        eventually("none waits", || (cluster.handoffs("waiting") == 0).then_some(()));
        drop(moving);
        cluster.returns_to_baseline();

        let mut generating = started(greedy(seed + 3, 20, 900));
        cluster.next(&mut generating);
        drop(generating);
        cluster.returns_to_baseline();
    }
    assert_eq!((cluster.handoffs("done"), cluster.handoffs("recomputes")), (3, 0));
}

#[test]
fn a_cancelled_requests_pages_are_not_reused_before_its_late_write_lands() {
    let (folder, next) = (Folder::of(Seeded::Llama), [short(2)]);
    let expected = alone(&folder, &next);
    let cluster = up(&folder, "write-delayed:0:10", &["--prefill=1", "--max-sequences=1"]);
    let cancelled = cluster.begin(&long(1));
    cluster.process.logged("delaying a write");
    drop(cancelled);
    Reply::assert_same(&cluster.ask_alone(Via::Grpc, &next), &expected, "after a cancel");
    // This one is written later still, and then the last reads the pages that the second left.
    cluster.ask(Via::Grpc, &long(3));
    Reply::assert_same(&cluster.ask_alone(Via::Grpc, &next), &expected, "from the cache");
    cluster.returns_to_baseline();
}

#[test]
fn a_stalled_or_cut_transfer_is_computed_again_and_the_link_recovers() {
    let (folder, requests) = (Folder::of(Seeded::GraniteMoe), [long(1), short(2)]);
    for (fault, side) in [
        (STALL, "--generation=1"),
        ("stream-cut:0:10", "--generation-ranks=2"),
        ("stream-stalls:1:10", "--generation-tensor-parallel=2"),
    ] {
        let cluster = up(&folder, fault, &[side, "--transfer-timeout=2"]);
        let links = cluster.links().len();
        for (request, expected) in requests.iter().zip(alone(&folder, &requests)) {
            assert_eq!(cluster.ask(Via::Grpc, request).ids, expected.ids, "{fault}");
            cluster.until_linked(links);
        }
        assert_eq!((cluster.handoffs("done"), cluster.handoffs("recomputes")), (1, 1));
        cluster.returns_to_baseline();
    }
}

#[test]
fn others_generate_while_a_transfer_stalls() {
    let folder = Folder::of(Seeded::Llama);
    let cluster = Cluster::start(
        baton(&["up", folder.path(), "--prefill=1", "--local-prefill-tokens=100", PATIENT])
            .env("BATON_FAULTS", STALL),
    );
    let mut stalled = cluster.begin(&long(1));
    cluster.next(&mut stalled);
    Reply::assert_same(
        &cluster.ask_alone(Via::Grpc, &[short(2)]),
        &alone(&folder, &[short(2)]),
        "beside a stall",
    );
    assert_eq!(cluster.each_of("generation", "requests"), [1]);
}

#[test]
fn transfers_that_wait_in_line_for_longer_than_the_time_out_still_arrive() {
    let (folder, requests) = (Folder::of(Seeded::Llama), [1, 2, 3, 4].map(short));
    let cluster = up(&folder, "write-delayed:0", &["--prefill=1", "--transfer-timeout=2"]);
    Reply::assert_same(
        &cluster.ask_together(Via::Grpc, &requests),
        &alone(&folder, &requests),
        "in line",
    );
    assert_eq!(cluster.handoffs("done"), 4);
}

#[test]
fn a_prefill_worker_may_die_at_any_stage_and_return_at_its_address() {
    let (folder, requests) = (Folder::of(Seeded::Llama), [long(1), short(2), short(3), short(4)]);
    let expected = alone(&folder, &requests);
    let cluster = coordinator(&folder, &["--max-sequences=1"]);
    let _generation = worker(&cluster, "generation", 0, STALL);
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let start =
        || Process::spawn(cluster.worker(0, 0).args(["--role=prefill", "--advertise", &address]));
    let mut doomed = vec![start()];
    doomed.extend([1, 2].map(|group| worker(&cluster, "prefill", group, "")));
    cluster.until_linked(3);

    let (cluster, requests) = (&cluster, &requests);
    std::thread::scope(|scope| {
        let ask = |index: usize| scope.spawn(move || cluster.ask(Via::Grpc, &requests[index]));
        let moving = ask(0);
        cluster.until_each("generation", "free_rows", &[0]);
        let waiting = ask(1);
        eventually("one waits", || (cluster.handoffs("waiting") == 1).then_some(()));
        signal(doomed[2].pid(), Signal::STOP);
        let prefilling = ask(2);
        cluster.until_each("prefill", "requests", &[1, 1, 1]);
        doomed.clear();
        let replies = [moving, waiting, prefilling].map(|thread| thread.join().unwrap());
        Reply::assert_same(&replies, &expected[..3], "with no prefill worker left");
    });
    cluster.returns_to_baseline();

    let _again = start();
    cluster.until_linked(1);
    Reply::assert_same(
        &cluster.ask_alone(Via::Grpc, &requests[3..]),
        &expected[3..],
        "after a restart",
    );
    assert_eq!(cluster.links()[0]["pulls"], 1);
}

#[test]
fn a_generation_workers_death_costs_no_second_prefill_unless_it_was_the_last() {
    let folder = Folder::of(Seeded::Llama);
    let cluster = coordinator(&folder, &["--restart-wait=0"]);
    let (_prefill, doomed) =
        (worker(&cluster, "prefill", 0, ""), worker(&cluster, "generation", 0, STALL));
    cluster.until_linked(1);
    let (reply, spare) = std::thread::scope(|scope| {
        let asking = scope.spawn(|| cluster.ask(Via::Grpc, &long(1)));
        cluster.until_each("generation", "requests", &[1]);
        let spare = worker(&cluster, "generation", 1, "");
        cluster.until_linked(2);
        drop(doomed);
        (asking.join().unwrap(), spare)
    });
    Reply::assert_same(&[reply], &alone(&folder, &[long(1)]), "on the spare");
    assert_eq!((cluster.each_of("prefill", "placed"), cluster.handoffs("done")), (vec![1], 1));

    signal(spare.pid(), Signal::STOP);
    std::thread::scope(|scope| {
        let asking = scope.spawn(|| cluster.try_ask(Via::Grpc, &long(2)));
        cluster.until_each("generation", "requests", &[1]);
        drop(spare);
        assert_eq!(asking.join().unwrap().unwrap_err().status, "Unavailable");
    });
    assert_eq!(cluster.get("/health").0, 503);
    cluster.returns_to_baseline();
}

#[test]
fn hand_offs_go_on_through_aborted_exchanges_on_both_sides() {
    let (folder, requests) =
        (Folder::of(Seeded::GraniteMoe), [1, 2, 3, 4].map(|seed| greedy(seed, 900, 8)));
    let cluster = up(&folder, "abort-at-step:1:5", &["--prefill=1", "--ranks=2"]);
    Reply::assert_same(
        &cluster.ask_together(Via::Grpc, &requests),
        &alone(&folder, &requests),
        "through aborts",
    );
    assert!(cluster.each("epoch").iter().all(|&epoch| epoch > 2));
    cluster.returns_to_baseline();
}
