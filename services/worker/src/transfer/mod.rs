//! Pages between workers, on the runtime's threads and never the device's.
//!
//! A prefill worker's `lender` answers calls. A generation worker's `puller` keeps a `link` to each
//! lender, whose `route` copies by `direct` or `stream`. A pull is answered only when it can write no
//! more, and counts only if the lease still stands after the copy.

mod direct;
mod far;
mod job;
mod lender;
mod link;
mod puller;
mod route;
mod stream;

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use baton_model::{CacheLayout, Engine, Page, PageStore, Role};
use baton_proto::v1::cluster::Cache;
use baton_scheduler::Loans;
use tonic::Status;

pub use lender::lend;
pub use puller::Puller;

/// What the device's thread shares with transfers.
pub struct Stock {
    role: Role,
    pub rank: u32,
    /// Tells this process from any other that has had its address.
    pub incarnation: u64,
    pub loans: Loans,
    store: OnceLock<Arc<dyn PageStore>>,
}

impl Stock {
    pub fn new(role: Role, rank: u32) -> Self {
        let incarnation = RandomState::new().hash_one(std::process::id());
        Self { role, rank, incarnation, loans: Loans::default(), store: OnceLock::new() }
    }

    /// Takes the store of an engine that has reserved, if the role transfers, and describes it.
    pub fn open(&self, engine: &mut dyn Engine) -> baton_model::Result<Option<Cache>> {
        if self.role == Role::Both {
            return Ok(None);
        }
        let store = self.store.get().cloned().map_or_else(|| engine.page_store(), Ok)?;
        let CacheLayout { format, page_tokens, head_bytes, heads } =
            self.store.get_or_init(|| store).layout().clone();
        Ok(Some(Cache {
            incarnation: self.incarnation,
            format,
            page_tokens,
            head_bytes: head_bytes as u64,
            heads: Some(heads.into()),
        }))
    }

    fn store(&self) -> Result<Arc<dyn PageStore>, Status> {
        self.store.get().cloned().ok_or_else(|| Status::unavailable("it has no cache yet"))
    }
}

fn to_pages(numbers: &[u32]) -> Vec<Page> {
    numbers.iter().copied().map(Page).collect()
}

/// Bytes in some heads of one page. Never zero, so that it can divide.
fn page_bytes(store: &dyn PageStore, heads: &Range<usize>) -> usize {
    (store.layout().head_bytes * heads.len()).max(1)
}

/// What a peer said, or what kept it from saying anything.
fn explain(status: Status) -> String {
    std::error::Error::source(&status)
        .map_or_else(|| status.message().into(), crate::link::root_cause)
}
