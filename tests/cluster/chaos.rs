//! Seeded kills and freezes of workers of every role, under load.
//!
//! `CHAOS_FAULTS` sets how many each layout suffers, and `CHAOS_SEED` which and when.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use baton_tests::{Cluster, Folder, Reply, Seeded, Signal, Via};
use baton_tests::{eventually, is_running, signal, with};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::greedy;
use crate::handoff::{ALWAYS, alone};
use crate::recovery::TIMEOUT;

const CLIENTS: usize = 6;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// Every other one is sampled.
pub fn requests(random: &mut Rng) -> Vec<Value> {
    let request = |seed| {
        let request = greedy(seed, random.usize(1..200), random.usize(20..80));
        with(&request, json!({ "temperature": seed % 2, "seed": seed }))
    };
    (0..12).map(request).collect()
}

/// Ends the clients' loops, even if the test panics.
pub struct Ending<'a>(pub &'a AtomicBool);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// Calls `fault` so many times under load, each once the cluster is whole again.
pub fn survives(
    cluster: &Cluster,
    folder: &Folder,
    faults: usize,
    mut fault: impl FnMut(usize, &mut Rng),
) {
    let mut random = Rng::with_seed(setting("CHAOS_SEED", 1));
    let requests = requests(&mut random);
    let expected = alone(folder, &requests);
    let (workers, links) = (cluster.workers().len(), cluster.links().len());
    let pages = || cluster.each("total_pages").iter().sum::<u32>();
    let (baseline, over, replies) = (pages(), AtomicBool::new(false), AtomicUsize::new(0));

    let client = |first: usize| {
        for turn in (first..).take_while(|_| !over.load(Relaxed)) {
            let at = turn * 5 % requests.len();
            let reply = cluster.ask(Via::ALL[first % 3], &requests[at]);
            Reply::assert_same(&[reply], &expected[at..=at], &format!("as request {at}"));
            replies.fetch_add(1, Relaxed);
        }
    };
    std::thread::scope(|scope| {
        let _ending = Ending(&over);
        let clients: Vec<_> =
            (0..CLIENTS).map(|first| scope.spawn(move || client(first))).collect();
        for index in 0..faults {
            // The clients get on between faults, or their requests would look like the cause.
            let enough = replies.load(Relaxed) + CLIENTS + random.usize(..CLIENTS);
            eventually("the clients get on", || {
                assert!(!clients.iter().any(|client| client.is_finished()), "a client failed");
                (replies.load(Relaxed) >= enough).then_some(())
            });
            fault(index, &mut random);
            cluster.until(workers, "ready");
            cluster.until_linked(links);
        }
    });

    cluster.returns_to_baseline();
    let replays = &cluster.get("/v1/cluster").1["replays"];
    println!("{workers} workers: {faults} faults, {replies:?} replies, {replays} replays");
    assert_ne!(replays, 0);
    assert_eq!(pages(), baseline);
}

/// The roles take turns, and one fault in four is a freeze.
fn survives_signals(layout: &[&str], roles: &[&str]) {
    let folder = Folder::of(Seeded::GraniteMoe);
    let cluster = Cluster::up(folder.path(), &[layout, &[TIMEOUT, "--max-sequences=4"]].concat());
    let faults = setting("CHAOS_FAULTS", 4 * roles.len() as u64) as usize;
    survives(&cluster, &folder, faults, |index, random| {
        let pid = random.choice(cluster.each_of(roles[index % roles.len()], "pid")).unwrap();
        signal(pid, if index / roles.len() % 4 == 1 { Signal::STOP } else { Signal::KILL });
        eventually("it is gone", || {
            (!is_running(pid) && !cluster.each("pid").contains(&pid)).then_some(())
        });
    });
    assert_eq!(cluster.process.log("restarting it").len(), faults, "no sound worker is lost");
}

#[test]
fn streams_outlive_faults_among_groups_of_ranks() {
    survives_signals(&["--groups=2", "--ranks=2"], &["both"]);
}

#[test]
fn streams_outlive_faults_on_both_sides_with_no_spare() {
    survives_signals(&["--prefill=1", "--generation-ranks=2", ALWAYS], &["prefill", "generation"]);
}
