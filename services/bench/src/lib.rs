//! `baton bench`: a load generator for Baton's gRPC service and for any OpenAI-compatible server.
//!
//! A `workload` or a `trace` becomes plans. `drive` sends one through a `client` and keeps each
//! `reply`; `figures` reduces those to a run, which `results` stores and `report` shows.

mod client;
mod drive;
mod figures;
mod options;
mod progress;
mod prompt;
mod reply;
mod report;
mod results;
#[cfg(test)]
mod tests;
mod trace;
mod workload;

use std::fs::File;
use std::io::Write;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use client::Client;
use figures::Figures;
pub use options::Options;
use options::{Common, Mode};
use results::Run;
use workload::Plan;

/// Runs `baton bench`, with its tables on `out`. If any reply failed or fell short, that is an
/// error, given once everything has been printed and written.
pub async fn run(options: Options, out: &mut impl Write) -> Result<()> {
    let (plans, common) = match options.mode {
        Mode::Users { users, rounds, lengths, common } => {
            (users.iter().map(|&n| workload::users(n, rounds, &lengths)).collect(), common)
        }
        Mode::Rate { rates, requests, lengths, common } => {
            (rates.iter().map(|&r| workload::poisson(r, requests, &lengths)).collect(), common)
        }
        Mode::Generation { users, lengths, common } => {
            (users.iter().map(|&n| workload::generation(n, &lengths)).collect(), common)
        }
        Mode::Trace { replay, common } => (trace::plans(&replay)?, common),
        Mode::Report { files, outputs } => {
            let runs = results::load(&files)?;
            results::save(&runs, &outputs)?;
            return Ok(report::print(&runs, out)?);
        }
    };
    let mut runs = Vec::new();
    let outcome = measure(plans, &common, &mut runs).await;
    report::print(&runs, out)?;
    outcome?;
    let count = |of: fn(&Figures) -> usize| runs.iter().map(|run| of(&run.figures)).sum::<usize>();
    let (failed, short) = (count(|run| run.failed), count(|run| run.short));
    ensure!(
        failed + short == 0,
        "of {} replies, {failed} failed and {short} fell short",
        count(|run| run.requests)
    );
    ensure!(count(|run| run.problems.len()) == 0, "a run could not be timed");
    Ok(())
}

/// Adds to `runs` and saves them after each plan, so that a sweep that is cut short loses only one.
async fn measure(plans: Vec<Plan>, common: &Common, runs: &mut Vec<Run>) -> Result<()> {
    // Each HTTP stream is a socket, and the usual soft limit is 1,024.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })
        .context("cannot raise the limit on open files")?;
    let client = Arc::new(Client::connect(&common.server).await?);
    if common.warm > 0 {
        let replies = drive::run(&client, workload::warm_up(common.warm, &plans[0])).await;
        if let Some(error) = replies.into_iter().find_map(|reply| reply.error) {
            bail!("the warm-up failed: {error}");
        }
    }
    for path in common.outputs.json.iter().chain(&common.outputs.html) {
        let file = File::options().append(true).create(true).open(path);
        file.with_context(|| format!("cannot write {}", path.display()))?;
    }
    for plan in plans {
        let started = format!("{:.0}", jiff::Timestamp::now());
        let (load, workload, window) = (plan.load.clone(), plan.workload.clone(), plan.window);
        let replies = drive::run(&client, plan).await;
        runs.push(Run {
            label: common.label.clone().unwrap_or_else(|| client.model.clone()),
            load,
            workload,
            url: common.server.url.to_string(),
            model: client.model.clone(),
            started,
            limits: common.limits,
            figures: Figures::of(&replies, window, &common.limits),
        });
        results::save(runs, &common.outputs)?;
    }
    Ok(())
}
