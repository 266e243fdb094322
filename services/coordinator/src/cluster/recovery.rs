//! What becomes of a lost group's requests. They go back to the queue, and wait there for a restart
//! if no other group can hold them.
//!
//! A request that was on a group at two losses in a row is a suspect. Suspects run one at a time, so
//! that one which kills workers is given up without those that happened to be beside it.

use std::time::Duration;

use super::{Cluster, Failure, GroupId, RequestId, Stage};

/// A time in which the cluster can hold less than it could before a loss.
#[derive(Clone, Copy)]
pub struct Outage {
    /// What it could hold.
    pub context: u32,
    /// When requests stop waiting for that.
    pub until: Duration,
}

impl Cluster {
    /// Starts an outage if the cluster's context has fallen from `before`.
    pub(super) fn note_outage(&mut self, before: Option<u32>) {
        if self.context() < before {
            let until = self.outside.now + self.outside.settings.restart_wait;
            let context = before.max(self.outage.map(|outage| outage.context));
            self.outage = context.map(|context| Outage { context, until });
        }
    }

    /// Queues a lost group's requests again. The cluster's context was `before`.
    pub(super) fn rescue(&mut self, lost: GroupId, before: Option<u32>) {
        self.pairings.part(lost, &mut self.outside);
        self.rescue_handoffs(lost);
        self.note_outage(before);
        self.note_routes();
        let mut ended = Vec::new();
        for (&id, request) in &mut self.requests {
            if request.seat.take_if(|seat| seat.group == lost).is_none() {
                continue;
            }
            match request.suffer_a_loss() {
                Ok(()) if request.cancelled => ended.push((id, None)),
                Ok(()) => {
                    tracing::info!(parent: request.span(), request = id, "replaying a request");
                    request.enter(Stage::Queue);
                    self.replays += 1;
                    self.queue.insert(id, request.priority());
                }
                Err(failure) => {
                    tracing::error!(parent: request.span(), request = id, "{failure}");
                    ended.push((id, Some(Err(failure))));
                }
            }
        }
        ended.into_iter().for_each(|(id, outcome)| self.end(id, outcome));
    }

    /// Ends the requests that have waited in vain, but for those with a deadline of their own.
    pub(super) fn end_overdue_outage(&mut self) {
        if self.outage.take_if(|outage| outage.until <= self.outside.now).is_none() {
            return;
        }
        let context = self.context();
        let stranded = |id: &RequestId| {
            let request = self.requests.get(id);
            request
                .is_some_and(|request| Some(request.length()) > context && !request.has_deadline())
        };
        let waiting = self.queue.iter().chain(self.handoffs.keys());
        for id in waiting.copied().filter(stranded).collect::<Vec<_>>() {
            self.end(id, Some(Err(Failure::WorkerLost)));
        }
    }

    /// Forgets an outage that is over, and a trial that is. A context may have fallen for good, as in
    /// a roll, so requests that can do with what there is wait no longer.
    pub(super) fn note_recovery(&mut self) {
        let context = self.context();
        self.outage.take_if(|outage| context >= Some(outage.context));
        if let Some(context) = context.filter(|_| self.outage.is_some()) {
            for id in self.queue.iter() {
                self.requests.get_mut(id).expect("a queued request is live").shrink_to(context);
            }
        }
        self.on_trial.take_if(|id| {
            self.queue.contains(id) || !self.requests.get(id).is_some_and(|one| one.is_suspect())
        });
    }

    /// The first queued request that some group could hold, but for suspects during a trial.
    pub(super) fn next_in_line(&self) -> Option<RequestId> {
        let context = self.context()?;
        self.queue.iter().copied().find(|id| {
            let request = &self.requests[id];
            request.length() <= context && !(self.on_trial.is_some() && request.is_suspect())
        })
    }
}
