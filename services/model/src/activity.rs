//! What other threads can see of a device while it runs steps.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::Result;

/// Counts of the tokens that a rank has routed, without padding.
pub trait ExpertLoad: Send + Sync {
    /// For each layer that has experts, a count for each of the whole model's routed ones. Counts
    /// only rise, and wrap.
    fn read(&self) -> Result<Vec<Vec<u32>>>;
}

static OPERATIONS: AtomicU64 = AtomicU64::new(0);

/// Rises while a step runs on this process's own processor, several times in each layer.
pub fn operations_run() -> u64 {
    OPERATIONS.load(Ordering::Relaxed)
}

/// Adds one to [`operations_run`].
pub fn count_operation() {
    OPERATIONS.fetch_add(1, Ordering::Relaxed);
}
