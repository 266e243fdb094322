//! Workers answering and leaving. A group exists while it has a live rank, and so keeps
//! its plan and what it has learnt for a replacement.

use baton_model::{Parallelism, Role};
use baton_proto::v1::cluster::{Answer, Stepped, answer, report};

use super::{Action, Cluster, Group, GroupId, LEADER, Member, Seat, WorkerId};
use crate::{Office, Progress, WorkerState};

impl Cluster {
    pub fn report(&mut self, id: WorkerId, report: report::Kind) {
        let Some(&seat) = self.seats.get(&id) else { return };
        if let report::Kind::Answer(Answer { kind: Some(answer::Kind::Loaded(digest)) }) = &report
            && let Err(reason) = self.admit_checkpoint(seat, digest)
        {
            self.fail(vec![(id, reason)]);
            return self.place();
        }
        let group = self.groups.get_mut(&seat.group).expect("a seat is in a group");
        match report {
            report::Kind::Stepped(step) => return self.stepped(seat, step),
            report::Kind::Loading(progress) => {
                let member = self.member(seat).expect("the seat is taken");
                member.status.progress = Progress { done: progress.done, total: progress.total };
            }
            report::Kind::Answer(answer) => {
                match answer.kind.is_some_and(|kind| group.hear(seat.rank, kind, &mut self.outside))
                {
                    true => self.advance(seat.group),
                    false => self.fail(vec![(id, "it answered out of turn".into())]),
                }
            }
            report::Kind::Paired(paired) => {
                self.pairings.hear(seat, paired);
                self.note_routes();
            }
            report::Kind::Pulled(pulled) => self.pulled(seat, pulled),
            report::Kind::Heartbeat(_) => {}
            report::Kind::Draining(_) => self.drain(id, seat),
            report::Kind::Stalled(reason) => self.stalled(seat, &reason),
            report::Kind::ExpertTokens(counts) => {
                let alike = group.layout.parallelism == Parallelism::Tensor && seat.rank > 0;
                return if !alike {
                    self.count_experts(counts)
                };
            }
            report::Kind::Hello(_) => self.fail(vec![(id, "it said hello twice".into())]),
            report::Kind::Failed(reason) => self.fail(vec![(id, reason)]),
        }
        self.place();
    }

    /// Ranks share steps and groups share requests, so all must hold one checkpoint. Another is taken
    /// only when no worker and no request is left of the last.
    fn admit_checkpoint(&mut self, seat: Seat, digest: &str) -> Result<(), String> {
        let mut members = self.groups.values().flat_map(Group::members);
        let is_free = self.requests.is_empty() || self.checkpoint.is_empty();
        if is_free && !members.any(Member::has_loaded) {
            self.checkpoint = digest.into();
        }
        if self.checkpoint == digest {
            return Ok(());
        }
        let (source, held) = (&self.outside.settings.source, &self.checkpoint);
        Err(format!(
            "rank {} of {} found checkpoint {digest} at {source}, but the cluster holds {held}; \
             give every worker the same files",
            seat.rank, seat.group
        ))
    }

    /// The worker's stream has closed.
    pub fn leave(&mut self, id: WorkerId) {
        if id == LEADER && !self.leads() {
            self.appoint(&Office::Standby { leader: None });
        } else if let Some(Seat { group, rank }) = self.unseat(id).map(|member| member.seat()) {
            let GroupId { role, number } = group;
            tracing::warn!(worker = id.0, %role, group = number, rank, "lost a worker");
            self.advance(group);
            self.place();
        }
    }

    /// Dismisses workers of one group. Each shows its reason until another takes its place.
    pub(super) fn fail(&mut self, workers: Vec<(WorkerId, String)>) {
        let mut group = None;
        for (id, reason) in workers {
            let Some(mut member) = self.unseat(id) else { continue };
            tracing::error!(worker = id.0, "a worker failed: {reason}");
            member.vacate();
            (member.status.state, member.status.error) =
                (WorkerState::Failed, Some(reason.clone()));
            group = Some(member.seat().group);
            self.failed.insert(member.seat(), member.status);
            self.outside.actions.push(Action::Dismiss(id, reason));
        }
        group.into_iter().for_each(|group| self.advance(group));
    }

    pub(super) fn unseat(&mut self, id: WorkerId) -> Option<Member> {
        let seat = self.seats.remove(&id)?;
        let context = self.context_with(seat.group);
        self.leaving.remove(&id);
        let group = self.groups.get_mut(&seat.group)?;
        let member = group.remove(seat.rank, &mut self.outside);
        if group.members().next().is_none() {
            self.groups.remove(&seat.group);
        }
        self.rescue(seat.group, context);
        member
    }

    /// The group has lost no rank that is known of, but its requests must not wait to learn which.
    fn stalled(&mut self, Seat { group: id, rank }: Seat, reason: &str) {
        let context = self.context_with(id);
        let Some(group) = self.groups.get_mut(&id).filter(|it| it.is_serving()) else { return };
        tracing::warn!(role = %id.role, group = id.number, rank, "a group has stalled: {reason}");
        group.stop(&mut self.outside);
        self.rescue(id, context);
        self.advance(id);
    }

    /// The cluster's context, counting a group even if it drains.
    fn context_with(&self, id: GroupId) -> Option<u32> {
        let served = self.groups.get(&id).and_then(|group| group.warmup.served);
        self.context().max(served.filter(|_| id.role != Role::Prefill).map(|it| it.context))
    }

    pub(super) fn advance(&mut self, id: GroupId) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        let span = tracing::warn_span!("warmup", role = %id.role, group = id.number);
        if let Err(reason) = span.in_scope(|| group.advance(&mut self.outside)) {
            let all = group.members().map(|member| (member.id(), reason.clone())).collect();
            self.fail(all);
        }
        self.pairings.complete(&self.groups, &mut self.outside);
        self.note_routes();
    }

    fn stepped(&mut self, seat: Seat, step: Stepped) {
        let group = self.groups.get_mut(&seat.group).expect("a seat is in a group");
        if !group.is_serving() {
            return;
        }
        if !step.outputs.is_empty() {
            group.warmup.interruptions = 0;
        }
        let rank = seat.rank as usize;
        if let Some(member) = &mut group.ranks[rank] {
            member.status.preemptions = step.preemptions;
        }
        let alike = match group.layout.parallelism {
            Parallelism::Data => &mut group.ranks[rank..=rank],
            Parallelism::Tensor => &mut group.ranks[..],
        };
        alike.iter_mut().flatten().for_each(|member| member.note_load(&step));
        let live = self.requests.len();
        step.outputs.into_iter().for_each(|output| self.hear(Some(seat), output));
        let waits =
            !self.handoffs.is_empty() || self.on_trial.is_some() || !self.leaving.is_empty();
        if self.requests.len() < live || waits {
            self.place();
        }
    }
}
