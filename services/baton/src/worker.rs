//! `baton worker`: takes a device, joins a coordinator, and loads the model that it names.

use anyhow::{Result, ensure};
use baton_worker::{Progress, Settings};

use crate::cli::Worker;
use crate::device::Seat;
use crate::logging;
use crate::source::{Part, Source};
use crate::terminal::{Bar, Unit};

pub async fn run(options: Worker) -> Result<()> {
    let Worker { coordinator, secret, role, group, rank, advertise, supervised, .. } = options;
    let Worker { device, kv_cache, local_workers, local_index, .. } = options;
    ensure!(local_index < local_workers, "--local-index must be below --local-workers");
    if supervised {
        std::thread::spawn(exit_with_parent);
    } else {
        logging::say(format_args!("Joining the coordinator at {coordinator}"));
    }
    let gpus = device.gpus(|reason| logging::say(format_args!("using the CPU: {reason}")))?;
    kv_cache.check(gpus)?;
    let seat = Seat::of(local_index, local_workers, gpus);

    let load = move |model: &str, shard, report: Progress| {
        let folder = Source::parse(model)?.fetch(Part::Weights, shard)?;
        let bar = (!supervised).then(|| Bar::start("Load weights".into(), Unit::Bytes));
        let engine = seat.load(&folder, shard, kv_cache, &mut |done, total| {
            report(done, total);
            bar.iter().for_each(|bar| bar.set(done, total));
        })?;
        bar.into_iter().for_each(Bar::finish);
        anyhow::Ok(engine)
    };
    let settings = Settings { coordinator, role, group, rank, advertise, secret, supervised };
    Err(baton_worker::run(settings, load).await.into())
}

/// Only the parent holds the other end of standard input, so it closes however the parent dies.
fn exit_with_parent() {
    let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
    std::process::exit(1);
}
