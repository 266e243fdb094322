//! One device's process: a thread that owns the engine and the scheduler, a task that holds the
//! stream to the coordinator, a mesh to the other ranks of its group, and tasks that move pages. It
//! knows no back end and no hub; the caller supplies the engine.

mod device;
mod dial;
mod experts;
mod link;
mod lockstep;
mod mesh;
mod orders;
mod port;
mod serve;
mod session;
mod steering;
mod transfer;
mod watchdog;
mod wire;

use std::fmt::Display;

use baton_model::{Engine, Role, Shard};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

/// What a worker is told. All else comes from the coordinator.
#[derive(Clone)]
pub struct Settings {
    /// The coordinator's port for workers, as `host:port`.
    pub coordinator: String,
    /// What its group does.
    pub role: Role,
    /// Its group, among those of its role.
    pub group: u32,
    /// Or, unless this is empty, its group's name, for which the coordinator picks a number.
    pub group_name: String,
    /// Its place in the group.
    pub rank: u32,
    /// Where other workers reach it, as `host` or `host:port`.
    pub advertise: String,
    /// The cluster's secret, if it has one.
    pub secret: Option<String>,
    /// Whether the worker is a child of its coordinator's process, and ends with that. A coordinator
    /// that is silent is then only suspended, and is waited for.
    pub supervised: bool,
    /// It loads a model only for a coordinator that was given the same.
    pub rollout: String,
    /// Has it take no more requests, and stop when its group has none.
    pub drain: CancellationToken,
    /// Where it shows how it is.
    pub health: watch::Sender<Health>,
}

impl Default for Settings {
    fn default() -> Self {
        let (coordinator, group_name, rollout, drain, health) = Default::default();
        let (role, advertise) = (Role::Both, "127.0.0.1".into());
        let (group, rank, secret, supervised) = (0, 0, None, false);
        Self {
            coordinator,
            role,
            group,
            group_name,
            rank,
            advertise,
            secret,
            supervised,
            rollout,
            drain,
            health,
        }
    }
}

/// How a worker is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Health {
    /// Whether it holds its weights.
    pub loaded: bool,
    /// Whether its coordinator can send requests through it.
    pub routable: bool,
    /// Whether a step has made no progress for the coordinator's time-out.
    pub stuck: bool,
}

/// Takes how much of the model is loaded, and of how much, in any unit. It never blocks.
pub type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);

/// Why a worker stopped.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The coordinator's address cannot be parsed.
    #[error("the coordinator's address, `{0}`, is not of the form host:port")]
    Address(String),
    /// The port for the other ranks cannot be opened.
    #[error("cannot listen for other ranks at {0} (set by --advertise): {1}")]
    Advertise(String, String),
    /// The coordinator would not have this worker.
    #[error("the coordinator refused this worker: {0}")]
    Refused(String),
    /// The coordinator of a supervised worker went away, and there will be no other.
    #[error("lost the coordinator: {0}")]
    CoordinatorLost(String),
    /// A new coordinator wants what only a new process can load.
    #[error("the coordinator now serves {wanted}, and this worker holds {held}")]
    OtherModel {
        /// What the coordinator names.
        wanted: String,
        /// What an earlier one named.
        held: String,
    },
    /// The model did not load or the device failed. The coordinator has been told.
    #[error("{0}")]
    Failed(String),
}

/// Joins the coordinator, waiting for it to come up, and serves until it has drained. If the
/// coordinator is lost, it keeps its weights and joins the next.
///
/// `load` is called once, on the thread that will drive the engine, with the model that the
/// coordinator names and this rank's part of it.
pub async fn run<L, E>(settings: Settings, load: L) -> Result<(), Error>
where
    L: FnOnce(&str, Shard, Progress) -> Result<Box<dyn Engine>, E> + Send + 'static,
    E: Display,
{
    let load = |model: &str, shard, progress: Progress| {
        load(model, shard, progress).map_err(|error| format!("{error:#}"))
    };
    link::run(settings, Box::new(load)).await
}
