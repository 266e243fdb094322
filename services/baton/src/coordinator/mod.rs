//! `baton coordinator`: a coordinator and its gateway, which `baton up` also runs.

mod lease;
mod ports;

use std::future::pending;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use baton_coordinator::{Coordinator, CoordinatorStatus, Handle, Office, Settings, Status};
use baton_gateway::{Model, StartError};
use baton_model::Role;
use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::cli::{self, Cluster};
use crate::probes::{LOOK, Probes, Vitals};
use crate::signals::overdue;
use crate::source::{Part, Source};
use lease::Election;
pub use ports::{Addresses, Ports};

/// How long clients have to hear that a drain has been cut short.
const LAST_WORDS: Duration = Duration::from_secs(1);

pub async fn run(options: cli::Coordinator, drain: CancellationToken) -> Result<()> {
    let ports = Ports::bind(&options.cluster, &options.internal, drain.clone()).await?;
    let addresses = ports.addresses;
    let start = async {
        let mut settings = options.cluster.settings();
        settings.rollout = options.rollout.clone().unwrap_or_default();
        let mut election = None;
        if let Some(lease) = &options.lease {
            let own = advertised(options.advertise.as_deref(), addresses.internal)?;
            election = Some(Election::open(lease, own).await?);
            settings.office = Office::Standby { leader: None };
        }
        let fetched = Fetched::new(&options.cluster, Role::Generation, Part::Text).await?;
        anyhow::Ok((Front::start(&options.cluster, settings, ports, fetched).await?, election))
    };
    let Some(started) = drain.run_until_cancelled(start).await else { return Ok(()) };
    let (front, election) = started?;
    let (model, internal) = (front.status().borrow().model.clone(), addresses.internal);
    println!("Waiting for workers\n  Model     {model}\n{addresses}\n");
    println!(
        "Start each with `baton worker --coordinator {internal} --role R --group G --rank I`."
    );
    front.serve(election).await
}

fn advertised(option: Option<&str>, internal: SocketAddr) -> Result<SocketAddr> {
    let ip = option.map_or(Ok(internal.ip()), str::parse::<IpAddr>);
    let ip = ip.context("--advertise must be an IP address")?;
    ensure!(!ip.is_unspecified(), "--lease needs --advertise, as --internal names no one address");
    Ok(SocketAddr::new(ip, internal.port()))
}

/// A model whose files are on this machine.
pub struct Fetched {
    source: Source,
    folder: PathBuf,
}

impl Fetched {
    /// A model that groups of this `role` cannot split is refused before its weights are fetched.
    pub async fn new(options: &Cluster, role: Role, part: Part) -> Result<Self> {
        let (source, shard) = (
            Source::new(&options.group.model, options.group.revision.as_deref())?,
            options.settings().layout_of(role).shard(0),
        );
        spawn_blocking(move || Ok(Self { folder: source.fetch(part, shard)?, source })).await?
    }
}

/// All of a cluster but its workers.
pub struct Front {
    coordinator: Coordinator,
    gateway: JoinHandle<Result<(), StartError>>,
    drain: CancellationToken,
    drain_timeout: u32,
}

impl Front {
    /// Starts to answer on all its ports.
    pub async fn start(
        options: &Cluster,
        settings: Settings,
        ports: Ports,
        Fetched { source, folder }: Fetched,
    ) -> Result<Self> {
        let name = options.served_name.as_ref().unwrap_or(&options.group.model).clone();
        let settings = Settings { model: name.clone(), source: source.name(), ..settings };
        let elected = matches!(settings.office, Office::Standby { .. });
        // First, so that workers load their weights while the tokenizer is built.
        let coordinator = Coordinator::start(settings, ports.internal)?;
        let model =
            spawn_blocking(move || Model::load(&folder, name, crate::trial::objection)).await??;
        let (drain, drain_timeout) = (ports.public.drain.clone(), options.lifecycle.drain_timeout);
        let gateway = tokio::spawn(baton_gateway::serve(model, coordinator.handle(), ports.public));
        tokio::spawn(show(coordinator.handle(), ports.probes, elected, drain.clone()));
        Ok(Self { coordinator, gateway, drain, drain_timeout })
    }

    pub fn status(&self) -> watch::Receiver<Status> {
        self.coordinator.handle().status()
    }

    /// Runs until it has drained or fails. Requests that outlast the drain get a retryable error.
    pub async fn serve(self, mut election: Option<Election>) -> Result<()> {
        let Self { coordinator, mut gateway, drain, drain_timeout } = self;
        let take_part = async {
            match &mut election {
                Some(election) => election.run(&coordinator, &drain).await,
                None => pending().await,
            }
        };
        let ended = tokio::select! {
            ended = &mut gateway => Some(ended),
            () = overdue(&drain, drain_timeout) => None,
            never = take_part => match never {},
        };
        drop(coordinator);
        if let Some(election) = election {
            election.leave().await;
        }
        match ended {
            Some(ended) => Ok(ended??),
            None => Ok(timeout(LAST_WORDS, gateway).await.unwrap_or(Ok(Ok(())))??),
        }
    }
}

/// It is live while its actor answers, and ready while it takes requests, even only to wait for a
/// restart. One of an election is ready without workers, as a roll that is to bring them could
/// otherwise never replace it.
async fn show(cluster: Handle, probes: Probes, elected: bool, drain: CancellationToken) {
    while cluster.ping().await {
        let CoordinatorStatus { leads, follows, admits, .. } =
            cluster.status().borrow().coordinator;
        let ready = if elected { leads || follows } else { admits.is_some() };
        probes.show(Vitals { started: true, ready: ready && !drain.is_cancelled(), stuck: false });
        sleep(LOOK).await;
    }
}
