//! The workers of `baton up`: which there are, and what each is told.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result};
use baton_coordinator::{Settings, Status, WorkerStatus};
use baton_model::Role;
use clap::ValueEnum;
use tokio::process::Command;

use crate::cli::Up;
use crate::logging;
use crate::process::Processes;

/// NCCL's sockets take no secret, and every rank is on this machine.
const NCCL_ON_LOOPBACK: (&str, &str) = ("NCCL_SOCKET_IFNAME", "lo");

/// What one worker is to be.
#[derive(Clone, Copy)]
pub struct Seat {
    role: Role,
    pub group: u32,
    rank: u32,
}

impl Seat {
    /// The worker in it. A pid alone would not tell, as one in another container may have the same.
    pub fn holder(self, cluster: &Status) -> Option<&WorkerStatus> {
        let own = (Ok(self.role), self.group, self.rank);
        cluster.workers.iter().find(|it| (it.role.parse(), it.group, it.rank) == own)
    }
}

/// The workers of so many groups of each role. No two groups have one number.
pub fn seats(settings: &Settings, groups: &[(Role, u32)]) -> Vec<Seat> {
    let roles = groups.iter().flat_map(|&(role, count)| (0..count).map(move |_| role));
    let ranks = |(role, group)| {
        (0..settings.layout_of(role).ranks).map(move |rank| Seat { role, group, rank })
    };
    roles.zip(0..).flat_map(ranks).collect()
}

pub struct Workers<'a> {
    executable: PathBuf,
    /// What all workers are told.
    arguments: Vec<String>,
    secret: Option<String>,
    pub processes: &'a mut Processes,
}

impl<'a> Workers<'a> {
    pub fn new(
        options: &Up,
        coordinator: SocketAddr,
        log: &logging::Settings,
        processes: &'a mut Processes,
    ) -> Result<Self> {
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
            processes,
        })
    }

    /// Starts the workers of those `seats` that have had none.
    pub fn grow_to(&mut self, seats: &[Seat], peers_share_a_gpu: bool) -> Result<()> {
        let count = seats.len();
        for (index, &seat) in seats.iter().enumerate().skip(self.processes.count()) {
            let Seat { role, group, rank } = seat;
            // NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
            let apart =
                [("NCCL_HOSTID", format!("baton-{index}")), ("NCCL_IB_DISABLE", "1".into())];
            let mut command = Command::new(&self.executable);
            command
                .args(["worker", "--supervised", "--advertise=127.0.0.1", "--rollout="])
                .args(&self.arguments)
                .arg(format!("--role={role}"))
                .arg(format!("--group={group}"))
                .arg(format!("--rank={rank}"))
                .arg(format!("--local-index={index}"))
                .arg(format!("--local-workers={count}"))
                .envs(self.secret.iter().map(|secret| ("BATON_SECRET", secret)))
                .envs([NCCL_ON_LOOPBACK])
                .envs(apart.into_iter().filter(|_| peers_share_a_gpu));
            self.processes.start(command)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_elsewhere_with_the_same_pid_is_not_taken_for_a_child() {
        let joined =
            [("generation", 1, 0), ("prefill", 0, 0), ("prefill", 1, 1), ("prefill", 1, 0)];
        let workers = (0..).zip(joined).map(|(id, (role, group, rank))| WorkerStatus {
            id,
            role: role.into(),
            group,
            rank,
            pid: 20,
            ..Default::default()
        });
        let cluster = Status { workers: workers.collect(), ..Status::default() };
        let holder = |group| Seat { role: Role::Prefill, group, rank: 0 }.holder(&cluster);
        assert_eq!([1, 2].map(|group| holder(group).map(|worker| worker.id)), [Some(3), None]);
    }
}
