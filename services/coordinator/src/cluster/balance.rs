//! When a group's prefills start. A step lasts as long as its slowest rank, so a prompt that starts
//! alone stalls every other rank's streams, while prompts that start together share the stall.

use std::time::Duration;

use super::{Group, RequestId, WorkerId};

impl Group {
    /// Gives the held requests if they should start now: when every rank has one, when nothing runs
    /// that they could stall, or when the first of them has waited for `hold`.
    pub fn release(&mut self, now: Duration, hold: Duration) -> Vec<(WorkerId, RequestId)> {
        if self.schedulers().all(|rank| rank.held.is_empty()) {
            self.hold_until = None;
            return Vec::new();
        }
        let due = *self.hold_until.get_or_insert(now + hold) <= now
            || self.schedulers().all(|rank| !rank.held.is_empty())
            || self.schedulers().all(|rank| rank.status.requests as usize == rank.held.len());
        if !due {
            return Vec::new();
        }
        self.hold_until = None;
        let released = self.schedulers().flat_map(|rank| {
            let worker = rank.id();
            rank.held.drain(..).map(move |request| (worker, request))
        });
        released.collect()
    }
}
