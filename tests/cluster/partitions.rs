//! Workers that are cut off from the network, under load.
//!
//! The test runs itself again in a network namespace that reaches nothing. There it has a bridge, on
//! which each worker has a namespace of its own.

use std::process::Command;

use baton_tests::{Cluster, Folder, Process, Seeded, baton, eventually};

use crate::chaos::survives;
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

#[test]
#[ignore = "needs unshare, nsenter, ip and user namespaces"]
fn streams_outlive_a_cut_of_each_worker() {
    if std::env::var_os(INSIDE).is_none() {
        let mut again = Command::new("unshare");
        again.args(["--user", "--map-root-user", "--net"]).arg(std::env::current_exe().unwrap());
        again.args(["partitions::", "--ignored", "--nocapture"]).env(INSIDE, "1");
        return assert!(again.status().unwrap().success());
    }
    run("ip link set lo up");
    run("ip link add hub up address 02:00:00:00:00:01 type bridge");
    run("ip address add 10.0.0.1/24 dev hub");
    let (folder, hosts) = (Folder::of(Seeded::GraniteMoe), [0, 1, 2].map(host));
    let mut coordinator = baton(&["coordinator", folder.path(), "--internal=10.0.0.1:0", SECRET]);
    let cluster = Cluster::start(coordinator.args(["--generation-ranks=2", ALWAYS, TIMEOUT]));
    let start = |index: usize| {
        let (role, rank) = SEATS[index];
        let mut worker = cluster.worker(0, rank);
        worker.args(["--device=cpu", SECRET, "--role", role, "--advertise", &address(index)]);
        let mut inside = Command::new("nsenter");
        inside.args(["-n", "-t", &hosts[index].pid().to_string()]).arg(worker.get_program());
        Process::spawn(inside.args(worker.get_args()))
    };
    let mut workers = [0, 1, 2].map(start);
    cluster.until_linked(2);

    survives(&cluster, &folder, SEATS.len(), |index, _| {
        run(&format!("ip link set port{index} nomaster"));
        eventually("it is given up", || {
            cluster.workers().into_iter().find(|worker| worker["state"] == "failed")
        });
        run(&format!("ip link set port{index} master hub"));
        workers[index].wait().failed_with(&["silent"]);
        workers[index] = start(index);
    });
}
