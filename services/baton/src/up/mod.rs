//! `baton up`: a coordinator in this process, and its workers as children that never outlive it.

mod progress;
mod workers;

use std::time::Instant;

use anyhow::Result;
use baton_coordinator::Status;
use tokio::task::spawn_blocking;

use crate::cli::{DEFAULT_GRPC, Up};
use crate::coordinator::{Addresses, Fetched, Front, Ports};
use crate::source::Part;
use crate::{terminal, until_signal};
use workers::Workers;

pub async fn run(options: Up, log: &str) -> Result<()> {
    let ports = Ports::bind(&options.cluster, &options.internal).await?;
    let mut workers = Workers::new(&options, ports.addresses.internal, log)?;
    let result = until_signal(serve(&options, ports, &mut workers)).await;
    workers.stop().await;
    result
}

async fn serve(options: &Up, ports: Ports, workers: &mut Workers) -> Result<()> {
    let (began, addresses) = (Instant::now(), ports.addresses);
    let device = options.device;
    let ranks = options.cluster.group.layout().ranks;
    let count_gpus = async {
        let gpus = spawn_blocking(move || device.gpus(drop)).await??;
        options.kv_cache.check(gpus).map(|()| gpus)
    };
    let start = async {
        let fetched = Fetched::new(&options.cluster, Part::Weights).await?;
        if ranks == 1 {
            // There is a first worker however many GPUs there are, so it need not wait for them.
            workers.grow_to(options.groups.unwrap_or(1), false)?;
        }
        Front::start(&options.cluster, ports, fetched).await
    };
    let (gpus, mut front) = tokio::try_join!(count_gpus, start)?;
    let groups = options.groups.unwrap_or((gpus / ranks).max(1));
    workers.grow_to(groups, (1..ranks).contains(&gpus))?;

    let status = workers.all_live(progress::until_ready(front.status(), groups, ranks)).await?;
    println!("{}", welcome(&status, addresses, began));
    loop {
        let lost = tokio::select! {
            error = front.failed() => return Err(error),
            lost = workers.next_exit() => lost,
        };
        if !workers.has_whole_group() {
            return Err(lost);
        }
        terminal::say(format_args!("{lost}; the other workers go on"));
    }
}

fn welcome(status: &Status, addresses: Addresses, began: Instant) -> String {
    let Status { model, workers, serving, .. } = status;
    let (count, device) = (workers.len(), workers.first().map_or("", |first| &first.device));
    let strategy = workers.first().and_then(|first| first.strategy.as_ref());
    let by = strategy.map_or(String::new(), |strategy| format!(", exchanging by {strategy}"));
    let context = serving.map_or(0, |serving| serving.context);
    let seconds = began.elapsed().as_secs_f32();
    let Addresses { http, grpc, .. } = addresses;
    let option =
        if grpc.to_string() == DEFAULT_GRPC { String::new() } else { format!(" --grpc {grpc}") };
    format!(
        r#"
Ready in {seconds:.1} s
  Model     {model}, up to {context} tokens
  Workers   {count} on {device}{by}
{addresses}

Try `baton chat{option}`, or:
  curl http://{http}/v1/chat/completions -H 'Content-Type: application/json' \
    -d '{{"messages": [{{"role": "user", "content": "Hello!"}}], "max_tokens": 64}}'
"#
    )
}
