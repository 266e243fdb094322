//! Bars for the workers' way to readiness, summed over all of them.

use anyhow::{Context, Result, bail};
use baton_coordinator::{Status, WorkerState};
use tokio::sync::watch;

use crate::terminal::{Bar, Unit};

/// Follows the cluster until all the workers are ready, or one has failed.
pub async fn until_ready(
    mut cluster: watch::Receiver<Status>,
    groups: u32,
    ranks: u32,
) -> Result<Status> {
    let count = groups * ranks;
    use WorkerState::{Loading, Ready, Warming};
    let stages: [(_, _, _, &[_]); 2] = [
        ("Load weights", Unit::Bytes, Loading, &[Warming, Ready]),
        ("Warm up", Unit::Steps, Warming, &[Ready]),
    ];
    for (label, unit, stage, later) in stages {
        let bar = Bar::start(label.into(), unit);
        let all_past = |status: &Status| {
            let past = status.workers.iter().filter(|worker| later.contains(&worker.state)).count();
            let within = || status.workers.iter().filter(|worker| worker.state == stage);
            // Every worker has the same amount to do.
            let each = within().map(|worker| worker.progress.total).max().unwrap_or(0);
            let done: u64 = within().map(|worker| worker.progress.done).sum();
            bar.set(done + each * past as u64, each * u64::from(count));
            past >= count as usize || status.workers.iter().any(|worker| worker.error.is_some())
        };
        let status = cluster.wait_for(all_past).await.context("the coordinator stopped")?;
        for worker in &status.workers {
            if let Some(error) = &worker.error {
                bail!("worker {}: {error}", worker.group * ranks + worker.rank);
            }
        }
        bar.finish();
    }
    Ok(cluster.borrow().clone())
}
