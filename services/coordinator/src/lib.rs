//! Membership, memory planning, warmup, placement and hand-offs.
//!
//! Every decision is made in `cluster`, a state machine with no I/O. `actor` is the task that owns
//! it, `service` the port that workers join, and [`Handle`] the way in for the gateway.
//!
//! Of several coordinators one has the workers. Each of the others keeps its own requests, and has
//! the leader run them: `standby` is its end of that, and `errands` the leader's.

mod actor;
mod cluster;
mod errands;
mod handle;
mod job;
mod service;
mod standby;
mod status;
pub mod trace;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use baton_model::{Parallelism, Role, Shard, Strategy, Transport};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;

pub use cluster::{Plan, Planner};
pub use handle::{Events, Handle};
pub use job::{Event, Failure, Finish, Job, Refusal, Timing};
pub use status::{
    CoordinatorStatus, Handoffs, LinkStatus, Progress, Serving, Status, WorkerState, WorkerStatus,
};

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
    /// What a worker must have been started with, unless it has loaded a model already.
    pub rollout: String,
    /// What it is until it is [appointed](Coordinator::appoint) to something else.
    pub office: Office,
}

/// A coordinator's place among those of its cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Office {
    /// It takes the workers, but for those that have served under a later term.
    Leader {
        /// Rises with each leader, and its lower 32 bits count them. Zero without an election.
        term: u64,
    },
    /// It sends workers and requests on to the leader.
    Standby {
        /// The leader's port for workers, if there is a leader.
        leader: Option<String>,
    },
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
            rollout: String::new(),
            office: Office::Leader { term: 0 },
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

/// A running coordinator. Dropping it ends every job and lets the workers go.
#[derive(Debug)]
pub struct Coordinator {
    handle: Handle,
    office: watch::Sender<Office>,
    /// Each standby's call holds a clone of what the port holds once.
    standbys: std::sync::Weak<()>,
    _tasks: JoinSet<()>,
}

impl Coordinator {
    /// Starts on the current runtime, and takes workers on `listener`.
    pub fn start(settings: Settings, listener: TcpListener) -> Result<Self, StartError> {
        let address = listener.local_addr().map_err(StartError::Listener)?;
        let secret = settings.secret.clone().filter(|secret| !secret.is_empty());
        check_port(address, secret.as_deref())?;
        let settings = Settings { secret, ..settings };
        let (office, standbys) = (watch::Sender::new(settings.office.clone()), Arc::new(()));
        let (actor, handle) = actor::Actor::new(settings.clone());
        let (mut tasks, weak) = (JoinSet::new(), Arc::downgrade(&standbys));
        // The port takes nobody as leader before the actor has been told.
        let held = watch::Sender::new(settings.office.clone());
        let door = service::Door::new(settings.clone(), handle.clone(), held.subscribe(), standbys);
        tasks.spawn(actor.run());
        tasks.spawn(door.serve(listener));
        tasks.spawn(standby::hold(settings, office.subscribe(), held, handle.mailbox.clone()));
        Ok(Self { handle, office, standbys: weak, _tasks: tasks })
    }

    /// Changes its office. Its requests go on, wherever the workers are.
    pub fn appoint(&self, office: Office) {
        self.office.send_if_modified(|held| std::mem::replace(held, office.clone()) != office);
    }

    /// Whether another coordinator follows this one, and so could take over.
    pub fn has_standby(&self) -> bool {
        self.standbys.strong_count() > 1
    }

    /// The way to submit jobs and watch the cluster.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }
}
