//! Which seat a worker gets. One that an earlier coordinator set up keeps its layout and its limits,
//! so groups that differ in those serve side by side while a cluster is rolled.

use baton_model::Parallelism;
use baton_proto::CLUSTER_PROTOCOL;
use baton_proto::v1::cluster::{Hello, LoadModel, order};

use super::{Action, Cluster, Group, GroupId, Member, Seat, WorkerId};
use crate::Layout;

impl Cluster {
    pub fn join(&mut self, id: WorkerId, hello: Hello) {
        self.forget_earlier_stream(&hello);
        let (seat, layout) = match self.seat_for(&hello) {
            Ok(found) => found,
            Err(reason) => {
                tracing::warn!(hello.role, hello.group, hello.rank, "refused a worker: {reason}");
                return self.outside.actions.push(Action::Dismiss(id, reason));
            }
        };
        let Seat { group: GroupId { role, number }, rank } = seat;
        let pid = hello.pid;
        tracing::debug!(worker = id.0, %role, group = number, rank, pid, "a worker joined");
        self.failed.remove(&seat);
        self.seats.insert(id, seat);
        let group = self.groups.entry(seat.group).or_insert_with(|| Group::new(layout));
        let reserved = hello.held.as_ref().and_then(|held| held.reserved);
        group.warmup.reserved = group.warmup.reserved.or(reserved.map(Into::into));
        group.ranks[rank as usize] = Some(Member::new(id, seat, hello));
        let load = LoadModel {
            source: self.outside.settings.source.clone(),
            ranks: layout.ranks,
            tensor_parallel: layout.parallelism == Parallelism::Tensor,
            patience_ms: self.outside.settings.worker_timeout.as_millis() as u64,
        };
        self.outside.actions.push(Action::Order(id, order::Kind::LoadModel(load)));
    }

    /// A worker may give its stream up, and call again, before the coordinator has noticed. If the
    /// calls arrive out of order, the worker only has to call once more.
    fn forget_earlier_stream(&mut self, hello: &Hello) {
        let same = Hello { held: None, ..hello.clone() };
        let is_it = |member: &&Member| member.hello == same;
        let earlier = self.groups.values().flat_map(Group::members).find(is_it).map(Member::id);
        if let Some(id) = earlier {
            self.outside.actions.push(Action::Close(id));
            self.leave(id);
        }
    }

    fn seat_for(&self, hello: &Hello) -> Result<(Seat, Layout), String> {
        let &Hello { protocol, ref role, rank, ref group_name, .. } = hello;
        if protocol != CLUSTER_PROTOCOL {
            return Err(format!(
                "it speaks protocol {protocol}, the coordinator {CLUSTER_PROTOCOL}"
            ));
        }
        let role = role.parse().map_err(|reason| format!("role {reason}"))?;
        let id = match group_name.is_empty() {
            true => GroupId { role, number: hello.group },
            false => self.number_of(GroupId { role, number: 0 }, group_name),
        };
        let group = self.groups.get(&id);
        let held = hello.held.as_ref();
        let own = held.and_then(|held| held.model.as_ref()).map(|model| Layout {
            ranks: model.ranks,
            parallelism: if model.tensor_parallel {
                Parallelism::Tensor
            } else {
                Parallelism::Data
            },
        });
        let layout = group.map(|group| group.layout).or(own);
        let layout = layout.unwrap_or(self.outside.settings.layout_of(role));
        if rank >= layout.ranks {
            let last = layout.ranks.saturating_sub(1);
            return Err(format!("there is no rank {rank}: a group's last is rank {last}"));
        }
        if let Some(group) = group {
            let limits = held.and_then(|held| held.reserved).zip(group.warmup.reserved);
            if let Some(member) = &group.ranks[rank as usize] {
                let pid = member.status.pid;
                return Err(format!("process {pid} is already rank {rank} of {id}"));
            } else if group.name() != group_name {
                return Err(format!("{id} is the one named `{}`", group.name()));
            } else if own.is_some_and(|own| own != layout)
                || limits.is_some_and(|(own, planned)| planned != own.into())
            {
                return Err(format!("it was set up otherwise than the rest of {id}"));
            }
        }
        Ok((Seat { group: id, rank }, layout))
    }

    /// The group of `first`'s role that has this name, or else the lowest that is free.
    fn number_of(&self, first: GroupId, name: &str) -> GroupId {
        let mut groups = self.groups.iter();
        let named = groups.find(|(id, group)| id.role == first.role && group.name() == name);
        let mut ids = (0..).map(|number| GroupId { number, ..first });
        let free = || ids.find(|id| !self.groups.contains_key(id));
        named.map(|(&id, _)| id).or_else(free).expect("some number is free")
    }
}
