//! Membership, memory planning, warmup, placement and hand-offs.
//!
//! Every decision is made in `cluster`, a state machine with no I/O. `actor` is the task that owns
//! it, `service` the port that workers join, and [`Handle`] the way in for the gateway.

mod actor;
mod cluster;
mod handle;
mod job;
mod service;
mod status;

use std::net::SocketAddr;
use std::time::Duration;

use baton_model::{Parallelism, Role, Shard, Strategy, Transport};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

pub use cluster::{Plan, Planner};
pub use handle::{Events, Handle};
pub use job::{Event, Failure, Finish, Job, Refusal, Timing};
pub use status::{Handoffs, LinkStatus, Progress, Serving, Status, WorkerState, WorkerStatus};

/// The target of the spans that make up a request's trace.
pub const TRACE_TARGET: &str = "baton_trace";

/// What a coordinator is told. A limit left unset is the one that each worker's device prefers.
#[derive(Clone)]
pub struct Settings {
    /// The model's name, for [`Status`].
    pub model: String,
    /// What workers are told to load: a hub name or a folder.
    pub source: String,
    /// How each group splits the model.
    pub layout: Layout,
    /// The same for prefill groups, if they differ.
    pub prefill_layout: Option<Layout>,
    /// The same for generation groups, if they differ.
    pub generation_layout: Option<Layout>,
    /// A generation worker prefills a prompt itself if it lacks at most so many of its tokens.
    pub local_prefill_tokens: u32,
    /// If set, the only transport that is tried.
    pub transport: Option<Transport>,
    /// The longest that a transfer may make no progress.
    pub transfer_timeout: Duration,
    /// If set, the only strategy that is tried.
    pub strategy: Option<Strategy>,
    /// The longest that a prompt waits for others to start with.
    pub prefill_hold: Duration,
    /// The longest that a rank may take over one stage of warmup, loading apart.
    pub warmup_timeout: Duration,
    /// The longest that a worker may be silent, or its step make no progress.
    pub worker_timeout: Duration,
    /// The longest that requests with no deadline wait when no group that could hold them is left.
    pub restart_wait: Duration,
    /// Sequences that one worker runs at once.
    pub max_sequences: Option<u32>,
    /// Tokens in one worker's KV cache.
    pub cache_tokens: Option<u32>,
    /// Tokens in one sequence.
    pub max_context: Option<u32>,
    /// Requests that may wait while every worker is full.
    pub queue: usize,
    /// What workers must present. Needed unless the port is on loopback.
    pub secret: Option<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            model: String::new(),
            source: String::new(),
            layout: Layout { ranks: 1, parallelism: Parallelism::Data },
            prefill_layout: None,
            generation_layout: None,
            local_prefill_tokens: 256,
            transport: None,
            transfer_timeout: Duration::from_secs(10),
            strategy: None,
            prefill_hold: Duration::from_millis(100),
            warmup_timeout: Duration::from_mins(10),
            worker_timeout: Duration::from_secs(4),
            restart_wait: Duration::from_mins(2),
            max_sequences: None,
            cache_tokens: None,
            max_context: None,
            queue: 4096,
            secret: None,
        }
    }
}

impl Settings {
    /// How the groups of a role split the model.
    pub fn layout_of(&self, role: Role) -> Layout {
        match role {
            Role::Both => self.layout,
            Role::Prefill => self.prefill_layout.unwrap_or(self.layout),
            Role::Generation => self.generation_layout.unwrap_or(self.layout),
        }
    }
}

/// How a group splits the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// Workers in the group.
    pub ranks: u32,
    /// What is split.
    pub parallelism: Parallelism,
}

impl Layout {
    /// One rank's part.
    pub fn shard(self, rank: u32) -> Shard {
        Shard { rank, ranks: self.ranks, parallelism: self.parallelism }
    }
}

/// Checks that workers may be taken at `address`: beyond loopback, only with a secret.
pub fn check_port(address: SocketAddr, secret: Option<&str>) -> Result<(), StartError> {
    let open = secret.is_none_or(str::is_empty) && !address.ip().is_loopback();
    if open { Err(StartError::NeedsSecret(address)) } else { Ok(()) }
}

/// Why a coordinator did not start.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// Anyone who could reach the port could read prompts and forge answers.
    #[error("the port for workers, {0}, is not on loopback, so it needs a secret")]
    NeedsSecret(SocketAddr),
    /// The listener is unusable.
    #[error("the port for workers has no address: {0}")]
    Listener(std::io::Error),
}

/// A running coordinator. Dropping it ends every job and dismisses the workers.
#[derive(Debug)]
pub struct Coordinator {
    handle: Handle,
    _tasks: JoinSet<()>,
}

impl Coordinator {
    /// Starts on the current runtime, and takes workers on `listener`.
    pub fn start(settings: Settings, listener: TcpListener) -> Result<Self, StartError> {
        let address = listener.local_addr().map_err(StartError::Listener)?;
        let secret = settings.secret.clone().filter(|secret| !secret.is_empty());
        check_port(address, secret.as_deref())?;
        let patience = settings.worker_timeout;
        let (actor, handle) = actor::Actor::new(settings);
        let mut tasks = JoinSet::new();
        tasks.spawn(actor.run());
        tasks.spawn(service::serve(listener, secret, patience, handle.mailbox.clone()));
        Ok(Self { handle, _tasks: tasks })
    }

    /// The way to submit jobs and watch the cluster.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }
}
