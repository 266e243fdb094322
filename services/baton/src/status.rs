//! `baton status`: `GET /v1/cluster` as a table.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use baton_coordinator::{Handoffs, LinkStatus, Progress, Status, WorkerState, WorkerStatus};
use ureq::tls::{RootCerts, TlsConfig};

use crate::cli;

const HEADINGS: [&str; 10] = [
    "ID",
    "GROUP",
    "RANK",
    "ROLE",
    "STATE",
    "PID",
    "REQUESTS",
    "FREE PAGES",
    "FREE ROWS",
    "DEVICE",
];

pub fn run(options: &cli::Status) -> Result<()> {
    let mut request = ureq::get(format!("{}/v1/cluster", cli::url(&options.http)));
    if let Some(value) = options.client.authorization() {
        request = request.header("authorization", value);
    }
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
    let request = request.config().proxy(None).tls_config(tls);
    let request = request.timeout_global(Some(Duration::from_secs(10))).build();
    let status = request.call().and_then(|reply| reply.into_body().read_json());
    if let Err(ureq::Error::StatusCode(401)) = status {
        bail!("the cluster at {} needs its --api-key", options.http);
    }
    let status = status.with_context(|| format!("no cluster answers at {}", options.http))?;
    Ok(print(&status, &mut std::io::stdout())?)
}

fn print(status: &Status, out: &mut impl Write) -> std::io::Result<()> {
    let Status { model, serving, queued, workers, handoffs, links, .. } = status;
    match serving {
        Some(serving) => {
            writeln!(out, "{model}: serving up to {} tokens, {queued} queued", serving.context)?
        }
        None => writeln!(out, "{model}: no worker is ready")?,
    }
    let mut workers: Vec<_> = workers.iter().collect();
    workers.sort_by_key(|worker| (&worker.role, worker.group, worker.rank));
    let rows = workers.iter().map(|worker| row(worker));
    let rows: Vec<_> = [HEADINGS.map(String::from)].into_iter().chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let widths: Vec<_> = (0..HEADINGS.len()).map(width).collect();
    for row in &rows {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
        writeln!(out, "{}", cells.collect::<String>().trim_end())?;
    }
    for worker in workers {
        if let Some(error) = &worker.error {
            writeln!(out, "worker {} failed: {error}", worker.id)?;
        }
    }
    if !links.is_empty() {
        let Handoffs { waiting, done, retries, recomputes } = handoffs;
        writeln!(
            out,
            "hand-offs: {done} done, {waiting} waiting, {retries} retries, {recomputes} recomputed"
        )?;
    }
    links.iter().try_for_each(|link| {
        writeln!(out, "worker {} to {}: {}", link.from, link.to, describe(link))
    })
}

fn describe(link: &LinkStatus) -> String {
    let (megabytes, rate) =
        (link.bytes as f64 / 1e6, link.bytes as f64 / link.copy_micros.max(1) as f64 / 1e3);
    match (&link.transport, &link.error) {
        (Some(transport), _) if link.bytes == 0 => format!("{transport}, not yet used"),
        (Some(transport), _) => format!("{transport}, {megabytes:.1} MB at {rate:.2} GB/s"),
        (None, Some(error)) => error.clone(),
        (None, None) => "pairing".into(),
    }
}

fn row(worker: &WorkerStatus) -> [String; HEADINGS.len()] {
    let Progress { done, total } = worker.progress;
    let percent = (100 * done).checked_div(total).unwrap_or(0);
    let state = match worker.state {
        WorkerState::Loading => format!("loading {percent}%"),
        WorkerState::Warming => format!("warming {percent}%"),
        WorkerState::Ready => "ready".into(),
        WorkerState::Draining => "draining".into(),
        WorkerState::Failed => "failed".into(),
    };
    [
        worker.id.to_string(),
        worker.group_name.clone().unwrap_or_else(|| worker.group.to_string()),
        worker.rank.to_string(),
        worker.role.clone(),
        state,
        worker.pid.to_string(),
        worker.requests.to_string(),
        format!("{}/{}", worker.free_pages, worker.total_pages),
        format!("{}/{}", worker.free_rows, worker.total_rows),
        worker.device.clone(),
    ]
}
