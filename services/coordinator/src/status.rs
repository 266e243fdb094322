//! The cluster as seen from outside. [`Status`] is the body of `GET /v1/cluster`.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// What the cluster can serve while some group is ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Serving {
    /// The most tokens in a prompt and its output together.
    pub context: u32,
}

/// The whole cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    /// The model's name.
    pub model: String,
    /// Set once requests can be served.
    pub serving: Option<Serving>,
    /// Requests that wait for a worker.
    pub queued: usize,
    /// Requests that have moved from a lost worker since the start.
    pub replays: u64,
    /// In order of joining. One that failed stays until another takes its place.
    pub workers: Vec<WorkerStatus>,
    /// Requests on their way from prefill groups to generation groups.
    pub handoffs: Handoffs,
    /// From prefill workers to generation workers, while both their groups are ready.
    pub links: Vec<LinkStatus>,
    /// The process that answers. All else is the leader's view.
    pub coordinator: CoordinatorStatus,
    /// On the leader, the tokens routed to each expert of each layer that has experts.
    #[serde(skip)]
    pub expert_tokens: Arc<Vec<Vec<u64>>>,
}

/// One coordinator.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CoordinatorStatus {
    /// Whether it has the workers.
    pub leads: bool,
    /// Or whether it hears from the one that has.
    pub follows: bool,
    /// The longest sequence that it takes, be it only to wait for a restart.
    pub admits: Option<u32>,
    /// Requests that it has taken and that have not ended.
    pub requests: usize,
}

/// Counts of hand-offs, since the start unless they say otherwise.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handoffs {
    /// Those that now wait for room on the generation side.
    pub waiting: usize,
    /// Those whose pages all arrived.
    pub done: u64,
    /// Times that the generation side had no room for one.
    pub retries: u64,
    /// Those given up, whose prompts were computed again.
    pub recomputes: u64,
}

/// One worker's way to another's pages. It is being set up if it has no transport and no error.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkStatus {
    /// The prefill worker's id.
    pub from: u32,
    /// The generation worker's id.
    pub to: u32,
    /// What has been proved to work.
    pub transport: Option<String>,
    /// Why the two cannot pair.
    pub error: Option<String>,
    /// Pulls that succeeded. The rest are sums over these.
    pub pulls: u64,
    /// Bytes moved.
    pub bytes: u64,
    /// Microseconds in the copies themselves.
    pub copy_micros: u64,
    /// Microseconds in all, with the wait in line and the check of the lease.
    pub pull_micros: u64,
}

/// One worker. Pages and rows are zero until its memory is planned.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkerStatus {
    /// Never reused by this coordinator.
    pub id: u32,
    /// Its group, among those of its role.
    pub group: u32,
    /// That group's name, if it has one.
    pub group_name: Option<String>,
    /// Its place in the group.
    pub rank: u32,
    /// `prefill`, `generation` or `both`.
    pub role: String,
    /// How far it has come.
    pub state: WorkerState,
    /// Whether requests can go through it: its group serves, and is paired if it has to be.
    pub routable: bool,
    /// Its process, on its own host.
    pub pid: u32,
    /// The device's name. Empty while loading.
    pub device: String,
    /// Rises each time that its group's ranks connect. Zero for a group of one.
    pub epoch: u64,
    /// How its group exchanges tokens, once that is proved to work.
    pub strategy: Option<String>,
    /// Progress through `loading`, in the loader's units, or through `warming`, in shapes.
    pub progress: Progress,
    /// Why it `failed`.
    pub error: Option<String>,
    /// Pages that no sequence holds, including those in the prefix cache.
    pub free_pages: u32,
    /// Pages of its KV cache.
    pub total_pages: u32,
    /// Rows that no sequence holds.
    pub free_rows: u32,
    /// Sequences that it can run at once.
    pub total_rows: u32,
    /// Requests that it has now.
    pub requests: u32,
    /// Requests that it has been given since it joined.
    pub placed: u64,
    /// Times that it took a sequence's pages back, to recompute them later.
    pub preemptions: u64,
}

/// A worker's stages, in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WorkerState {
    /// Reading weights.
    #[default]
    Loading,
    /// Waiting for its group's other ranks, or warming up with them.
    Warming,
    /// Serving.
    Ready,
    /// Serving the requests that its group has, until it or another rank leaves.
    Draining,
    /// Gone, for the reason in [`WorkerStatus::error`].
    Failed,
}

/// Work done out of a total, which is zero until known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// So far.
    pub done: u64,
    /// In all.
    pub total: u64,
}
