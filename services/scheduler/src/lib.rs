//! One rank's batching, pages, prefix cache, snapshots and index mapper, as a state machine with no
//! I/O and no clock. Its owner submits requests, launches what [`Scheduler::plan`] gives, hands each
//! step's answers to [`Scheduler::complete`], and sends on the outputs.
//!
//! A request's outputs are the same however it was batched, chunked, cached or preempted.

mod batch;
mod cache;
mod loans;
mod mapper;
mod pages;
mod request;
mod scheduler;
mod sequence;
mod snapshots;

pub use loans::Loans;
pub use request::{Ending, Guide, Output, Rejected, Request, RequestId};
pub use scheduler::{Load, Scheduler};
