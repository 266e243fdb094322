//! `baton up`: a coordinator in this process, and its workers as children that never outlive it.

mod progress;
mod workers;

use std::time::Instant;

use anyhow::{Result, ensure};
use baton_coordinator::Status;
use baton_model::Role;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use crate::cli::{DEFAULT_GRPC, Up};
use crate::coordinator::{Addresses, Fetched, Front, Ports};
use crate::logging;
use crate::process::{Process, Processes};
use crate::signals::until_signal;
use crate::source::Part;
use workers::{Seat, Workers};

pub async fn run(options: Up, log: &logging::Settings) -> Result<()> {
    let mut processes = Processes::default();
    let result = until_signal(|drain| serve(&options, log, &mut processes, drain)).await;
    processes.stop().await;
    result
}

/// The workers are kept running during a drain, as its requests need them.
async fn serve(
    options: &Up,
    log: &logging::Settings,
    processes: &mut Processes,
    drain: CancellationToken,
) -> Result<()> {
    let ports = Ports::bind(&options.cluster, &options.internal, drain.clone()).await?;
    let workers = Workers::new(options, ports.addresses.internal, log, processes)?;
    let Some(started) = drain.run_until_cancelled(start(options, ports, workers)).await else {
        return Ok(());
    };
    let (front, seats) = started?;
    let status = front.status();
    let tend = |all: &mut [Process]| {
        let status = status.borrow();
        all.iter_mut().zip(&seats).for_each(|(one, seat)| one.tend(seat.holder(&status)));
    };
    tokio::select! {
        ended = front.serve(None) => ended,
        error = processes.keep_running(tend) => Err(error),
    }
}

/// Also gives the seat of each process that it started.
async fn start(options: &Up, ports: Ports, mut workers: Workers<'_>) -> Result<(Front, Vec<Seat>)> {
    let (began, addresses) = (Instant::now(), ports.addresses);
    let device = options.device;
    let (settings, sides) = (options.cluster.settings(), sides(options)?);
    let seats = |groups: &[(Role, u32)]| workers::seats(&settings, groups);
    let ranks = settings.layout.ranks;
    let count_gpus = async {
        let gpus = spawn_blocking(move || device.gpus(drop)).await??;
        options.kv_cache.check(gpus).map(|()| gpus)
    };
    let start = async {
        let (cluster, role) = (&options.cluster, sides.map_or(Role::Both, |_| Role::Generation));
        if sides.is_some() {
            Fetched::new(cluster, Role::Prefill, Part::Config).await?;
        }
        let fetched = Fetched::new(cluster, role, Part::Weights).await?;
        if ranks == 1 && sides.is_none() {
            // There is a first worker however many GPUs there are, so it need not wait for them.
            workers.grow_to(&seats(&[(Role::Both, options.groups.unwrap_or(1))]), false)?;
        }
        Front::start(cluster, settings.clone(), ports, fetched).await
    };
    let (gpus, front) = tokio::try_join!(count_gpus, start)?;
    let seats = match sides {
        Some(sides) => seats(&sides),
        None => seats(&[(Role::Both, options.groups.unwrap_or((gpus / ranks).max(1)))]),
    };
    let talking = if sides.is_some() { seats.len() as u32 } else { ranks };
    workers.grow_to(&seats, (1..talking).contains(&gpus))?;

    let status = workers.processes.all_live(progress::until_ready(front.status(), &seats)).await?;
    println!("{}", welcome(&status, addresses, !options.cluster.public.api_key.is_empty(), began));
    Ok((front, seats))
}

/// The groups of each side, if any option asks for sides.
fn sides(options: &Up) -> Result<Option<[(Role, u32); 2]>> {
    let (Up { groups, prefill, generation, .. }, settings) = (options, options.cluster.settings());
    let shaped = settings.prefill_layout.or(settings.generation_layout).is_some();
    ensure!(!shaped || groups.is_none(), "--groups has no sides; use --prefill and --generation");
    let counts =
        [(Role::Prefill, prefill.unwrap_or(1)), (Role::Generation, generation.unwrap_or(1))];
    Ok((shaped || prefill.or(*generation).is_some()).then_some(counts))
}

fn welcome(status: &Status, addresses: Addresses, needs_key: bool, began: Instant) -> String {
    let Status { model, workers, serving, links, .. } = status;
    let (count, device) = (workers.len(), workers.first().map_or("", |first| &first.device));
    let strategy = workers.iter().find_map(|worker| worker.strategy.as_ref());
    let by = strategy.map_or(String::new(), |strategy| format!(", exchanging by {strategy}"));
    let transport = links.iter().find_map(|link| link.transport.as_ref());
    let pulling = transport.map_or(String::new(), |by| format!(", handing off by {by}"));
    let context = serving.map_or(0, |serving| serving.context);
    let seconds = began.elapsed().as_secs_f32();
    let (http, grpc) = (addresses.http(), addresses.grpc());
    let key = if needs_key { r#" -H "Authorization: Bearer $BATON_API_KEY""# } else { "" };
    let option = if grpc == DEFAULT_GRPC { String::new() } else { format!(" --grpc {grpc}") };
    format!(
        r#"
Ready in {seconds:.1} s
  Model     {model}, up to {context} tokens
  Workers   {count} on {device}{by}{pulling}
{addresses}

Try `baton chat{option}`, or:
  curl {http}/v1/chat/completions -H 'Content-Type: application/json'{key} \
    -d '{{"messages": [{{"role": "user", "content": "Hello!"}}], "max_tokens": 64}}'
"#
    )
}
