//! `baton up`: a coordinator in this process, and its workers as children that never outlive it.

mod progress;
mod workers;

use std::time::Instant;

use anyhow::Result;
use baton_coordinator::Status;
use tokio::task::spawn_blocking;

use crate::cli::{DEFAULT_GRPC, Up};
use crate::coordinator::{Addresses, Front, Ports};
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
    // There is at least one worker however many GPUs there are, so it wakes its device while they
    // are counted and the model is fetched.
    let (asked, device) = (options.groups, options.device);
    workers.grow_to(asked.unwrap_or(1))?;
    let groups =
        spawn_blocking(move || asked.map_or_else(|| device.gpus(drop).map(|gpus| gpus.max(1)), Ok));
    let mut front = workers.all_live(Front::start(&options.cluster, ports, Part::Weights)).await?;
    let groups = groups.await??;
    workers.grow_to(groups)?;

    let status = workers.all_live(progress::until_ready(front.status(), groups)).await?;
    println!("{}", welcome(&status, addresses, began));
    loop {
        let lost = tokio::select! {
            error = front.failed() => return Err(error),
            lost = workers.next_exit() => lost,
        };
        if workers.is_empty() {
            return Err(lost);
        }
        terminal::say(format_args!("{lost}; the other workers go on"));
    }
}

fn welcome(status: &Status, addresses: Addresses, began: Instant) -> String {
    let Status { model, workers, serving, .. } = status;
    let (count, device) = (workers.len(), &workers[0].device);
    let context = serving.map_or(0, |serving| serving.context);
    let seconds = began.elapsed().as_secs_f32();
    let Addresses { http, grpc, .. } = addresses;
    let option =
        if grpc.to_string() == DEFAULT_GRPC { String::new() } else { format!(" --grpc {grpc}") };
    format!(
        r#"
Ready in {seconds:.1} s
  Model     {model}, up to {context} tokens
  Workers   {count} on {device}
{addresses}

Try `baton chat{option}`, or:
  curl http://{http}/v1/chat/completions -H 'Content-Type: application/json' \
    -d '{{"messages": [{{"role": "user", "content": "Hello!"}}], "max_tokens": 64}}'
"#
    )
}
