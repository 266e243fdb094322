//! One worker, as its group knows it.

use baton_proto::v1::cluster::{Cache, Hello, Stepped, answer};

use super::placement::Prefixes;
use super::{RequestId, Seat, WorkerId};
use crate::{WorkerState, WorkerStatus};

pub struct Member {
    pub status: WorkerStatus,
    seat: Seat,
    /// What it said of itself, but for what it held.
    pub hello: Hello,
    /// Where other workers reach it.
    pub address: String,
    /// Known once it has reserved, unless its role is `both`.
    pub cache: Cache,
    /// Whether it has yet to answer its group's last order.
    pub owes: bool,
    pub answer: Option<answer::Kind>,
    pub prefixes: Prefixes,
    /// Tokens that it is thought to have yet to prefill.
    pub backlog: usize,
    /// Requests that count as its own, and have not been sent.
    pub held: Vec<RequestId>,
    /// Adoptions that it has yet to answer.
    pub asked: u32,
    /// Its count of releases when it began to refuse them.
    pub saturated: Option<u64>,
    releases: u64,
}

impl Member {
    pub fn new(id: WorkerId, seat: Seat, hello: Hello) -> Self {
        let Hello { role, rank, pid, address, group_name, .. } = hello.clone();
        let (group, group_name) = (seat.group.number, Some(group_name).filter(|it| !it.is_empty()));
        let status =
            WorkerStatus { id: id.0, group, group_name, rank, role, pid, ..Default::default() };
        let (prefixes, held) = (Prefixes::new(0), Vec::new());
        Self {
            status,
            seat,
            hello: Hello { held: None, ..hello },
            address,
            cache: Cache::default(),
            owes: false,
            answer: None,
            prefixes,
            backlog: 0,
            held,
            asked: 0,
            saturated: None,
            releases: 0,
        }
    }

    pub fn id(&self) -> WorkerId {
        WorkerId(self.status.id)
    }

    pub fn seat(&self) -> Seat {
        self.seat
    }

    pub fn has_loaded(&self) -> bool {
        self.status.state != WorkerState::Loading
    }

    pub fn has_room(&self) -> bool {
        self.status.requests < self.status.total_rows
    }

    /// After a refusal it is not asked again until it has freed something.
    pub fn may_adopt(&self) -> bool {
        self.has_room() && self.saturated.is_none_or(|at| self.asked == 0 && self.releases > at)
    }

    pub fn note_load(&mut self, step: &Stepped) {
        self.releases = step.releases;
        self.status.free_pages = step.free_pages;
        self.status.free_rows = step.free_rows;
    }

    /// Forgets its requests, which its group can no longer run.
    pub fn vacate(&mut self) {
        let status = &mut self.status;
        (status.free_pages, status.free_rows) = (status.total_pages, status.total_rows);
        (status.requests, self.backlog) = (0, 0);
        (self.asked, self.saturated, self.releases) = (0, None, 0);
        self.held.clear();
    }
}
