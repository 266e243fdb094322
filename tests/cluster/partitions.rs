//! Workers that are cut off from the network, under load.
//!
//! Each test runs itself again in a network namespace that reaches nothing. There it has a bridge, on
//! which each worker has a namespace of its own.

use std::process::Command;
use std::time::Instant;

use baton_tests::{Cluster, Folder, Process, Seeded, Via, baton};

use crate::chaos::survives;
use crate::greedy;
use crate::handoff::ALWAYS;
use crate::recovery::TIMEOUT;

const INSIDE: &str = "CHAOS_NAMESPACE";
const SECRET: &str = "--secret=sesame";
const SEATS: [(&str, u32); 3] = [("prefill", 0), ("generation", 0), ("generation", 1)];

fn run(line: &str) {
    let mut words = line.split(' ');
    let status = Command::new(words.next().unwrap()).args(words).status().unwrap();
    assert!(status.success(), "`{line}` failed");
}

fn address(index: usize) -> String {
    format!("10.0.0.{}", index + 2)
}

/// A process that holds a namespace, which is joined to the bridge by `port{index}`.
fn host(index: usize) -> Process {
    let mut holder =
        Process::spawn(Command::new("unshare").args(["--net", "sh", "-c", "echo made; exec cat"]));
    holder.printed("made");
    let (pid, address) = (holder.pid(), address(index));
    run(&format!("ip link add port{index} up master hub type veth peer name eth0 netns {pid}"));
    run(&format!("nsenter -t {pid} -n ip address add {address}/24 dev eth0"));
    run(&format!("nsenter -t {pid} -n ip link set eth0 up"));
    holder
}

/// Runs the test `name` again in a namespace with a bridge, unless this is that run.
fn is_inside(name: &str) -> bool {
    if std::env::var_os(INSIDE).is_none() {
        let mut again = Command::new("unshare");
        again.args(["--user", "--map-root-user", "--net"]).arg(std::env::current_exe().unwrap());
        let ended =
            Process::run(again.args([name, "--ignored", "--nocapture"]).env(INSIDE, "1"), "");
        print!("{}", ended.stdout);
        assert!(ended.stdout.contains("ok. 1 passed"), "{}", ended.stderr);
        return false;
    }
    run("ip link set lo up");
    run("ip link add hub up address 02:00:00:00:00:01 type bridge");
    run("ip address add 10.0.0.1/24 dev hub");
    true
}

fn coordinator(folder: &Folder, options: &[&str]) -> Cluster {
    let mut coordinator = baton(&["coordinator", folder.path(), "--internal=10.0.0.1:0", SECRET]);
    Cluster::start(coordinator.arg(TIMEOUT).args(options))
}

/// Starts `worker` on the host with this index.
fn start(mut worker: Command, hosts: &[Process], index: usize) -> Process {
    worker.args(["--device=cpu", SECRET, "--advertise", &address(index)]);
    let mut inside = Command::new("nsenter");
    inside.args(["-n", "-t", &hosts[index].pid().to_string()]).arg(worker.get_program());
    Process::spawn(inside.args(worker.get_args()))
}

#[test]
#[ignore = "needs unshare, nsenter, ip and user namespaces"]
fn streams_outlive_a_cut_of_each_worker_which_then_comes_back_with_its_weights() {
    if !is_inside("a_cut_of_each_worker") {
        return;
    }
    let (folder, hosts) = (Folder::of(Seeded::GraniteMoe), [0, 1, 2].map(host));
    let cluster = coordinator(&folder, &["--generation-ranks=2", ALWAYS]);
    let workers = [0, 1, 2].map(|index| {
        let (role, rank) = SEATS[index];
        let mut worker = cluster.worker(0, rank);
        worker.args(["--role", role]);
        start(worker, &hosts, index)
    });
    cluster.until_linked(2);

    survives(&cluster, &folder, SEATS.len(), |index, _| {
        run(&format!("ip link set port{index} nomaster"));
        cluster.until(1, "failed");
        workers[index].logged("lost the coordinator");
        run(&format!("ip link set port{index} master hub"));
    });
}

#[test]
#[ignore = "needs unshare, nsenter, ip and user namespaces"]
fn streams_leave_a_group_whose_ranks_are_cut_only_from_each_other() {
    if !is_inside("cut_only_from_each_other") {
        return;
    }
    let (folder, hosts) = (Folder::of(Seeded::GraniteMoe), [0, 1, 2, 3].map(host));
    let cluster = coordinator(&folder, &["--ranks=2"]);
    let _workers =
        [0, 1, 2, 3].map(|at| start(cluster.worker(at / 2, at % 2), &hosts, at as usize));
    cluster.until(4, "ready");
    let pids = cluster.each("pid");

    survives(&cluster, &folder, 1, |_, _| {
        let isolate = |how| {
            (0..2).for_each(|at| {
                run(&format!("ip link set port{at} type bridge_slave isolated {how}"))
            })
        };
        isolate("on");
        let began = Instant::now();
        cluster.until(2, "warming");
        println!("the cut was noticed after {:?}", began.elapsed());
        cluster.ask(Via::Grpc, &greedy(1, 20, 8));
        isolate("off");
    });
    assert_eq!(cluster.each("pid"), pids);
}
