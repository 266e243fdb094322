//! The ranks that hold one model. They get each order together, and the next only when all have
//! answered, so they cannot be at different stages.
//!
//! No wait is without an end. A setback, a lost rank or a time-out aborts the epoch, which frees
//! every rank that waits for another; whoever still does not answer is the late one.

use std::time::Duration;

use baton_model::Parallelism;
use baton_proto::v1::cluster::{Cause, Nothing, Setback};
use baton_proto::v1::cluster::{answer::Kind as Answer, order::Kind as Order};

use super::placement::Prefixes;
use super::warmup::{Trouble, Warmup};
use super::{Action, Member, Outside, WorkerId};
use crate::{Layout, Progress, WorkerState};

/// How long ranks have to answer once a time-out has aborted their epoch.
const GRACE: Duration = Duration::from_secs(10);

pub struct Group {
    pub layout: Layout,
    pub ranks: Vec<Option<Member>>,
    pub warmup: Warmup,
    /// When the ranks' answers are overdue.
    pub deadline: Option<Duration>,
    /// When the requests that are held must start.
    pub hold_until: Option<Duration>,
    draining: bool,
    /// It has stopped serving, and its ranks have yet to leave the exchange.
    broken: bool,
    aborted: bool,
    timed_out: bool,
    /// The most telling setback among the answers so far.
    trouble: Option<(u32, Setback)>,
}

impl Group {
    pub fn new(layout: Layout) -> Self {
        Self {
            layout,
            ranks: (0..layout.ranks).map(|_| None).collect(),
            warmup: Warmup::default(),
            deadline: None,
            hold_until: None,
            draining: false,
            broken: false,
            aborted: false,
            timed_out: false,
            trouble: None,
        }
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.ranks.iter().flatten()
    }

    /// The ranks that take requests.
    pub fn schedulers(&mut self) -> impl Iterator<Item = &mut Member> {
        let count = if self.layout.parallelism == Parallelism::Data { usize::MAX } else { 1 };
        self.ranks.iter_mut().take(count).flatten()
    }

    /// The ranks that hold part of the cache of a request that is placed on `rank`.
    pub fn holders(&self, rank: u32) -> impl Iterator<Item = &Member> {
        let shared = self.layout.parallelism == Parallelism::Tensor;
        self.members().filter(move |member| shared || member.status.rank == rank)
    }

    /// Empty if its workers know it by its number.
    pub fn name(&self) -> &str {
        self.members().find_map(|member| member.status.group_name.as_deref()).unwrap_or_default()
    }

    pub fn is_serving(&self) -> bool {
        self.warmup.served.is_some()
    }

    /// The longest sequence that it takes, if it takes any.
    pub fn context(&self) -> Option<u32> {
        self.warmup.served.filter(|_| !self.draining).map(|limits| limits.context)
    }

    /// Takes no more requests until it has stopped and formed again.
    pub fn drain(&mut self) {
        self.draining = self.is_serving();
        for member in self.ranks.iter_mut().flatten().filter(|_| self.draining) {
            member.status.state = WorkerState::Draining;
        }
    }

    /// Takes a rank's answer. False if none was due.
    pub fn hear(&mut self, rank: u32, answer: Answer, outside: &mut Outside) -> bool {
        let Some(member) = &mut self.ranks[rank as usize] else { return false };
        if !member.has_loaded() {
            member.status.state = WorkerState::Warming;
            member.status.progress = Progress::default();
            return true;
        } else if !std::mem::take(&mut member.owes) {
            return false;
        }
        match &answer {
            Answer::Profile(profile) => member.status.device.clone_from(&profile.device),
            Answer::Reserved(reserved) => member.cache = reserved.cache.clone().unwrap_or_default(),
            _ => {}
        }
        let Answer::Setback(setback) = answer else {
            member.answer = Some(answer);
            return true;
        };
        let tells_more = |(_, known): &(u32, Setback)| {
            known.cause() == Cause::Aborted && (self.timed_out || setback.cause() != Cause::Aborted)
        };
        if self.trouble.as_ref().is_none_or(tells_more) {
            self.trouble = Some((rank, setback));
        }
        self.abort(outside);
        true
    }

    /// Takes a rank out, which stops the group.
    pub fn remove(&mut self, rank: u32, outside: &mut Outside) -> Option<Member> {
        let member = self.ranks[rank as usize].take()?;
        self.stop(outside);
        Some(member)
    }

    /// Stops serving, and forms again when it has every rank. Its requests are the caller's to move.
    pub fn stop(&mut self, outside: &mut Outside) {
        (self.broken, self.draining, self.warmup.served, self.hold_until) =
            (true, false, None, None);
        for other in self.ranks.iter_mut().flatten().filter(|other| other.has_loaded()) {
            other.status.state = WorkerState::Warming;
            other.vacate();
        }
        self.abort(outside);
    }

    /// Once the deadline has passed, gives the ranks that are to blame, each with the reason.
    pub fn overdue(&mut self, outside: &mut Outside) -> Vec<(WorkerId, String)> {
        let limit = outside.settings.warmup_timeout;
        if self.deadline.is_none_or(|deadline| deadline > outside.now) {
            return Vec::new();
        } else if !std::mem::replace(&mut self.timed_out, true) {
            self.abort(outside);
            self.deadline = Some(outside.now + GRACE.min(limit));
            return Vec::new();
        }
        let doing = self.warmup.doing();
        let blame = |late: &Member| {
            let rank = late.status.rank;
            (late.id(), format!("rank {rank} did not finish {doing} within {limit:?}"))
        };
        self.members().filter(|member| member.owes).map(blame).collect()
    }

    /// Gives the next order if it is due, or the reason why the group can never serve.
    pub fn advance(&mut self, outside: &mut Outside) -> Result<(), String> {
        if self.members().any(|member| member.owes) {
            return Ok(());
        }
        let members = self.ranks.iter_mut().flatten();
        let answers = members.filter_map(|member| member.answer.take()).collect();
        let (trouble, timed_out) = (self.trouble.take(), std::mem::take(&mut self.timed_out));
        (self.deadline, self.aborted) = (None, false);
        if self.broken {
            if let Some(order) = self.warmup.regroup() {
                self.order(order, outside);
                return self.advance(outside);
            }
            self.broken = false;
        }
        let loaded = self.members().filter(|member| member.has_loaded()).count();
        let order = match trouble {
            _ if loaded < self.ranks.len() => return Ok(()),
            Some((rank, setback)) if !self.warmup.is_gathering() => {
                self.warmup.retreat(Trouble { rank, setback, timed_out })?
            }
            _ => self.warmup.advance(answers, &outside.settings)?,
        };
        self.order(order, outside);
        Ok(())
    }

    fn abort(&mut self, outside: &mut Outside) {
        if self.members().any(|member| member.owes) && !std::mem::replace(&mut self.aborted, true) {
            let abort = |member: &Member| Action::Order(member.id(), Order::Abort(Nothing {}));
            outside.actions.extend(self.members().map(abort));
            self.deadline.get_or_insert(outside.now + outside.settings.warmup_timeout);
        }
    }

    fn order(&mut self, mut order: Order, outside: &mut Outside) {
        self.deadline = Some(outside.now + outside.settings.warmup_timeout);
        match &mut order {
            Order::Connect(connect) => {
                outside.epochs += 1;
                connect.epoch = outside.epochs;
                connect.addresses = self.members().map(|member| member.address.clone()).collect();
            }
            Order::Serve(_) => self.deadline = None,
            _ => {}
        }
        let count = if let Order::Tune(_) = order { 1 } else { usize::MAX };
        for member in self.ranks.iter_mut().flatten().filter(|m| m.has_loaded()).take(count) {
            member.owes = true;
            show(member, &order, &self.warmup);
            outside.actions.push(Action::Order(member.id(), order.clone()));
        }
    }
}

/// Brings a rank's status up to the order that it is given.
fn show(member: &mut Member, order: &Order, warmup: &Warmup) {
    let status = &mut member.status;
    status.progress = warmup.shapes.progress();
    match order {
        Order::Connect(connect) => status.epoch = connect.epoch,
        Order::Serve(serve) => {
            status.strategy = warmup.strategies.current().map(Into::into);
            if let (false, Some(limits)) = (serve.resume, serve.limits) {
                let by = status.strategy.as_ref().map_or(String::new(), |by| format!(" by {by}"));
                tracing::info!(rank = status.rank, "ready on {}{by}", status.device);
                status.state = WorkerState::Ready;
                (status.total_pages, status.total_rows) = (limits.pages, limits.rows);
                member.prefixes =
                    Prefixes::new(limits.pages as usize * warmup.page_tokens as usize);
                member.vacate();
            }
        }
        _ => {}
    }
}
