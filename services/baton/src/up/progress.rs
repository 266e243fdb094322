//! Bars for the workers' way to readiness, summed over all of them.

use anyhow::{Context, Result, bail};
use baton_coordinator::{LinkStatus, Status, WorkerState};
use tokio::sync::watch;

use super::workers::Seat;
use crate::terminal::{Bar, Unit};

/// Follows the cluster until all the workers are ready and paired, or that has failed.
pub async fn until_ready(mut cluster: watch::Receiver<Status>, seats: &[Seat]) -> Result<Status> {
    let count = seats.len() as u32;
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
                let before = seats.iter().take_while(|seat| seat.group < worker.group).count();
                bail!("worker {}: {error}", before as u32 + worker.rank);
            }
        }
        bar.finish();
    }
    let settled = |link: &LinkStatus| link.transport.is_some() || link.error.is_some();
    let status = cluster.wait_for(|status| status.links.iter().all(settled)).await;
    let status = status.context("the coordinator stopped")?;
    if let Some(error) = status.links.iter().find_map(|link| link.error.as_ref()) {
        bail!("prefill and generation workers cannot pair: {error}");
    }
    Ok(status.clone())
}
