//! Workers joining, answering and leaving. A group exists while it has a live rank, and so keeps
//! its plan and what it has learnt for a replacement.

use baton_model::Parallelism;
use baton_proto::CLUSTER_PROTOCOL;
use baton_proto::v1::cluster::{Hello, LoadModel, Stepped, order, report};

use super::{Action, Cluster, Group, Member, Seat, WorkerId};
use crate::{Progress, WorkerState, WorkerStatus};

impl Cluster {
    pub fn join(&mut self, id: WorkerId, hello: Hello) {
        let Hello { group, rank, .. } = hello;
        if let Some(reason) = self.objection(&hello) {
            tracing::warn!(group, rank, "refused a worker: {reason}");
            return self.outside.actions.push(Action::Dismiss(id, reason));
        }
        tracing::debug!(worker = id.0, group, rank, pid = hello.pid, "a worker joined");
        self.failed.remove(&Seat { group, rank });
        self.seats.insert(id, Seat { group, rank });
        let settings = &self.outside.settings;
        let group = self.groups.entry(group).or_insert_with(|| Group::new(settings.layout));
        group.ranks[rank as usize] = Some(Member::new(id, hello));
        let load = LoadModel {
            source: settings.source.clone(),
            ranks: group.layout.ranks,
            tensor_parallel: group.layout.parallelism == Parallelism::Tensor,
        };
        self.outside.actions.push(Action::Order(id, order::Kind::LoadModel(load)));
    }

    fn objection(&mut self, hello: &Hello) -> Option<String> {
        let &Hello { protocol, ref role, group, rank, .. } = hello;
        let ranks = self.outside.settings.layout.ranks;
        if protocol != CLUSTER_PROTOCOL {
            Some(format!("it speaks protocol {protocol}, the coordinator {CLUSTER_PROTOCOL}"))
        } else if role != "both" {
            Some(format!("role `{role}` is not supported; use `both`"))
        } else if rank >= ranks {
            Some(format!("there is no rank {rank}: a group's last is rank {}", ranks - 1))
        } else {
            let pid = self.member(Seat { group, rank })?.status.pid;
            Some(format!("process {pid} is already rank {rank} of group {group}"))
        }
    }

    pub fn report(&mut self, id: WorkerId, report: report::Kind) {
        let Some(&seat) = self.seats.get(&id) else { return };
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
            report::Kind::Hello(_) => self.fail(vec![(id, "it said hello twice".into())]),
            report::Kind::Failed(reason) => self.fail(vec![(id, reason)]),
        }
        self.place();
    }

    /// The worker's stream has closed.
    pub fn leave(&mut self, id: WorkerId) {
        if let Some(Member { status: WorkerStatus { group, rank, .. }, .. }) = self.unseat(id) {
            tracing::warn!(worker = id.0, group, rank, "lost a worker");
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
            group = Some(member.status.group);
            self.failed.insert(member.seat(), member.status);
            self.outside.actions.push(Action::Dismiss(id, reason));
        }
        group.into_iter().for_each(|group| self.advance(group));
    }

    fn unseat(&mut self, id: WorkerId) -> Option<Member> {
        let seat = self.seats.remove(&id)?;
        let group = self.groups.get_mut(&seat.group)?;
        let member = group.remove(seat.rank, &mut self.outside);
        if group.members().next().is_none() {
            self.groups.remove(&seat.group);
        }
        self.rescue(seat.group);
        member
    }

    fn advance(&mut self, number: u32) {
        let Some(group) = self.groups.get_mut(&number) else { return };
        let span = tracing::warn_span!("warmup", group = number);
        if let Err(reason) = span.in_scope(|| group.advance(&mut self.outside)) {
            let all = group.members().map(|member| (member.id(), reason.clone())).collect();
            self.fail(all);
        }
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
        let alike = match group.layout.parallelism {
            Parallelism::Data => &mut group.ranks[rank..=rank],
            Parallelism::Tensor => &mut group.ranks[..],
        };
        alike.iter_mut().flatten().for_each(|member| member.note_load(&step));
        let live = self.requests.len();
        step.outputs.into_iter().for_each(|output| self.hear(seat, output));
        if self.requests.len() < live {
            self.place();
        }
    }
}
