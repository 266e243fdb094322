//! The cluster as it is shown. No decision of the coordinator depends on any of this.

use std::sync::Arc;

use baton_model::Role;
use baton_proto::v1::cluster::ExpertTokens;

use super::{Cluster, Group};
use crate::{CoordinatorStatus, Handoffs, Serving, Status};

impl Cluster {
    pub fn status(&self) -> Status {
        let leader = self.standby.as_ref().and_then(|standby| standby.leader.as_ref());
        let coordinator = CoordinatorStatus {
            leads: self.leads(),
            follows: leader.is_some(),
            admits: self.admitted_context(),
            requests: self.requests.len(),
        };
        if let Some(leader) = leader {
            return Status { coordinator, ..leader.clone() };
        }
        let live = self.groups.values().flat_map(Group::members).map(|member| &member.status);
        let mut workers: Vec<_> = live.chain(self.failed.values()).cloned().collect();
        workers.sort_unstable_by_key(|worker| worker.id);
        Status {
            model: self.outside.settings.model.clone(),
            serving: self.context().map(|context| Serving { context }),
            queued: self.queue.len(),
            replays: self.replays,
            workers,
            handoffs: Handoffs { waiting: self.waiting().count(), ..self.handoff_counts },
            links: self.pairings.status(),
            coordinator,
            expert_tokens: self.expert_tokens.clone(),
        }
    }

    /// A prefill group is of use once it is paired. A generation group can do without, but does not
    /// count while there are prefill groups and it is paired with none.
    pub(super) fn note_routes(&mut self) {
        let open = |role| {
            let groups = self.groups.iter().filter(move |(id, _)| id.role == role);
            groups.filter(|(_, group)| group.context().is_some()).map(|(&id, _)| id)
        };
        let has_source = |to| open(Role::Prefill).any(|from| self.pairings.is_up(from, to));
        let alone = open(Role::Prefill).next().is_none();
        let routable: Vec<_> = open(Role::Both)
            .chain(open(Role::Prefill).filter(|&from| self.partners(from, 0).next().is_some()))
            .chain(open(Role::Generation).filter(|&to| alone || has_source(to)))
            .collect();
        for (id, group) in &mut self.groups {
            let routable = routable.contains(id);
            group.ranks.iter_mut().flatten().for_each(|member| member.status.routable = routable);
        }
    }

    pub(super) fn count_experts(&mut self, ExpertTokens { experts, tokens }: ExpertTokens) {
        let (totals, layers) =
            (Arc::make_mut(&mut self.expert_tokens), tokens.chunks(experts.max(1) as usize));
        totals.resize(layers.len(), Vec::new());
        for (totals, counts) in totals.iter_mut().zip(layers) {
            totals.resize(counts.len(), 0);
            totals.iter_mut().zip(counts).for_each(|(total, &count)| *total += u64::from(count));
        }
    }
}
