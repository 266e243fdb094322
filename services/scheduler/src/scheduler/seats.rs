//! Admission and preemption.
//!
//! Requests rank by priority and then by arrival. The first in line is admitted first and the last
//! that runs is preempted first, so the first always advances.

use super::Scheduler;
use crate::Output;
use crate::mapper::Saturated;
use crate::sequence::{Running, Sequence};

impl Scheduler {
    /// Finds a place for each decode's token, and counts them. Preemption waits until no step is in
    /// flight, when the victim's tokens are all known and its pages come free at once.
    pub(super) fn make_room_for_decodes(&mut self) -> Result<u32, Saturated> {
        let (mut next, mut decodes) = (0, 0);
        while let Some(running) = self.running.get_mut(next) {
            running.ask_guide();
            if running.decodes() {
                if let Err(saturated) = self.cache.grow(&mut running.holding, running.planned + 1) {
                    if self.in_flight() {
                        return Err(saturated);
                    }
                    self.requeue_last();
                    self.preemptions += 1;
                    continue;
                }
                decodes += 1;
            }
            next += 1;
        }
        Ok(decodes)
    }

    /// Sends the last that runs back to wait, ahead of all others of its priority.
    pub(super) fn requeue_last(&mut self) {
        let last = self.evict(self.running.len() - 1);
        let at =
            self.waiting.partition_point(|other| other.request.priority < last.request.priority);
        self.waiting.insert(at, last);
    }

    /// Starts the first waiting request, if there is room for it and for all that run to grow, and
    /// gives its index among those.
    pub(super) fn admit(&mut self) -> Option<usize> {
        let id = self.waiting.front()?.request.id;
        if self.denied == Some((id, self.cache.releases)) {
            return None;
        }
        let (promised, cache) = (self.promised(), &mut self.cache);
        let Ok(holding) = cache.admit(self.waiting.front_mut()?, promised, false) else {
            self.denied = Some((id, cache.releases));
            return None;
        };
        let mut running = Running::new(self.waiting.pop_front()?, holding, cache.page_tokens);
        if !std::mem::replace(&mut running.sequence.started, true) {
            self.outputs.push((id, Output::Started { cached_tokens: running.computed }));
        }
        running.ask_guide();
        Some(self.seat(running))
    }

    /// Pages to leave free, so that the sequences that run or are on their way can grow.
    pub(super) fn promised(&self) -> u32 {
        let all = self.running.iter().chain(self.incoming.values());
        all.map(|run| self.cache.headroom(&run.sequence, run.holding.pages.len())).sum()
    }

    /// Takes a sequence off the device.
    pub(super) fn evict(&mut self, index: usize) -> Sequence {
        let running = self.unseat(index);
        self.retire(running)
    }

    /// Gives its leases back. If it is in flight, the newest step inherits them.
    pub(super) fn retire(&mut self, running: Running) -> Sequence {
        let Running { sequence, holding, planned, computed, .. } = running;
        match self.flights.back_mut() {
            Some(flight) if planned > computed => flight.retired.push(holding),
            _ => self.cache.release(holding),
        }
        sequence
    }

    pub(super) fn seat(&mut self, running: Running) -> usize {
        let priority = running.sequence.request.priority;
        let at = self.running.partition_point(|other| other.sequence.request.priority <= priority);
        self.running.insert(at, running);
        for (index, running) in self.running.iter().enumerate().skip(at) {
            self.index_of_row[running.holding.row.tenancy().row.0 as usize] = index;
        }
        at
    }

    pub(super) fn unseat(&mut self, index: usize) -> Running {
        for running in &self.running[index + 1..] {
            self.index_of_row[running.holding.row.tenancy().row.0 as usize] -= 1;
        }
        self.running.remove(index)
    }
}
