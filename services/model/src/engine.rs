//! A loaded model on a device, as a worker sees it: plan memory, connect to the group, reserve,
//! tune, warm up, then step.

use std::path::Path;
use std::sync::Arc;

use crate::{ExpertLoad, PageStore, Peers, Picked, Result, Steering, Step, Strategy};

/// The sizes for which a device sets memory aside. No step may pass them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Rows of the page table: sequences that may run at once.
    pub rows: u32,
    /// Pages of the KV cache.
    pub pages: u32,
    /// Tokens in one sequence.
    pub context: u32,
    /// New tokens in one step. At least `rows`.
    pub step_tokens: u32,
    /// Reads in one step, which bounds the logits. At least `rows`.
    pub step_reads: u32,
    /// Slots of recurrent state beyond the one that each row has.
    pub snapshots: u32,
}

/// What a device reports once its weights are loaded, and from which [`Limits`] are planned.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    /// The device's name, for people.
    pub device: String,
    /// Tokens in a page.
    pub page_tokens: u32,
    /// Bytes in a page, all layers together.
    pub page_bytes: u64,
    /// Bytes in a slot of recurrent state, all layers together. Zero if the model has none.
    pub state_bytes: u64,
    /// Bytes that this worker may still take, for workspaces, pages and slots.
    pub memory: u64,
    /// The limits that suit the device when memory allows and the user sets none.
    pub preferred: Limits,
    /// New tokens in a step in which some sequence generates: few enough that its stream flows.
    pub mixed_step_tokens: u32,
    /// Steps worth launching before the oldest is finished: 2 if the device runs beside the host.
    pub depth: u32,
    /// Attending to so many keys takes as long as the rest of one token's work.
    pub keys_per_token: u32,
    /// The length that the model was trained for, which no context may pass.
    pub max_context: u32,
    /// The device's ways to exchange, best first. Empty in a group of one.
    pub strategies: Vec<Strategy>,
}

/// A step to run before serving.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// Chunks in the step.
    pub sequences: u32,
    /// New tokens in each.
    pub tokens: u32,
}

/// A model with its back end. One thread owns it.
pub trait Engine: Send {
    /// Describes the device.
    fn profile(&self) -> Profile;

    /// Bytes that are the same on every rank of one model, and that tell it from other models.
    fn identity(&self) -> &[u8];

    /// The checkpoint's folder, and the size of its vocabulary.
    fn vocabulary(&self) -> (&Path, usize);

    /// Bytes that `limits` need, with the workspace of `strategy` and without pages or slots.
    fn workspace_bytes(&self, limits: &Limits, strategy: Option<Strategy>) -> u64;

    /// Takes the exchange workspace for `limits`, and probes every peer by writing and reading.
    /// All ranks call it together: before `reserve`, and again in each later epoch.
    ///
    /// An error only means "not this strategy". Nothing is then held, and no peer is left waiting.
    fn connect(&mut self, strategy: Strategy, limits: &Limits, peers: Arc<dyn Peers>)
    -> Result<()>;

    /// Discards the steps in flight and frees the exchange workspace, after an abort or a refused
    /// strategy. Weights and cache stay, but what those steps wrote is garbage, and each row must
    /// be told all its pages again.
    fn disconnect(&mut self);

    /// Takes all the memory that serving will use. Called once, before any step.
    fn reserve(&mut self, limits: &Limits) -> Result<()>;

    /// The cache, for transfers on other threads. Taken once, after `reserve`, and only by a worker
    /// whose role transfers.
    fn page_store(&mut self) -> Result<Arc<dyn PageStore>>;

    /// Likewise the rows' recurrent states, if there are any. Each row is one of its pages.
    fn state_store(&mut self) -> Result<Arc<dyn PageStore>>;

    /// For other threads to read, if the model has experts. After `reserve`.
    fn expert_load(&self) -> Option<Arc<dyn ExpertLoad>> {
        None
    }

    /// The kernels' tactics, measured or from a cache. After `reserve`, on one rank of a group.
    fn tune(&mut self) -> Result<Vec<u8>>;

    /// Adopts what one rank's `tune` gave. On every rank, before the warmup shapes.
    fn set_tactics(&mut self, tactics: &[u8]) -> Result<()>;

    /// The steps after which any step within `limits` runs at full speed.
    fn warmup_shapes(&self, limits: &Limits) -> Vec<Shape>;

    /// Runs one shape over pages that no sequence holds. Only before serving, on all ranks together.
    fn warm_up(&mut self, shape: Shape) -> Result<()>;

    /// Queues a step behind those in flight, of which there may be [`Profile::depth`] with it.
    /// Every rank of a group launches every step. One that is refused leaves the peers waiting for
    /// another in its place; any other failure ends the epoch.
    fn launch(&mut self, step: &Step) -> Result<()>;

    /// Lets the last step launched draw, if it is [`Step::steered`]. It must come before the next
    /// launch and before that step's `finish`, but may follow the `finish` of the one before.
    fn steer(&mut self, steerings: &[Steering]) -> Result<()>;

    /// Waits for the oldest step in flight, and answers its reads in order.
    fn finish(&mut self) -> Result<Vec<Picked>>;

    /// A digest of every byte of the cache, with no step in flight. Slow.
    fn cache_checksum(&mut self) -> Result<u64>;
}
