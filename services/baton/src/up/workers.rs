//! The worker processes of `baton up`. Each exits when its standard input closes, so even a parent
//! that is killed leaves none behind. What they log is passed on, above the progress bars.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Error, Result, anyhow};
use baton_coordinator::Settings;
use baton_model::Role;
use clap::ValueEnum;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::cli::Up;
use crate::{ERROR_PREFIX, terminal};

/// NCCL's sockets take no secret, and every rank is on this machine.
const NCCL_ON_LOOPBACK: (&str, &str) = ("NCCL_SOCKET_IFNAME", "lo");

/// What one worker is to be.
#[derive(Clone, Copy)]
pub struct Seat {
    role: Role,
    pub group: u32,
    rank: u32,
}

/// The workers of so many groups of each role. No two groups have one number.
pub fn seats(settings: &Settings, groups: &[(Role, u32)]) -> Vec<Seat> {
    let roles = groups.iter().flat_map(|&(role, count)| (0..count).map(move |_| role));
    let ranks = |(role, group)| {
        (0..settings.layout_of(role).ranks).map(move |rank| Seat { role, group, rank })
    };
    roles.zip(0..).flat_map(ranks).collect()
}

pub struct Workers {
    executable: PathBuf,
    /// What all workers are told.
    arguments: Vec<String>,
    secret: Option<String>,
    spawned: Vec<Seat>,
    /// Groups that have lost a worker.
    broken: HashSet<u32>,
    /// Each task ends when its process has, with its group and the reason.
    running: JoinSet<(u32, Error)>,
    stop: watch::Sender<()>,
}

impl Workers {
    pub fn new(options: &Up, coordinator: SocketAddr, log: &str) -> Result<Self> {
        let device = options.device.to_possible_value().expect("no choice is hidden");
        let kv_cache = options.kv_cache.to_possible_value().expect("no choice is hidden");
        Ok(Self {
            executable: std::env::current_exe().context("cannot find this executable")?,
            arguments: vec![
                format!("--coordinator={coordinator}"),
                format!("--device={}", device.get_name()),
                format!("--kv-cache={}", kv_cache.get_name()),
                format!("--log={log}"),
            ],
            secret: options.cluster.secret.clone(),
            spawned: Vec::new(),
            broken: HashSet::new(),
            running: JoinSet::new(),
            stop: watch::Sender::new(()),
        })
    }

    /// Starts the workers of those `seats` that have had none.
    pub fn grow_to(&mut self, seats: &[Seat], peers_share_a_gpu: bool) -> Result<()> {
        let count = seats.len();
        for (index, &seat) in (0..).zip(seats).skip(self.spawned.len()) {
            let Seat { role, group, rank } = seat;
            // NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
            let apart =
                [("NCCL_HOSTID", format!("baton-{index}")), ("NCCL_IB_DISABLE", "1".into())];
            let child = Command::new(&self.executable)
                .args(["worker", "--supervised", "--advertise=127.0.0.1"])
                .args(&self.arguments)
                .arg(format!("--role={role}"))
                .arg(format!("--group={group}"))
                .arg(format!("--rank={rank}"))
                .arg(format!("--local-index={index}"))
                .arg(format!("--local-workers={count}"))
                .envs(self.secret.iter().map(|secret| ("BATON_SECRET", secret)))
                .envs([NCCL_ON_LOOPBACK])
                .envs(apart.into_iter().filter(|_| peers_share_a_gpu))
                .stdin(Stdio::piped())
                .stderr(Stdio::piped())
                // Ctrl-C is for the parent alone, which would else take it for a worker's failure.
                .process_group(0)
                .spawn()
                .context("cannot start a worker")?;
            let exit = supervise(child, index, self.stop.subscribe());
            self.running.spawn(async move { (group, exit.await) });
            self.spawned.push(seat);
        }
        Ok(())
    }

    /// Whether some group that generates is whole.
    pub fn can_generate(&self) -> bool {
        self.spawned
            .iter()
            .any(|seat| seat.role != Role::Prefill && !self.broken.contains(&seat.group))
    }

    /// Waits for a worker to exit, and says why it did. Some worker must be running.
    pub async fn next_exit(&mut self) -> Error {
        let task = self.running.join_next().await.expect("a worker is running");
        task.map_or_else(Error::from, |(group, reason)| {
            self.broken.insert(group);
            reason
        })
    }

    /// Runs `work`, which fails if a worker exits meanwhile.
    pub async fn all_live<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            result = work => result,
            lost = self.next_exit() => Err(lost),
        }
    }

    /// Kills the workers and waits, so that their devices are free when it returns.
    pub async fn stop(self) {
        drop(self.stop);
        self.running.join_all().await;
    }
}

async fn supervise(mut child: Child, index: u32, mut stop: watch::Receiver<()>) -> Error {
    // Taken, because waiting for a child closes the input that it still holds.
    let _lifeline = child.stdin.take();
    let mut lines = BufReader::new(child.stderr.take().expect("it was piped")).split(b'\n');
    let mut cause = None;
    let relay = async {
        while let Ok(Some(line)) = lines.next_segment().await {
            let line = String::from_utf8_lossy(&line);
            match line.strip_prefix(ERROR_PREFIX) {
                Some(error) => cause = Some(error.to_owned()),
                None => terminal::say(format_args!("worker {index}: {line}")),
            }
        }
    };
    tokio::select! {
        () = relay => {}
        _ = stop.changed() => drop(child.start_kill()),
    }
    match (child.wait().await, cause) {
        (_, Some(cause)) => anyhow!("worker {index}: {cause}"),
        (Ok(status), None) => anyhow!("worker {index} ended with {status}"),
        (Err(error), None) => anyhow!("worker {index} cannot be waited for: {error}"),
    }
}
