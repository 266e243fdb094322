//! Every decision of the coordinator, as a state machine: no I/O, no clock, no tasks.
//!
//! A request is either in the queue or on one worker, which is given no more requests than it has
//! rows. It ends in one place, [`Cluster::end`], which also forgets it.

mod member;
mod placement;
mod plan;
mod request;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use baton_proto::CLUSTER_PROTOCOL;
use baton_proto::v1::cluster::{Ending, Hello, Output, order, output, report};

use crate::{Event, Failure, Finish, Job, Refusal, Serving, Settings, Status, WorkerState};
use member::Member;
use request::Request;

/// One connection of one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct WorkerId(pub u32);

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

#[derive(Default)]
pub struct Cluster {
    settings: Settings,
    members: BTreeMap<WorkerId, Member>,
    requests: HashMap<RequestId, Request>,
    /// Oldest first, so a request from a lost worker goes ahead of those that never ran.
    queue: BTreeSet<RequestId>,
    submitted: RequestId,
    replays: u64,
    actions: Vec<Action>,
}

impl Cluster {
    pub fn new(settings: Settings) -> Self {
        Self { settings, ..Self::default() }
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    pub fn status(&self) -> Status {
        Status {
            model: self.settings.model.clone(),
            serving: self.serving(),
            queued: self.queue.len(),
            replays: self.replays,
            workers: self.members.values().map(|member| member.status.clone()).collect(),
        }
    }

    fn serving(&self) -> Option<Serving> {
        self.members.values().filter_map(Member::context).max().map(|context| Serving { context })
    }

    /// Takes a job, and gives its id and the most tokens that it will generate.
    pub fn submit(&mut self, job: Job) -> Result<(RequestId, u32), Refusal> {
        let request = Request::new(job, self.serving().ok_or(Refusal::NotReady)?.context)?;
        let (id, max_tokens) = (self.submitted, request.tokens_left());
        self.submitted += 1;
        self.requests.insert(id, request);
        self.queue.insert(id);
        self.place();
        let limit = self.settings.queue;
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
        match request.worker {
            Some(worker) => self.actions.push(Action::Order(worker, order::Kind::Cancel(id))),
            None => {
                self.end(id, None);
                self.place();
            }
        }
    }

    pub fn join(&mut self, id: WorkerId, hello: Hello) {
        let Hello { group, rank, .. } = hello;
        if let Some(reason) = self.objection(&hello) {
            tracing::warn!(group, rank, "refused a worker: {reason}");
            return self.actions.push(Action::Dismiss(id, reason));
        }
        tracing::debug!(worker = id.0, group, rank, pid = hello.pid, "a worker joined");
        self.members.retain(|_, member| !member.sits_at(&hello));
        self.members.insert(id, Member::new(id, hello));
        let load = order::Kind::LoadModel(self.settings.source.clone());
        self.actions.push(Action::Order(id, load));
    }

    fn objection(&self, hello: &Hello) -> Option<String> {
        let Hello { protocol, role, group, rank, .. } = hello;
        if *protocol != CLUSTER_PROTOCOL {
            Some(format!("it speaks protocol {protocol}, the coordinator {CLUSTER_PROTOCOL}"))
        } else if role != "both" {
            Some(format!("role `{role}` is not supported; use `both`"))
        } else if *rank != 0 {
            Some(format!("rank {rank} is not supported; a group has one worker, rank 0"))
        } else {
            let mut live = self.members.values().filter(|member| !member.failed());
            let pid = live.find(|member| member.sits_at(hello))?.status.pid;
            Some(format!("process {pid} is already rank {rank} of group {group}"))
        }
    }

    pub fn report(&mut self, id: WorkerId, report: report::Kind) {
        let Some(member) = self.members.get_mut(&id).filter(|member| !member.failed()) else {
            return;
        };
        match report {
            report::Kind::Stepped(step) if member.status.state == WorkerState::Ready => {
                member.note_load(&step);
                step.outputs.into_iter().for_each(|output| self.hear(id, output));
            }
            report => match member.advance(report, &self.settings) {
                Ok(order) => self.actions.extend(order.map(|order| Action::Order(id, order))),
                Err(reason) => {
                    tracing::error!(worker = id.0, "a worker failed: {reason}");
                    member.fail(reason.clone());
                    self.actions.push(Action::Dismiss(id, reason));
                    self.rescue(id);
                }
            },
        }
        self.place();
    }

    /// The worker's stream has closed.
    pub fn leave(&mut self, id: WorkerId) {
        if self.members.get(&id).is_some_and(|member| !member.failed()) {
            tracing::warn!(worker = id.0, "lost a worker");
            self.members.remove(&id);
            self.rescue(id);
            self.place();
        }
    }

    fn hear(&mut self, worker: WorkerId, output: Output) {
        let id = output.request;
        let request = self.requests.get_mut(&id).filter(|request| request.worker == Some(worker));
        let (Some(request), Some(kind)) = (request, output.kind) else { return };
        let mut emit = |event| self.actions.push(Action::Event(id, event));
        match kind {
            output::Kind::Started(cached_tokens) => request.start(cached_tokens, &mut emit),
            output::Kind::Score(score) => request.score(score.into(), &mut emit),
            output::Kind::Token(token) => request.extend(token.into(), &mut emit),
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
        if let Some(member) = request.worker.and_then(|worker| self.members.get_mut(&worker)) {
            member.status.requests -= 1;
        }
        let outcome = outcome.filter(|_| !request.cancelled);
        tracing::debug!(parent: request.span(), request = id, ?outcome, "a request ended");
        self.actions.extend(outcome.map(|outcome| Action::Event(id, Event::End(outcome))));
    }

    /// Queues a lost worker's requests again, and ends all that no remaining worker could hold.
    fn rescue(&mut self, lost: WorkerId) {
        let context = self.serving().map_or(0, |serving| serving.context);
        let mut stranded = Vec::new();
        for (&id, request) in &mut self.requests {
            if request.worker.is_some_and(|worker| worker != lost) {
                continue;
            }
            let was_placed = request.worker.take().is_some();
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

    /// Hands out the queue, in order, while some worker has room.
    fn place(&mut self) {
        while let Some(&id) = self.queue.first() {
            let request = self.requests.get_mut(&id).expect("a queued request is live");
            let Some(worker) = placement::choose(&mut self.members, request) else { return };
            tracing::debug!(parent: request.span(), request = id, worker = worker.0, "placed");
            self.queue.pop_first();
            let submit = order::Kind::Submit(request.send_to(worker, id));
            self.actions.push(Action::Order(worker, submit));
        }
    }
}
