//! `baton worker`: takes a device, joins a coordinator, and loads the model that it names.

mod ranks;

use std::io::Write;

use anyhow::{Result, ensure};
use baton_worker::{Health, Progress, Settings};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::cli::Worker;
use crate::device::Seat;
use crate::logging;
use crate::probes::{LOOK, Probes, Vitals};
use crate::signals::overdue;
use crate::source::{Part, Source};
use crate::terminal::{Bar, Unit};

pub async fn run(options: Worker, drain: CancellationToken) -> Result<()> {
    // A child has its parent's variables, of which these two are not meant for it.
    let supervised = options.supervised;
    let probes = Probes::open(options.lifecycle.probes.as_deref().filter(|_| !supervised))?;
    if options.processes > 1 && !supervised {
        return ranks::run(&options, &probes, &drain).await;
    }
    let Worker { coordinator, secret, role, group, rank, advertise, rollout, .. } = options;
    let Worker { device, kv_cache, local_workers, local_index, show_vitals, .. } = options;
    ensure!(local_index < local_workers, "--local-index must be below --local-workers");
    ensure!(!group.is_empty(), "--group must be a number or a name");
    if supervised {
        std::thread::spawn(exit_with_parent);
    } else {
        logging::say(format_args!("Joining the coordinator at {coordinator}"));
    }
    let health = watch::Sender::default();
    tokio::spawn(show(health.subscribe(), drain.clone(), probes, show_vitals));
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
    let (group, group_name) = group.parse().map_or((0, group), |number| (number, String::new()));
    let settings = Settings {
        coordinator,
        role,
        group,
        group_name,
        rank,
        advertise,
        secret,
        supervised: supervised && !show_vitals,
        rollout: rollout.unwrap_or_default(),
        drain: drain.clone(),
        health,
    };
    tokio::select! {
        ended = baton_worker::run(settings, load) => Ok(ended?),
        () = overdue(&drain, options.lifecycle.drain_timeout) => Ok(()),
    }
}

async fn show(health: watch::Receiver<Health>, drain: CancellationToken, to: Probes, parent: bool) {
    loop {
        let Health { loaded, routable, stuck } = *health.borrow();
        let vitals = Vitals { started: loaded, ready: routable && !drain.is_cancelled(), stuck };
        to.show(vitals);
        if parent {
            // If the parent has gone, so has standard input.
            let _ = writeln!(std::io::stdout(), "{}", serde_json::json!(vitals));
        }
        tokio::time::sleep(LOOK).await;
    }
}

/// Only the parent holds the other end of standard input, so it closes however the parent dies.
fn exit_with_parent() {
    let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
    std::process::exit(1);
}
