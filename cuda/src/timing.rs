//! Each kernel's time within a step, beside the work that it had to do.

use std::sync::{Arc, Mutex};
use std::time::Duration;

/// One launch of a timed step.
#[derive(Clone, Copy, Debug)]
pub struct Timed {
    /// What it does in the forward pass.
    pub role: &'static str,
    /// From when its inputs were ready to when the next kernel's were. Weights that it fetched
    /// earlier were paid for by the kernels before it.
    pub time: Duration,
    /// The fewest bytes that it must move, experts' weights apart.
    pub bytes: usize,
    /// Bytes of each expert that any token picks.
    pub expert_bytes: usize,
    /// Operations on the tensor cores, counted as FP8: one in bf16 takes as long as two.
    pub operations: usize,
    /// Whether they are in FP8.
    pub fp8: bool,
}

/// A window on the step that a back end last finished.
#[derive(Clone, Default)]
pub struct Timings(Arc<Mutex<Vec<Timed>>>);

impl Timings {
    /// The step's launches, in order.
    pub fn last_step(&self) -> Vec<Timed> {
        self.0.lock().expect("no holder panics").clone()
    }

    pub(crate) fn set(&self, step: Vec<Timed>) {
        *self.0.lock().expect("no holder panics") = step;
    }
}
