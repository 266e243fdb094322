//! Every decision of the coordinator, as a state machine with no I/O and no tasks, whose only clock
//! is the argument of [`Cluster::tick`].
//!
//! A request is either in the queue or with one rank, which is given no more requests than it has
//! rows. During a hand-off it also counts against the rank that it is going to. It ends in one
//! place, [`Cluster::end`], which also forgets it.

mod balance;
mod drain;
mod group;
mod handoff;
mod member;
mod membership;
mod office;
mod outputs;
mod pairing;
mod placement;
mod plan;
mod pulls;
mod queue;
mod recovery;
mod request;
mod seating;
mod shapes;
mod stage;
mod strategies;
#[cfg(test)]
mod tests;
mod view;
mod warmup;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use baton_model::Role;
use baton_proto::v1::cluster::order;

use crate::{Event, Failure, Finish, Handoffs, Job, Refusal, Settings, Timing, WorkerStatus};
use group::Group;
use handoff::Handoff;
use member::Member;
pub use office::LEADER;
use office::Standby;
use pairing::Pairings;
pub use plan::{Plan, Planner};
use queue::Queue;
use recovery::Outage;
use request::Request;
use stage::Stage;

/// One connection of one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct WorkerId(pub u32);

/// Each role numbers its groups for itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GroupId {
    pub role: Role,
    pub number: u32,
}

impl fmt::Display for GroupId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.role {
            Role::Both => write!(f, "group {}", self.number),
            role => write!(f, "{role} group {}", self.number),
        }
    }
}

/// A place for a worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seat {
    pub group: GroupId,
    pub rank: u32,
}

/// Rises in order of arrival.
pub type RequestId = u64;

/// What the shell must do, in order.
#[derive(Debug, PartialEq)]
pub enum Action {
    Order(WorkerId, order::Kind),
    /// Close the worker's stream, giving this reason why it must not call again.
    Dismiss(WorkerId, String),
    /// Only close it.
    Close(WorkerId),
    Event(RequestId, Event),
}

/// What all groups share.
#[derive(Default)]
pub struct Outside {
    settings: Settings,
    now: Duration,
    /// Begun so far, in any group.
    epochs: u64,
    actions: Vec<Action>,
    timings: Vec<(RequestId, Timing)>,
}

#[derive(Default)]
pub struct Cluster {
    outside: Outside,
    groups: BTreeMap<GroupId, Group>,
    /// The digest of the checkpoint that workers hold.
    checkpoint: String,
    pairings: Pairings,
    seats: HashMap<WorkerId, Seat>,
    /// Workers that have asked to go.
    leaving: BTreeSet<WorkerId>,
    failed: BTreeMap<Seat, WorkerStatus>,
    requests: HashMap<RequestId, Request>,
    queue: Queue,
    /// Oldest first. One may outlast its request, until its pulls have been answered.
    handoffs: BTreeMap<RequestId, Handoff>,
    handoff_counts: Handoffs,
    outage: Option<Outage>,
    /// The one suspect that may run.
    on_trial: Option<RequestId>,
    submitted: RequestId,
    replays: u64,
    expert_tokens: Arc<Vec<Vec<u64>>>,
    /// Set unless this coordinator leads.
    standby: Option<Standby>,
}

impl Cluster {
    pub fn new(settings: Settings) -> Self {
        let office = settings.office.clone();
        let mut cluster =
            Self { outside: Outside { settings, ..Outside::default() }, ..Self::default() };
        cluster.appoint(&office);
        cluster
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.outside.actions)
    }

    /// Timings that have changed. They are to be passed on before the actions.
    pub fn take_timings(&mut self) -> Vec<(RequestId, Timing)> {
        std::mem::take(&mut self.outside.timings)
    }

    /// The longest sequence that can be served now, if any can.
    fn context(&self) -> Option<u32> {
        if let Some(Standby { leader }) = &self.standby {
            return Some(leader.as_ref()?.serving?.context);
        }
        let generating = self.groups.iter().filter(|(id, _)| id.role != Role::Prefill);
        generating.filter_map(|(_, group)| group.context()).max()
    }

    /// The longest that is taken now, be it only to wait for a restart.
    fn admitted_context(&self) -> Option<u32> {
        self.context().or(self.outage.map(|outage| outage.context))
    }

    /// When [`Self::tick`] must next be called, even if nothing happens.
    pub fn deadline(&self) -> Option<Duration> {
        let of_groups = self.groups.values().flat_map(|group| [group.deadline, group.hold_until]);
        of_groups.chain([self.outage.map(|outage| outage.until)]).flatten().min()
    }

    /// Sets the time, from any fixed start, at which the events that follow happen.
    pub fn tick(&mut self, now: Duration) {
        self.outside.now = now;
        if self.deadline().is_some_and(|deadline| deadline <= now) {
            let groups = self.groups.values_mut();
            let late: Vec<_> = groups.map(|group| group.overdue(&mut self.outside)).collect();
            late.into_iter().for_each(|workers| self.fail(workers));
            self.end_overdue_outage();
            self.place();
        }
    }

    /// Takes a job, and gives its id and the most tokens that it will generate.
    pub fn submit(&mut self, job: Job) -> Result<(RequestId, u32), Refusal> {
        let limit = self.outside.settings.queue;
        let leader = self.standby.as_ref().and_then(|standby| standby.leader.as_ref());
        if leader.is_some_and(|leader| leader.queued >= limit.max(1)) {
            return Err(Refusal::QueueFull { limit });
        }
        let open_ended = job.max_tokens.is_none();
        let (id, max_tokens) = self.admit(job, open_ended)?;
        if self.queue.len() > limit && self.queue.contains(&id) {
            self.end(id, None);
            return Err(Refusal::QueueFull { limit });
        }
        Ok((id, max_tokens))
    }

    /// The same, however long the queue is. An `open_ended` job's `max_tokens` may be lowered.
    pub fn admit(&mut self, job: Job, open_ended: bool) -> Result<(RequestId, u32), Refusal> {
        let context = self.admitted_context().ok_or(Refusal::NotReady)?;
        let request = Request::new(job, open_ended, context, self.outside.now)?;
        let (id, max_tokens) = (self.submitted, request.tokens_left());
        self.submitted += 1;
        self.queue.insert(id, request.priority());
        self.requests.insert(id, request);
        self.place();
        Ok((id, max_tokens))
    }

    /// A request that one worker is to finish keeps its place there until that confirms its end.
    pub fn cancel(&mut self, id: RequestId) {
        let Some(request) = self.requests.get_mut(&id) else { return };
        if std::mem::replace(&mut request.cancelled, true) {
            return;
        }
        if self.standby.is_some() && !self.queue.contains(&id) {
            self.outside.actions.push(Action::Order(LEADER, order::Kind::Cancel(id)));
        }
        let member = request
            .seat
            .filter(|_| !self.handoffs.contains_key(&id))
            .and_then(|seat| self.member(seat));
        match member.filter(|member| !member.held.contains(&id)).map(|member| member.id()) {
            Some(worker) => {
                self.outside.actions.push(Action::Order(worker, order::Kind::Cancel(id)))
            }
            None => {
                self.end(id, None);
                self.place();
            }
        }
    }

    fn member(&mut self, seat: Seat) -> Option<&mut Member> {
        self.groups.get_mut(&seat.group)?.ranks.get_mut(seat.rank as usize)?.as_mut()
    }

    /// The worker in a seat, if its group is serving and so remembers its requests.
    fn server(&mut self, seat: Seat) -> Option<&mut Member> {
        self.groups.get(&seat.group).filter(|group| group.is_serving())?;
        self.member(seat)
    }

    fn order(&mut self, seat: Seat, order: order::Kind) {
        let worker = self.server(seat).map(|member| member.id());
        self.outside.actions.extend(worker.map(|worker| Action::Order(worker, order)));
    }

    /// Takes a request off the books of its rank, if it has one, and gives that.
    fn unplace(&mut self, id: RequestId) -> Option<Seat> {
        let request = self.requests.get_mut(&id)?;
        let (seat, backlog) = (request.seat.take()?, std::mem::take(&mut request.backlog));
        let member = self.server(seat)?;
        member.status.requests -= 1;
        member.backlog -= backlog;
        member.held.retain(|&held| held != id);
        Some(seat)
    }

    /// Forgets a request, and tells its reader the outcome if it has both.
    fn end(&mut self, id: RequestId, outcome: Option<Result<Finish, Failure>>) {
        let seat = self.unplace(id);
        let Some(request) = self.requests.remove(&id) else { return };
        self.queue.remove(&id);
        if self.handoffs.contains_key(&id) {
            seat.into_iter().for_each(|source| self.order(source, order::Kind::Release(id)));
            self.abandon(id);
        }
        let outcome = outcome.filter(|_| !request.cancelled);
        tracing::debug!(parent: request.span(), request = id, ?outcome, "a request ended");
        self.outside.actions.extend(outcome.map(|outcome| Action::Event(id, Event::End(outcome))));
    }
}
