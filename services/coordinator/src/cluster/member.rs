//! One worker, as its group knows it.

use baton_proto::v1::cluster::{Hello, Stepped, answer};

use super::placement::Prefixes;
use super::{RequestId, Seat, WorkerId};
use crate::{WorkerState, WorkerStatus};

pub struct Member {
    pub status: WorkerStatus,
    /// Where the other ranks reach it.
    pub address: String,
    /// Whether it has yet to answer its group's last order.
    pub owes: bool,
    pub answer: Option<answer::Kind>,
    pub prefixes: Prefixes,
    /// Tokens that it is thought to have yet to prefill.
    pub backlog: usize,
    /// Requests that count as its own, and have not been sent.
    pub held: Vec<RequestId>,
}

impl Member {
    pub fn new(id: WorkerId, hello: Hello) -> Self {
        let Hello { role, group, rank, pid, address, .. } = hello;
        let status = WorkerStatus { id: id.0, group, rank, role, pid, ..Default::default() };
        let (prefixes, held) = (Prefixes::new(0), Vec::new());
        Self { status, address, owes: false, answer: None, prefixes, backlog: 0, held }
    }

    pub fn id(&self) -> WorkerId {
        WorkerId(self.status.id)
    }

    pub fn seat(&self) -> Seat {
        Seat { group: self.status.group, rank: self.status.rank }
    }

    pub fn has_loaded(&self) -> bool {
        self.status.state != WorkerState::Loading
    }

    pub fn has_room(&self) -> bool {
        self.status.requests < self.status.total_rows
    }

    pub fn note_load(&mut self, step: &Stepped) {
        self.status.free_pages = step.free_pages;
        self.status.free_rows = step.free_rows;
        self.status.preemptions = step.preemptions;
    }

    /// Forgets its requests, which its group can no longer run.
    pub fn vacate(&mut self) {
        let status = &mut self.status;
        (status.free_pages, status.free_rows) = (status.total_pages, status.total_rows);
        (status.requests, self.backlog) = (0, 0);
        self.held.clear();
    }
}
