//! A loaded model on a device, as a worker sees it: plan memory, reserve it, warm up, then step.

use crate::{Picked, Result, Step};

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
    /// Bytes that this worker may still take, for workspaces and pages.
    pub memory: u64,
    /// The limits that suit the device when memory allows and the user sets none.
    pub preferred: Limits,
    /// New tokens in a step in which some sequence generates: few enough that its stream flows.
    pub mixed_step_tokens: u32,
    /// Steps worth launching before the oldest is finished: 2 if the device runs beside the host.
    pub depth: u32,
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

    /// Bytes that `limits` need, pages apart.
    fn workspace_bytes(&self, limits: &Limits) -> u64;

    /// Takes all the memory that serving will use. Called once, before any step.
    fn reserve(&mut self, limits: &Limits) -> Result<()>;

    /// The steps after which any step within `limits` runs at full speed.
    fn warmup_shapes(&self, limits: &Limits) -> Vec<Shape>;

    /// Runs one shape over pages that no sequence holds. Only before serving.
    fn warm_up(&mut self, shape: Shape) -> Result<()>;

    /// Queues a step behind those in flight, of which there may be [`Profile::depth`] with it.
    fn launch(&mut self, step: &Step) -> Result<()>;

    /// Waits for the oldest step in flight, and answers its reads in order.
    fn finish(&mut self) -> Result<Vec<Picked>>;
}
