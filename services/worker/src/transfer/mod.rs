//! Pages and recurrent states between workers, on the runtime's threads and never the device's.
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

use crate::link::explain;
pub use lender::lend;
pub use puller::Puller;

/// What the device's thread shares with transfers.
pub struct Stock {
    role: Role,
    pub rank: u32,
    /// Tells this process from any other that has had its address.
    pub incarnation: u64,
    pub loans: Loans,
    /// Its pages, and then its states if it has any.
    stores: OnceLock<Vec<Arc<dyn PageStore>>>,
}

impl Stock {
    pub fn new(role: Role, rank: u32) -> Self {
        let incarnation = RandomState::new().hash_one(std::process::id());
        Self { role, rank, incarnation, loans: Loans::default(), stores: OnceLock::new() }
    }

    /// Takes the stores of an engine that has reserved, if the role transfers, and describes them.
    pub fn open(&self, engine: &mut dyn Engine) -> baton_model::Result<Option<Cache>> {
        if self.role == Role::Both {
            return Ok(None);
        }
        if self.stores.get().is_none() {
            let pages = engine.page_store()?;
            let states =
                (engine.profile().state_bytes > 0).then(|| engine.state_store()).transpose()?;
            self.stores.get_or_init(|| [pages].into_iter().chain(states).collect());
        }
        let describe = |state| {
            let CacheLayout { format, page_tokens, head_bytes, heads } =
                self.store(state).ok()?.layout().clone();
            let (incarnation, head_bytes, heads) =
                (self.incarnation, head_bytes as u64, Some(heads.into()));
            Some(Cache { incarnation, format, page_tokens, head_bytes, heads, state: None })
        };
        Ok(describe(false).map(|pages| Cache { state: describe(true).map(Box::new), ..pages }))
    }

    fn store(&self, state: bool) -> Result<Arc<dyn PageStore>, Status> {
        let store = self.stores.get().and_then(|stores| stores.get(usize::from(state)));
        store.cloned().ok_or_else(|| Status::unavailable("it has no such cache yet"))
    }
}

fn to_pages(numbers: &[u32]) -> Vec<Page> {
    numbers.iter().copied().map(Page).collect()
}

/// Bytes in some heads of one page. Never zero, so that it can divide.
fn page_bytes(store: &dyn PageStore, heads: &Range<usize>) -> usize {
    (store.layout().head_bytes * heads.len()).max(1)
}
