//! How `baton up` starts and ends, and that its workers never outlive it.

use std::fs::File;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::Command;

use baton_tests::{Cluster, Folder, Process, Seeded, Signal, Via};
use baton_tests::{baton, eventually, is_running, signal};

use crate::greedy;

#[test]
fn up_reports_each_stage_and_is_ready_when_it_says_so() {
    let folder = Folder::of(Seeded::GraniteMoe);
    let mut command = baton(&["up", "--served-name=tiny", "--max-context=500"]);
    command.current_dir(folder.path()).env("BATON_MODEL", ".").env("BATON_MAX_SEQUENCES", "3");
    let mut cluster = Cluster::start(&mut command);

    assert_eq!(cluster.get("/health").0, 200);
    assert_eq!(cluster.get("/v1/models").1["data"][0]["id"], "tiny");
    assert_eq!(cluster.each("total_rows"), [3]);
    assert_eq!(cluster.process.printed("Model"), "tiny, up to 500 tokens");
    assert!(cluster.process.printed("curl").contains(&cluster.http));

    signal(cluster.process.pid(), Signal::INT);
    let stderr = cluster.process.wait().stderr;
    let stages: Vec<_> = stderr.lines().map(|line| line.split(':').next().unwrap()).collect();
    assert_eq!(stages, ["Load weights ...", "Load weights", "Warm up ...", "Warm up"]);
}

#[test]
fn ctrl_c_and_sigterm_stop_every_process() {
    let folder = Folder::of(Seeded::Llama);
    let stops: [fn(&Process); 2] = [Process::press_ctrl_c, |up| signal(up.pid(), Signal::TERM)];
    for stop in stops {
        let mut cluster =
            Cluster::start(baton(&["up", folder.path(), "--groups=2"]).process_group(0));
        let workers = cluster.each("pid");
        assert!(workers.iter().all(|&pid| is_running(pid)));
        stop(&cluster.process);
        let ended = cluster.process.wait();
        assert!(ended.status.success() && !ended.stderr.contains("error"), "{ended:#?}");
        assert!(!workers.iter().any(|&pid| is_running(pid)));
    }
}

#[test]
fn a_killed_parent_leaves_no_serving_worker() {
    let folder = Folder::of(Seeded::Llama);
    let mut cluster = Cluster::up(folder.path(), &["--groups=2"]);
    signal(cluster.process.pid(), Signal::KILL);
    // Workers inherit standard output, which so stays open for as long as any of them lives.
    assert_eq!(cluster.process.wait().status.code(), None);
}

#[test]
fn a_worker_that_is_stuck_loading_goes_with_its_parent() {
    for stop in [Signal::KILL, Signal::TERM] {
        let folder = Folder::of(Seeded::Llama);
        let index = format!("{}/model.safetensors.index.json", folder.path());
        std::fs::remove_file(&index).unwrap();
        assert!(Command::new("mkfifo").arg(&index).status().unwrap().success());

        let up = Process::spawn(&mut baton(&["up", folder.path()]));
        // This opens when the worker starts to read, and the worker reads until it is closed.
        let opening = std::thread::spawn(|| File::options().write(true).open(index).unwrap());
        eventually("the worker loads", || opening.is_finished().then_some(()));
        let mut pipe = opening.join().unwrap();
        signal(up.pid(), stop);
        eventually("the worker has gone", || pipe.write_all(b" ").err());
    }
}

#[test]
fn a_suspended_up_keeps_its_workers_for_longer_than_one_started_by_hand_waits() {
    let folder = Folder::of(Seeded::Llama);
    let cluster = Cluster::up(folder.path(), &["--worker-timeout=4"]);
    let own = cluster.each("pid");
    let by_hand = Process::spawn(&mut cluster.worker(1, 0));
    cluster.until(2, "ready");
    signal(cluster.process.pid(), Signal::STOP);
    by_hand.logged("lost the coordinator");
    drop(by_hand);
    signal(cluster.process.pid(), Signal::CONT);
    cluster.until(1, "ready");
    cluster.ask(Via::Grpc, &greedy(1, 20, 8));
    assert_eq!(cluster.each("pid"), own);
    assert!(cluster.process.log("lost the coordinator").is_empty());
}

#[test]
fn ranks_use_no_shared_memory_and_keep_nccl_from_it_unless_told() {
    let folder = Folder::of(Seeded::GraniteMoe);
    for told in [None, Some("0")] {
        let mut up = baton(&["up", folder.path(), "--ranks=2"]);
        up.env_remove("NCCL_SHM_DISABLE").envs(told.map(|value| ("NCCL_SHM_DISABLE", value)));
        let cluster = Cluster::start(&mut up);
        for pid in cluster.each("pid") {
            let read = |file| std::fs::read(format!("/proc/{pid}/{file}")).unwrap();
            let holds = |file, text: &str| String::from_utf8_lossy(&read(file)).contains(text);
            assert!(holds("environ", &format!("NCCL_SHM_DISABLE={}", told.unwrap_or("1"))));
            assert!(!holds("maps", "/dev/shm"));
        }
    }
}
