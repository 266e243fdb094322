//! Which prefill groups may hand off to which generation groups. Two groups are paired as soon as
//! both serve, and take requests only while every link between their workers is up.

use std::collections::BTreeMap;

use baton_model::{Parallelism, Role, Transport};
use baton_proto::v1::cluster::{Cache, Heads, Paired, Peer, Pulled, order, paired::State};

use super::{Action, Group, GroupId, Member, Outside, Seat, WorkerId};
use crate::LinkStatus;

struct Link {
    sender: Seat,
    receiver: Seat,
    /// The sender's.
    incarnation: u64,
    /// If not, it is there only to check leases.
    carries_heads: bool,
    status: LinkStatus,
}

/// By prefill group and generation group.
#[derive(Default)]
pub struct Pairings(BTreeMap<(GroupId, GroupId), Vec<Link>>);

impl Pairings {
    /// Pairs the groups that serve and have not met.
    pub fn complete(&mut self, groups: &BTreeMap<GroupId, Group>, outside: &mut Outside) {
        let serving = |role| {
            groups.iter().filter(move |(id, group)| id.role == role && group.context().is_some())
        };
        for (&from, source) in serving(Role::Prefill) {
            for (&to, target) in serving(Role::Generation) {
                self.0.entry((from, to)).or_insert_with(|| pair(source, target, outside));
            }
        }
    }

    /// Drops the links of a group that has stopped serving.
    pub fn part(&mut self, lost: GroupId, outside: &mut Outside) {
        let parted = self.0.extract_if(.., |&(from, to), _| from == lost || to == lost);
        let unpair = |link: Link| {
            Action::Order(WorkerId(link.status.to), order::Kind::Unpair(link.incarnation))
        };
        outside.actions.extend(parted.flat_map(|(_, links)| links).map(unpair));
    }

    pub fn hear(&mut self, receiver: Seat, paired: Paired) {
        let Some(status) = self.find(receiver, paired.incarnation) else { return };
        let (from, to) = (status.from, status.to);
        status.transport = None;
        match paired.state {
            Some(State::Transport(transport)) => {
                tracing::info!("worker {to} pulls from worker {from} by {transport}");
                status.transport = Some(transport);
            }
            Some(State::Error(error)) => {
                tracing::error!("workers {from} and {to} cannot pair: {error}");
                status.error = Some(error);
            }
            None => tracing::warn!("the link from worker {from} to worker {to} broke"),
        }
    }

    pub fn count(&mut self, receiver: Seat, pulled: &Pulled) {
        for copied in &pulled.copies {
            let Some(status) = self.find(receiver, copied.sender) else { continue };
            status.pulls += 1;
            status.bytes += copied.bytes;
            status.copy_micros += copied.micros;
            status.pull_micros += pulled.micros;
        }
    }

    pub fn is_up(&self, from: GroupId, to: GroupId) -> bool {
        self.0
            .get(&(from, to))
            .is_some_and(|links| links.iter().all(|link| link.status.transport.is_some()))
    }

    /// The incarnations from which `receiver` pulls a request that is placed on `source`.
    pub fn senders(&self, group: &Group, source: Seat, receiver: Seat) -> Vec<u64> {
        let holds = |link: &Link| group.holders(source.rank).any(|rank| rank.seat() == link.sender);
        let links = self.0.get(&(source.group, receiver.group)).into_iter().flatten();
        let links =
            links.filter(|link| link.receiver == receiver && link.carries_heads && holds(link));
        links.map(|link| link.incarnation).collect()
    }

    pub fn status(&self) -> Vec<LinkStatus> {
        let shown = self
            .0
            .values()
            .flatten()
            .filter(|link| link.carries_heads || link.status.transport.is_none());
        shown.map(|link| link.status.clone()).collect()
    }

    fn find(&mut self, receiver: Seat, incarnation: u64) -> Option<&mut LinkStatus> {
        let mut links = self.0.values_mut().flatten();
        Some(
            &mut links
                .find(|link| (link.receiver, link.incarnation) == (receiver, incarnation))?
                .status,
        )
    }
}

fn pair(source: &Group, target: &Group, outside: &mut Outside) -> Vec<Link> {
    let ends = || {
        target
            .members()
            .flat_map(|to| shares(source, to).map(move |(from, heads)| (from, to, heads)))
    };
    let error = ends().find_map(|(from, to, _)| difference(&from.cache, &to.cache));
    let link = |(from, to, heads): (&Member, &Member, [Heads; 2])| {
        let (incarnation, carries_heads) = (from.cache.incarnation, any(&heads));
        let forced = if carries_heads { outside.settings.transport } else { Some(Transport::Grpc) };
        let transports =
            Transport::ALL.into_iter().filter(|&one| forced.is_none_or(|set| set == one));
        let peer = Peer {
            incarnation,
            address: from.address.clone(),
            transports: transports.map(|transport| transport.to_string()).collect(),
            heads: Some(heads[0]),
            state_heads: Some(heads[1]),
            patience_ms: outside.settings.transfer_timeout.as_millis() as u64,
        };
        let status = LinkStatus {
            from: from.status.id,
            to: to.status.id,
            error: error.clone(),
            ..LinkStatus::default()
        };
        match &error {
            Some(error) => {
                tracing::error!("workers {} and {} cannot pair: {error}", status.from, status.to)
            }
            None => outside.actions.push(Action::Order(to.id(), order::Kind::Pair(peer))),
        }
        Link { sender: from.seat(), receiver: to.seat(), incarnation, carries_heads, status }
    };
    ends().map(link).collect()
}

/// The ranks that `receiver` needs, each with the heads of pages and of states to pull from it. Of
/// tensor-parallel ranks, the first to hold a head gives it, and rank 0 is always needed, as it holds
/// the leases.
fn shares<'a>(
    source: &'a Group,
    receiver: &Member,
) -> impl Iterator<Item = (&'a Member, [Heads; 2])> {
    let held = |cache: &Cache| {
        [cache.heads, cache.state.as_ref().and_then(|state| state.heads)]
            .map(Option::unwrap_or_default)
    };
    let mut wanted = held(&receiver.cache);
    source.members().filter_map(move |sender| {
        let mut heads = held(&sender.cache);
        for (heads, wanted) in heads.iter_mut().zip(&mut wanted) {
            *heads = Heads { start: wanted.start, end: heads.end.clamp(wanted.start, wanted.end) };
            if source.layout.parallelism == Parallelism::Tensor {
                wanted.start = heads.end;
            }
        }
        (any(&heads) || sender.status.rank == 0).then_some((sender, heads))
    })
}

fn any(heads: &[Heads]) -> bool {
    heads.iter().any(|heads| heads.start < heads.end)
}

/// The first respect in which a prefill worker's cache is of no use to a generation worker.
fn difference(from: &Cache, to: &Cache) -> Option<String> {
    let fields = |cache: &Cache| {
        let state = cache.state.clone().unwrap_or_default();
        [
            ("cache format", cache.format.clone()),
            ("tokens a page", cache.page_tokens.to_string()),
            ("bytes a head", cache.head_bytes.to_string()),
            ("state format", state.format),
            ("bytes a head of state", state.head_bytes.to_string()),
        ]
    };
    let ((name, from), (_, to)) =
        fields(from).into_iter().zip(fields(to)).find(|(from, to)| from != to)?;
    Some(format!("they differ in {name}: {from} for prefill, {to} for generation"))
}
