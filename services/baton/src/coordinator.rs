//! `baton coordinator`: a coordinator and its gateway, which `baton up` also runs.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Error, Result, anyhow};
use baton_coordinator::{Coordinator, Settings, Status};
use baton_gateway::{Model, StartError};
use baton_model::Role;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_blocking};

use crate::cli::{self, Cluster};
use crate::source::{Part, Source};

pub async fn run(options: cli::Coordinator) -> Result<()> {
    let ports = Ports::bind(&options.cluster, &options.internal).await?;
    let addresses = ports.addresses;
    let fetched = Fetched::new(&options.cluster, Role::Generation, Part::Text).await?;
    let mut front = Front::start(&options.cluster, ports, fetched).await?;
    let (model, internal) = (front.status().borrow().model.clone(), addresses.internal);
    println!("Waiting for workers\n  Model     {model}\n{addresses}\n");
    println!(
        "Start each with `baton worker --coordinator {internal} --role R --group G --rank I`."
    );
    Err(front.failed().await)
}

/// The addresses that were really bound.
#[derive(Clone, Copy)]
pub struct Addresses {
    pub http: SocketAddr,
    pub grpc: SocketAddr,
    pub internal: SocketAddr,
}

impl fmt::Display for Addresses {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { http, grpc, internal } = self;
        write!(out, "  HTTP      http://{http}\n  gRPC      {grpc}\n  Internal  {internal}")
    }
}

/// Taken first of all, so that a port that is in use or unsafe costs no download and no load.
pub struct Ports {
    pub addresses: Addresses,
    http: TcpListener,
    grpc: TcpListener,
    internal: TcpListener,
}

impl Ports {
    pub async fn bind(options: &Cluster, internal: &str) -> Result<Self> {
        let bind = async |option: &str, address: &str| {
            let listener = TcpListener::bind(address).await;
            listener.with_context(|| format!("cannot listen on {address} (set by --{option})"))
        };
        let http = bind("http", &options.http).await?;
        let grpc = bind("grpc", &options.grpc).await?;
        let internal = bind("internal", internal).await?;
        let addresses = Addresses {
            http: http.local_addr()?,
            grpc: grpc.local_addr()?,
            internal: internal.local_addr()?,
        };
        baton_coordinator::check_port(addresses.internal, options.secret.as_deref())?;
        Ok(Self { addresses, http, grpc, internal })
    }
}

/// A model whose files are on this machine.
pub struct Fetched {
    source: Source,
    folder: PathBuf,
}

impl Fetched {
    /// A model that groups of this `role` cannot split is refused before its weights are fetched.
    pub async fn new(options: &Cluster, role: Role, part: Part) -> Result<Self> {
        let (source, shard) =
            (Source::parse(&options.group.model)?, options.settings().layout_of(role).shard(0));
        spawn_blocking(move || Ok(Self { folder: source.fetch(part, shard)?, source })).await?
    }
}

/// All of a cluster but its workers.
pub struct Front {
    coordinator: Coordinator,
    gateway: JoinHandle<Result<(), StartError>>,
}

impl Front {
    /// Starts to answer on all three ports.
    pub async fn start(options: &Cluster, ports: Ports, model: Fetched) -> Result<Self> {
        let Fetched { source, folder } = model;
        let name = options.served_name.as_ref().unwrap_or(&options.group.model).clone();
        let settings =
            Settings { model: name.clone(), source: source.name().into(), ..options.settings() };
        // First, so that workers load their weights while the tokenizer is built.
        let coordinator = Coordinator::start(settings, ports.internal)?;
        let model = spawn_blocking(move || Model::load(&folder, name)).await??;
        let serving = baton_gateway::serve(model, coordinator.handle(), ports.http, ports.grpc);
        Ok(Self { coordinator, gateway: tokio::spawn(serving) })
    }

    pub fn status(&self) -> watch::Receiver<Status> {
        self.coordinator.handle().status()
    }

    /// Waits for the gateway to stop, which it does only by failing.
    pub async fn failed(&mut self) -> Error {
        match (&mut self.gateway).await {
            Ok(Ok(())) => anyhow!("the gateway stopped"),
            Ok(Err(error)) => error.into(),
            Err(panic) => panic.into(),
        }
    }
}
