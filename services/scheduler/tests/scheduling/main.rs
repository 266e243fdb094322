//! The scheduler against an engine that models the page table and the cache.

mod batching;
mod fake;
mod guides;
mod handoff;
mod memory;
mod properties;
mod rig;
mod snapshots;
