//! Measurements, which print their figures: the pause after a kill, and probes under overload.

use std::time::{Duration, Instant};

use baton_tests::{Cluster, Folder, Process, Seeded, Signal, Via, baton, signal};

use crate::chaos::Ending;
use crate::greedy;

fn show(what: &str, mut times: Vec<Duration>) {
    times.sort();
    let (median, most) = (times[times.len() / 2], times[times.len() - 1]);
    println!("{what}: median {median:.1?}, longest {most:.1?}, of {}", times.len());
}

#[test]
#[ignore = "a measurement"]
fn after_a_kill_with_a_spare_group() {
    let folder = Folder::of(Seeded::GraniteMoe);
    let cluster = Cluster::up(folder.path(), &["--groups=2"]);
    let (mut pauses, mut prefills) = (Vec::new(), Vec::new());
    for seed in 0..20 {
        let mut reply = cluster.begin(&greedy(seed, 500, 1000));
        let mut next = || cluster.next(&mut reply).map(|delta| delta.token_ids.len());
        next();
        let busy = cluster.workers().into_iter().find(|worker| worker["requests"] == 1).unwrap();
        signal(busy["pid"].as_u64().unwrap() as u32, Signal::KILL);
        let gap = || Some(Instant::now()).filter(|_| next().is_some()).map(|since| since.elapsed());
        pauses.extend(std::iter::from_fn(gap).max());
        cluster.until(2, "ready");

        let began = Instant::now();
        cluster.ask(Via::Grpc, &greedy(100 + seed, 500, 1));
        prefills.push(began.elapsed());
    }
    assert_eq!(cluster.get("/v1/cluster").1["replays"], 20);
    show("the longest gap in a stream", pauses);
    show("a prompt as long, alone", prefills);
}

#[test]
#[ignore = "a measurement"]
fn of_probes_under_overload() {
    let (folder, over) = (Folder::of(Seeded::GraniteMoe), Default::default());
    let mut cluster = Cluster::start(&mut baton(&["coordinator", folder.path(), "--max-queue=16"]));
    let mut worker = Process::spawn(&mut cluster.worker(0, 0));
    worker.until_probes([true; 3]);
    let urls = [&mut cluster.process, &mut worker].map(|it| it.printed("Probes") + "/livez");
    std::thread::scope(|scope| {
        let (ending, cluster) = (Ending(&over), &cluster);
        for seed in 0..64 {
            let (request, over) = (greedy(seed, 1000, 200), ending.0);
            scope.spawn(move || {
                while !over.load(std::sync::atomic::Ordering::Relaxed) {
                    if cluster.try_ask(Via::HttpStream, &request).is_err() {
                        std::thread::sleep(Duration::from_millis(20));
                    }
                }
            });
        }
        for (what, url) in ["the coordinator", "the worker"].into_iter().zip(urls) {
            let probe = |_| {
                std::thread::sleep(Duration::from_millis(10));
                let began = Instant::now();
                assert_eq!(baton_tests::agent(None).get(&url).call().unwrap().status(), 200);
                began.elapsed()
            };
            show(what, (0..200).map(probe).collect());
        }
    });
}
