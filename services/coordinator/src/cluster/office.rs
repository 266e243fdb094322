//! A change of leader, and a standby's requests. A standby has no workers: it sends each request to
//! the leader as it would to a worker, and takes all back if that leader is lost. Neither move counts
//! against a request.

use std::time::Duration;

use baton_proto::v1::cluster::{Failed, News, Transferred, order};

use super::{Action, Cluster, Failure, Pairings, Stage, WorkerId};
use crate::{Office, Status, Timing};

/// Where a standby's orders go.
pub const LEADER: WorkerId = WorkerId(u32::MAX);

/// What a standby knows.
#[derive(Default)]
pub struct Standby {
    /// The leader's, while it is heard from.
    pub leader: Option<Status>,
}

impl Cluster {
    pub fn leads(&self) -> bool {
        self.standby.is_none()
    }

    /// Forgets the workers or the leader that it had, whose streams the caller closes.
    pub fn appoint(&mut self, office: &Office) {
        let before = self.context();
        self.standby = match office {
            Office::Leader { term } => {
                // So that no two leaders' epochs are mistaken for each other.
                self.outside.epochs = self.outside.epochs.max(term << 32);
                None
            }
            Office::Standby { .. } => Some(Standby::default()),
        };
        (self.groups, self.seats, self.failed, self.leaving) = Default::default();
        (self.handoffs, self.checkpoint) = Default::default();
        self.pairings = Pairings::default();
        self.outside.actions.retain(|action| matches!(action, Action::Event(..)));
        self.note_outage(before);
        self.requests.retain(|_, request| !request.cancelled);
        for (&id, request) in &mut self.requests {
            if self.queue.insert(id, request.priority()) {
                (request.seat, request.backlog) = (None, 0);
                request.enter(Stage::Queue);
            }
        }
    }

    /// Sends on every request that the leader can take.
    pub(super) fn forward(&mut self) {
        while let Some(id) = self.next_in_line() {
            self.queue.remove(&id);
            let request = self.requests.get_mut(&id).expect("a queued request is live");
            let submit = order::Kind::Submit(request.forward(id));
            self.outside.actions.push(Action::Order(LEADER, submit));
        }
    }

    /// Takes what the leader says.
    pub fn news(&mut self, news: News, leader: Option<Status>) {
        for Transferred { request: id, transfer_micros, retry_micros, retries } in news.transferred
        {
            let Some(request) = self.requests.get_mut(&id) else { continue };
            let [transfer, retry] = [transfer_micros, retry_micros].map(Duration::from_micros);
            request.timing = Timing { transfer, retry, retries, ..request.timing };
            self.outside.timings.push((id, request.timing));
        }
        news.outputs.into_iter().for_each(|output| self.hear(None, output));
        for Failed { request, failure } in news.failed {
            let failure = serde_json::from_str(&failure).unwrap_or(Failure::Internal(failure));
            self.end(request, Some(Err(failure)));
        }
        if let Some(leader) = leader {
            // A standby that starts during an outage lets requests wait, as the leader does.
            let before =
                self.context().or(leader.coordinator.admits.filter(|_| self.outage.is_none()));
            self.standby = Some(Standby { leader: Some(leader) });
            self.note_outage(before);
            self.place();
        }
    }
}
