//! The worker processes of `baton up`. Each exits when its standard input closes, so even a parent
//! that is killed leaves none behind. What they log is passed on, above the progress bars.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Error, Result, anyhow};
use clap::ValueEnum;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::cli::Up;
use crate::{ERROR_PREFIX, terminal};

pub struct Workers {
    executable: PathBuf,
    /// What all workers are told.
    arguments: Vec<String>,
    secret: Option<String>,
    spawned: u32,
    /// Each task ends when its process has, with the reason.
    running: JoinSet<Error>,
    stop: watch::Sender<()>,
}

impl Workers {
    pub fn new(options: &Up, coordinator: SocketAddr, log: &str) -> Result<Self> {
        let device = options.device.to_possible_value().expect("no choice is hidden");
        Ok(Self {
            executable: std::env::current_exe().context("cannot find this executable")?,
            arguments: vec![
                format!("--coordinator={coordinator}"),
                format!("--device={}", device.get_name()),
                format!("--log={log}"),
            ],
            secret: options.cluster.secret.clone(),
            spawned: 0,
            running: JoinSet::new(),
            stop: watch::Sender::new(()),
        })
    }

    /// Starts workers, each a group of its own, until there have been `count`.
    pub fn grow_to(&mut self, count: u32) -> Result<()> {
        for group in self.spawned..count {
            let child = Command::new(&self.executable)
                .args(["worker", "--supervised", "--role=both", "--rank=0"])
                .args(&self.arguments)
                .arg(format!("--group={group}"))
                .arg(format!("--local-index={group}"))
                .arg(format!("--local-workers={count}"))
                .envs(self.secret.iter().map(|secret| ("BATON_SECRET", secret)))
                .stdin(Stdio::piped())
                .stderr(Stdio::piped())
                // Ctrl-C is for the parent alone, which would else take it for a worker's failure.
                .process_group(0)
                .spawn()
                .context("cannot start a worker")?;
            self.running.spawn(supervise(child, group, self.stop.subscribe()));
            self.spawned += 1;
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    /// Waits for a worker to exit, and says why it did. Some worker must be running.
    pub async fn next_exit(&mut self) -> Error {
        let task = self.running.join_next().await.expect("a worker is running");
        task.unwrap_or_else(Error::from)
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

async fn supervise(mut child: Child, group: u32, mut stop: watch::Receiver<()>) -> Error {
    // Taken, because waiting for a child closes the input that it still holds.
    let _lifeline = child.stdin.take();
    let mut lines = BufReader::new(child.stderr.take().expect("it was piped")).split(b'\n');
    let mut cause = None;
    let relay = async {
        while let Ok(Some(line)) = lines.next_segment().await {
            let line = String::from_utf8_lossy(&line);
            match line.strip_prefix(ERROR_PREFIX) {
                Some(error) => cause = Some(error.to_owned()),
                None => terminal::say(format_args!("worker {group}: {line}")),
            }
        }
    };
    tokio::select! {
        () = relay => {}
        _ = stop.changed() => drop(child.start_kill()),
    }
    match (child.wait().await, cause) {
        (_, Some(cause)) => anyhow!("worker {group}: {cause}"),
        (Ok(status), None) => anyhow!("worker {group} ended with {status}"),
        (Err(error), None) => anyhow!("worker {group} cannot be waited for: {error}"),
    }
}
