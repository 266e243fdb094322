//! A generation side with no room. Requests wait with their pages, and none is prefilled twice.

use std::collections::HashSet;

use baton_tests::{Cluster, Folder, Reply, Seeded, Signal, Via, baton, signal};
use serde_json::Value;

use crate::greedy;
use crate::handoff::{ALWAYS, alone, split};

fn crowd(count: u64, output: usize) -> Vec<Value> {
    (0..count).map(|seed| greedy(seed, 1 + seed as usize % 40, output)).collect()
}

fn serves(cluster: &Cluster, requests: &[Value], expected: &[Reply]) {
    let counts = || {
        let prefills: u32 = cluster.each_of("prefill", "placed").iter().sum();
        [prefills.into(), cluster.handoffs("done")]
    };
    let after = counts().map(|before| before + requests.len() as u64);
    let replies = std::thread::scope(|scope| {
        let asking: Vec<_> =
            requests.iter().map(|body| scope.spawn(|| cluster.ask(Via::Grpc, body))).collect();
        asking.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<_>>()
    });
    Reply::assert_same(&replies, expected, "under saturation");
    assert_eq!(counts(), after);
    assert!(cluster.handoffs("retries") > 0 && cluster.handoffs("recomputes") == 0);
}

#[test]
fn two_hundred_requests_pass_through_two_rows() {
    let (folder, requests) = (Folder::of(Seeded::GraniteMoe), crowd(200, 6));
    let expected = alone(&folder, &requests);
    let cluster = split(folder.path(), &["--prefill=1", "--max-sequences=2"]);
    serves(&cluster, &requests, &expected);
    cluster.returns_to_baseline();

    // Rank 1's rows are both taken by transfers that never arrive, so all its steps are empty.
    let mut up = baton(&["up", folder.path(), ALWAYS, "--prefill=3", "--generation-ranks=2"]);
    up.args(["--max-sequences=2", "--transfer-timeout=600", "--log=baton_cache=trace"]);
    let cluster =
        Cluster::start(up.arg("--cache-tokens=512").env("BATON_FAULTS", "stream-stalls:1:10"));
    let pids = cluster.each_of("generation", "pid");
    pids.iter().for_each(|&pid| signal(pid, Signal::STOP));
    let stalled = [1, 2, 3, 4].map(|seed| cluster.begin(&greedy(1000 + seed, 160, 2)));
    cluster.until_each("generation", "requests", &[2, 2]);
    pids.iter().for_each(|&pid| signal(pid, Signal::CONT));
    cluster.until_each("generation", "requests", &[0, 2]);
    serves(&cluster, &requests, &expected);
    assert_eq!(cluster.each_of("generation", "free_rows")[1], 0);
    let steps = cluster.process.log("worker 4: ");
    let checksums: HashSet<_> =
        steps.iter().filter_map(|line| Some(line.split_once("planned=")?.1)).collect();
    assert!(steps.len() > 200 && checksums.len() == 1, "{checksums:?}");
    drop(stalled);
    cluster.returns_to_baseline();
}

#[test]
fn ten_times_what_the_pool_holds_keeps_flowing() {
    let (folder, requests) = (Folder::of(Seeded::Llama), crowd(40, 60));
    let cluster = split(folder.path(), &["--prefill=1", "--cache-tokens=256"]);
    serves(&cluster, &requests, &alone(&folder, &requests));
    cluster.returns_to_baseline();
}

#[test]
fn back_pressure_reaches_the_client_and_a_reply_says_how_long_it_waited() {
    let folder = Folder::of(Seeded::Llama);
    let mut up = baton(&["up", folder.path(), ALWAYS, "--prefill=2", "--max-sequences=1"]);
    up.args(["--max-queue=1", "--transfer-timeout=600"]).env("BATON_FAULTS", "stream-stalls:0:10");
    let cluster = Cluster::start(&mut up);
    let [stalled, mut parked] = [greedy(1, 160, 4), greedy(2, 20, 4)].map(|request| {
        let mut reply = cluster.begin(&request);
        assert_eq!(cluster.next(&mut reply).unwrap().token_ids.len(), 1);
        reply
    });
    let _queued = cluster.begin(&greedy(3, 20, 4));
    assert_eq!(cluster.handoffs("waiting"), 1);
    for (via, status) in [(Via::Http, "429"), (Via::Grpc, "ResourceExhausted")] {
        assert_eq!(cluster.try_ask(via, &greedy(4, 20, 4)).unwrap_err().status, status);
    }

    drop(stalled);
    let timing = std::iter::from_fn(|| cluster.next(&mut parked)).last().unwrap().timing.unwrap();
    assert_eq!(timing.retries, 1);
    assert!(timing.transfer_ms > 0.0 && timing.retry_ms > 0.0, "{timing:?}");
    cluster.returns_to_baseline();
}
