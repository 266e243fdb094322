//! The workers of `baton up`: what each is told, and the loop that keeps them all running.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Error, Result};
use baton_coordinator::{Settings, Status};
use baton_model::Role;
use clap::ValueEnum;
use tokio::process::Command;
use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval};

use super::process::{Exits, LOOK, Process};
use crate::cli::Up;
use crate::logging;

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
    processes: Vec<Process>,
    running: Exits,
}

impl Workers {
    pub fn new(options: &Up, coordinator: SocketAddr, log: &logging::Settings) -> Result<Self> {
        let device = options.device.to_possible_value().expect("no choice is hidden");
        let kv_cache = options.kv_cache.to_possible_value().expect("no choice is hidden");
        let format = log.format.to_possible_value().expect("no choice is hidden");
        Ok(Self {
            executable: std::env::current_exe().context("cannot find this executable")?,
            arguments: vec![
                format!("--coordinator={coordinator}"),
                format!("--device={}", device.get_name()),
                format!("--kv-cache={}", kv_cache.get_name()),
                format!("--log={}", log.filter),
                format!("--log-format={}", format.get_name()),
            ],
            secret: options.cluster.secret.clone(),
            processes: Vec::new(),
            running: Exits::new(),
        })
    }

    /// Starts the workers of those `seats` that have had none.
    pub fn grow_to(&mut self, seats: &[Seat], peers_share_a_gpu: bool) -> Result<()> {
        let count = seats.len();
        for (index, &seat) in seats.iter().enumerate().skip(self.processes.len()) {
            let Seat { role, group, rank } = seat;
            // NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
            let apart =
                [("NCCL_HOSTID", format!("baton-{index}")), ("NCCL_IB_DISABLE", "1".into())];
            let mut command = Command::new(&self.executable);
            command
                .args(["worker", "--supervised", "--advertise=127.0.0.1"])
                .args(&self.arguments)
                .arg(format!("--role={role}"))
                .arg(format!("--group={group}"))
                .arg(format!("--rank={rank}"))
                .arg(format!("--local-index={index}"))
                .arg(format!("--local-workers={count}"))
                .envs(self.secret.iter().map(|secret| ("BATON_SECRET", secret)))
                .envs([NCCL_ON_LOOPBACK])
                .envs(apart.into_iter().filter(|_| peers_share_a_gpu));
            let mut process = Process::new(index, command);
            process.start(&mut self.running)?;
            self.processes.push(process);
        }
        Ok(())
    }

    /// Runs `work`, which fails if a worker exits meanwhile.
    pub async fn all_live<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            result = work => result,
            Some(exit) = self.running.join_next() => Err(exit?.1),
        }
    }

    /// Restarts the workers that exit, and kills those that the coordinator has given up on. It
    /// looks at the cluster only now and then, as that changes with every step.
    pub async fn keep_running(&mut self, cluster: watch::Receiver<Status>) -> Error {
        let mut ticks = interval(LOOK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            self.processes.iter_mut().for_each(|process| process.tend(&cluster.borrow()));
            tokio::select! {
                _ = ticks.tick() => {}
                Some(exit) = self.running.join_next() => match exit {
                    Ok((index, cause)) => self.processes[index].exited(&cause),
                    Err(panic) => return panic.into(),
                },
            }
            for process in self.processes.iter_mut().filter(|process| process.is_due()) {
                if let Err(cause) = process.start(&mut self.running) {
                    process.exited(&cause);
                }
            }
        }
    }

    /// Kills the workers and waits, so that their devices are free when it returns.
    pub async fn stop(self) {
        drop(self.processes);
        self.running.join_all().await;
    }
}
