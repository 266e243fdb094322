//! Workers joining, answering and leaving. A group exists while it has a live rank, and so keeps
//! its plan and what it has learnt for a replacement.

use baton_model::Parallelism;
use baton_proto::CLUSTER_PROTOCOL;
use baton_proto::v1::cluster::{Answer, Hello, LoadModel, Stepped, answer, order, report};

use super::{Action, Cluster, Group, GroupId, Member, Seat, WorkerId};
use crate::{Progress, WorkerState};

impl Cluster {
    pub fn join(&mut self, id: WorkerId, hello: Hello) {
        let Hello { group, rank, .. } = hello;
        let seat = match self.seat_for(&hello) {
            Ok(seat) => seat,
            Err(reason) => {
                tracing::warn!(group, rank, "refused a worker: {reason}");
                return self.outside.actions.push(Action::Dismiss(id, reason));
            }
        };
        tracing::debug!(worker = id.0, group, rank, pid = hello.pid, "a worker joined");
        self.failed.remove(&seat);
        self.seats.insert(id, seat);
        let settings = &self.outside.settings;
        let layout = settings.layout_of(seat.group.role);
        let group = self.groups.entry(seat.group).or_insert_with(|| Group::new(layout));
        group.ranks[rank as usize] = Some(Member::new(id, seat, hello));
        let load = LoadModel {
            source: settings.source.clone(),
            ranks: group.layout.ranks,
            tensor_parallel: group.layout.parallelism == Parallelism::Tensor,
            patience_ms: settings.worker_timeout.as_millis() as u64,
        };
        self.outside.actions.push(Action::Order(id, order::Kind::LoadModel(load)));
    }

    fn seat_for(&mut self, hello: &Hello) -> Result<Seat, String> {
        let &Hello { protocol, ref role, group, rank, .. } = hello;
        if protocol != CLUSTER_PROTOCOL {
            return Err(format!(
                "it speaks protocol {protocol}, the coordinator {CLUSTER_PROTOCOL}"
            ));
        }
        let role = role.parse().map_err(|reason| format!("role {reason}"))?;
        let ranks = self.outside.settings.layout_of(role).ranks;
        if rank >= ranks {
            return Err(format!("there is no rank {rank}: a group's last is rank {}", ranks - 1));
        }
        let seat = Seat { group: GroupId { role, number: group }, rank };
        match self.member(seat).map(|member| member.status.pid) {
            Some(pid) => Err(format!("process {pid} is already rank {rank} of group {group}")),
            None => Ok(seat),
        }
    }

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
            report::Kind::Paired(paired) => self.pairings.hear(seat, paired),
            report::Kind::Pulled(pulled) => self.pulled(seat, pulled),
            report::Kind::Heartbeat(_) => {}
            report::Kind::Hello(_) => self.fail(vec![(id, "it said hello twice".into())]),
            report::Kind::Failed(reason) => self.fail(vec![(id, reason)]),
        }
        self.place();
    }

    /// Ranks share steps and groups share requests, so all must hold one checkpoint. Another is taken
    /// only when no worker and no request is left of the last.
    fn admit_checkpoint(&mut self, seat: Seat, digest: &str) -> Result<(), String> {
        let mut members = self.groups.values().flat_map(Group::members);
        if !members.any(Member::has_loaded) && self.requests.is_empty() {
            self.checkpoint = digest.into();
        }
        if self.checkpoint == digest {
            return Ok(());
        }
        let (source, held) = (&self.outside.settings.source, &self.checkpoint);
        Err(format!(
            "rank {} of group {} found checkpoint {digest} at {source}, but the cluster holds \
             {held}; give every worker the same files",
            seat.rank, seat.group.number
        ))
    }

    /// The worker's stream has closed.
    pub fn leave(&mut self, id: WorkerId) {
        if let Some(Seat { group, rank }) = self.unseat(id).map(|member| member.seat()) {
            tracing::warn!(worker = id.0, group = group.number, rank, "lost a worker");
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

    fn unseat(&mut self, id: WorkerId) -> Option<Member> {
        let (seat, context) = (self.seats.remove(&id)?, self.context());
        let group = self.groups.get_mut(&seat.group)?;
        let member = group.remove(seat.rank, &mut self.outside);
        if group.members().next().is_none() {
            self.groups.remove(&seat.group);
        }
        self.pairings.part(seat.group, &mut self.outside);
        self.rescue_handoffs(seat.group);
        self.rescue(seat.group, context);
        member
    }

    fn advance(&mut self, id: GroupId) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        let span = tracing::warn_span!("warmup", group = id.number);
        if let Err(reason) = span.in_scope(|| group.advance(&mut self.outside)) {
            let all = group.members().map(|member| (member.id(), reason.clone())).collect();
            self.fail(all);
        }
        self.pairings.complete(&self.groups, &mut self.outside);
    }

    fn stepped(&mut self, seat: Seat, step: Stepped) {
        let group = self.groups.get_mut(&seat.group).expect("a seat is in a group");
        if group.context().is_none() {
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
        step.outputs.into_iter().for_each(|output| self.hear(seat, output));
        if self.requests.len() < live || !self.handoffs.is_empty() || self.on_trial.is_some() {
            self.place();
        }
    }
}
