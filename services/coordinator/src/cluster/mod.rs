//! Every decision of the coordinator, as a state machine with no I/O and no tasks, whose only clock
//! is the argument of [`Cluster::tick`].
//!
//! A request is either in the queue or with one rank, which is given no more requests than it has
//! rows. It ends in one place, [`Cluster::end`], which also forgets it.

mod balance;
mod group;
mod member;
mod membership;
mod placement;
mod plan;
mod request;
mod shapes;
mod strategies;
#[cfg(test)]
mod tests;
mod warmup;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use baton_proto::v1::cluster::{Ending, Output, order, output};

use crate::{Event, Failure, Finish, Job, Refusal, Serving, Settings, Status, WorkerStatus};
use group::Group;
use member::Member;
pub use plan::{Plan, Planner};
use request::Request;

/// One connection of one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct WorkerId(pub u32);

/// A place for a worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seat {
    pub group: u32,
    pub rank: u32,
}

/// Rises in order of arrival.
pub type RequestId = u64;

/// What the shell must do, in order.
#[derive(Debug, PartialEq)]
pub enum Action {
    Order(WorkerId, order::Kind),
    /// Close the worker's stream, giving this reason.
    Dismiss(WorkerId, String),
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
}

#[derive(Default)]
pub struct Cluster {
    outside: Outside,
    groups: BTreeMap<u32, Group>,
    seats: HashMap<WorkerId, Seat>,
    failed: BTreeMap<Seat, WorkerStatus>,
    requests: HashMap<RequestId, Request>,
    /// Oldest first, so a request from a lost worker goes ahead of those that never ran.
    queue: BTreeSet<RequestId>,
    submitted: RequestId,
    replays: u64,
}

impl Cluster {
    pub fn new(settings: Settings) -> Self {
        Self { outside: Outside { settings, ..Outside::default() }, ..Self::default() }
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.outside.actions)
    }

    pub fn status(&self) -> Status {
        let live = self.groups.values().flat_map(Group::members).map(|member| &member.status);
        let mut workers: Vec<_> = live.chain(self.failed.values()).cloned().collect();
        workers.sort_unstable_by_key(|worker| worker.id);
        Status {
            model: self.outside.settings.model.clone(),
            serving: self.serving(),
            queued: self.queue.len(),
            replays: self.replays,
            workers,
        }
    }

    fn serving(&self) -> Option<Serving> {
        self.groups.values().filter_map(Group::context).max().map(|context| Serving { context })
    }

    /// When [`Self::tick`] must next be called, even if nothing happens.
    pub fn deadline(&self) -> Option<Duration> {
        self.groups.values().flat_map(|group| [group.deadline, group.hold_until]).flatten().min()
    }

    /// Sets the time, from any fixed start, at which the events that follow happen.
    pub fn tick(&mut self, now: Duration) {
        self.outside.now = now;
        if self.deadline().is_some_and(|deadline| deadline <= now) {
            let groups = self.groups.values_mut();
            let late: Vec<_> = groups.map(|group| group.overdue(&mut self.outside)).collect();
            late.into_iter().for_each(|workers| self.fail(workers));
            self.place();
        }
    }

    /// Takes a job, and gives its id and the most tokens that it will generate.
    pub fn submit(&mut self, job: Job) -> Result<(RequestId, u32), Refusal> {
        let request = Request::new(job, self.serving().ok_or(Refusal::NotReady)?.context)?;
        let (id, max_tokens) = (self.submitted, request.tokens_left());
        self.submitted += 1;
        self.requests.insert(id, request);
        self.queue.insert(id);
        self.place();
        let limit = self.outside.settings.queue;
        if self.queue.len() > limit && self.queue.contains(&id) {
            self.end(id, None);
            return Err(Refusal::QueueFull { limit });
        }
        Ok((id, max_tokens))
    }

    /// A request on a worker keeps its place there until the worker confirms that it has ended.
    pub fn cancel(&mut self, id: RequestId) {
        let Some(request) = self.requests.get_mut(&id) else { return };
        if std::mem::replace(&mut request.cancelled, true) {
            return;
        }
        let member = request.seat.and_then(|seat| self.member(seat));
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

    fn hear(&mut self, seat: Seat, output: Output) {
        let id = output.request;
        let request = self.requests.get_mut(&id).filter(|request| request.seat == Some(seat));
        let (Some(request), Some(kind)) = (request, output.kind) else { return };
        let mut emit = |event| self.outside.actions.push(Action::Event(id, event));
        match kind {
            output::Kind::Started(cached_tokens) => request.start(cached_tokens, &mut emit),
            output::Kind::Score(score) => request.score(score.into(), &mut emit),
            output::Kind::Token(token) => {
                request.extend(token.into(), &mut emit);
                if let prefilled @ 1.. = std::mem::take(&mut request.backlog) {
                    self.member(seat).expect("the seat is taken").backlog -= prefilled;
                }
            }
            output::Kind::Refused(reason) => self.end(id, Some(Err(Failure::Internal(reason)))),
            output::Kind::Ended(ending) => {
                let outcome = match Ending::try_from(ending) {
                    Ok(Ending::Stop) => Ok(Finish::Stop),
                    Ok(Ending::Length) => Ok(Finish::Length),
                    _ => Err(Failure::Internal("it ended for no known reason".into())),
                };
                self.end(id, Some(outcome));
            }
        }
    }

    /// Forgets a request, and tells its reader the outcome if it has both.
    fn end(&mut self, id: RequestId, outcome: Option<Result<Finish, Failure>>) {
        let Some(request) = self.requests.remove(&id) else { return };
        self.queue.remove(&id);
        if let Some(member) = request.seat.and_then(|seat| self.member(seat)) {
            member.status.requests -= 1;
            member.backlog -= request.backlog;
            member.held.retain(|&held| held != id);
        }
        let outcome = outcome.filter(|_| !request.cancelled);
        tracing::debug!(parent: request.span(), request = id, ?outcome, "a request ended");
        self.outside.actions.extend(outcome.map(|outcome| Action::Event(id, Event::End(outcome))));
    }

    /// Queues a lost group's requests again, and ends all that no remaining group could hold.
    fn rescue(&mut self, lost: u32) {
        let context = self.serving().map_or(0, |serving| serving.context);
        let mut stranded = Vec::new();
        for (&id, request) in &mut self.requests {
            if request.seat.is_some_and(|seat| seat.group != lost) {
                continue;
            }
            let was_placed = request.seat.take().is_some();
            if request.cancelled || request.length() > context {
                stranded.push(id);
            } else if was_placed {
                tracing::info!(parent: request.span(), request = id, "replaying a request");
                self.replays += 1;
                self.queue.insert(id);
            }
        }
        stranded.into_iter().for_each(|id| self.end(id, Some(Err(Failure::WorkerLost))));
    }

    /// Hands out the queue, in order, while some rank has room, and sends what should start.
    fn place(&mut self) {
        while let Some(&id) = self.queue.first() {
            let request = self.requests.get_mut(&id).expect("a queued request is live");
            let Some(()) = placement::place(&mut self.groups, id, request) else { break };
            self.queue.pop_first();
        }
        let Outside { settings, now, actions, .. } = &mut self.outside;
        let groups = self.groups.values_mut();
        for (worker, id) in groups.flat_map(|group| group.release(*now, settings.prefill_hold)) {
            let request = self.requests.get_mut(&id).expect("a held request is live");
            tracing::debug!(parent: request.span(), request = id, worker = worker.0, "placed");
            actions.push(Action::Order(worker, order::Kind::Submit(request.submit(id))));
        }
    }
}
