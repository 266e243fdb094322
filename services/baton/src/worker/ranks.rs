//! `baton worker --processes N`: several ranks in one container, which is where CUDA IPC works. One
//! that is lost is restarted alone, so the others keep their weights.

use std::process::Stdio;

use anyhow::{Context, Result};
use tokio::process::Command;
use tokio_util::sync::CancellationToken;

use crate::cli::Worker;
use crate::probes::{Probes, Vitals};
use crate::process::{Process, Processes};

pub async fn run(options: &Worker, probes: &Probes, drain: &CancellationToken) -> Result<()> {
    let executable = std::env::current_exe().context("cannot find this executable")?;
    let (count, mut processes) = (options.processes, Processes::default());
    for index in 0..count {
        let mut command = Command::new(&executable);
        command
            .args(std::env::args_os().skip(1))
            .args(["--supervised", "--show-vitals"])
            .arg(format!(
                "--rank={}",
                u64::from(options.rank) * u64::from(count) + u64::from(index)
            ))
            .arg(format!("--local-index={index}"))
            .arg(format!("--local-workers={count}"))
            .stdout(Stdio::piped());
        processes.start(command)?;
    }
    let mut started = false;
    let mut look = |all: &mut [Process]| {
        let all: Vec<_> = all.iter_mut().map(Process::tend_by_vitals).collect();
        started |= all.iter().all(|one| one.started);
        let ready = all.iter().all(|one| one.ready) && !drain.is_cancelled();
        probes.show(Vitals { started, ready, stuck: all.iter().any(|one| one.stuck) });
    };
    if let Some(error) = drain.run_until_cancelled(processes.keep_running(&mut look)).await {
        return Err(error);
    }
    processes.drain(look).await;
    Ok(())
}
