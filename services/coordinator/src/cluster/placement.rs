//! Which rank gets a request: of those with a free row, the one for which its load and the uncached
//! part of the prompt together cost least. A generation rank that lacks little of the prompt comes
//! before all others, and otherwise takes only what no prefill group can.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use baton_model::Role;
use baton_proto::v1::cluster::order;

use super::{Action, Cluster, Group, GroupId, Handoff, Member, Outside, RequestId};

/// Tokens in the blocks by which prefixes are remembered.
const BLOCK: usize = 32;

/// A request that a worker already has weighs as much as prefilling this many tokens.
const REQUEST_TOKENS: usize = 256;

impl Cluster {
    /// Finds room for hand-offs and then for the queue, each in order, and sends what should start.
    pub(super) fn place(&mut self) {
        self.let_go();
        self.seek_targets();
        self.note_recovery();
        if !self.leads() {
            return self.forward();
        }
        while let Some(id) = self.next_in_line()
            && self.hold(id).is_some()
        {
            self.queue.remove(&id);
            if self.requests[&id].is_suspect() {
                self.on_trial = Some(id);
            }
        }
        let Outside { settings, now, actions, .. } = &mut self.outside;
        for (GroupId { role, .. }, group) in &mut self.groups {
            // A prefill group has no streams to stall.
            let hold = if *role == Role::Prefill { Duration::ZERO } else { settings.prefill_hold };
            for (worker, id) in group.release(*now, hold) {
                let request = self.requests.get_mut(&id).expect("a held request is live");
                tracing::debug!(parent: request.span(), request = id, worker = worker.0, "placed");
                let submit = request.submit(id, self.handoffs.contains_key(&id));
                actions.push(Action::Order(worker, order::Kind::Submit(submit)));
            }
        }
    }

    /// Picks a rank, and has it hold the request.
    fn hold(&mut self, id: RequestId) -> Option<()> {
        let (handoffs_wait, request) = (self.waiting().next().is_some(), &self.requests[&id]);
        let (length, tokens) = (request.length(), request.tokens().len());
        let able = |(&id, group): (&GroupId, &Group)| {
            let fits = id.role == Role::Prefill && group.context() > Some(tokens as u32);
            (fits && !request.stays_local && self.partners(id, length).next().is_some())
                .then_some(id)
        };
        let sources: Vec<_> = self.groups.iter().filter_map(able).collect();
        let groups = self.groups.iter_mut().filter(|(id, group)| match id.role {
            Role::Prefill => sources.contains(id),
            Role::Generation if handoffs_wait => false,
            _ => group.context() >= Some(length),
        });
        let mut open = groups
            .flat_map(|(_, group)| group.schedulers())
            .filter(|rank| rank.has_room())
            .peekable();
        open.peek()?;

        let (prompt, local) = (
            Prompt::new(request.tokens(), request.cache_salt()),
            self.outside.settings.local_prefill_tokens,
        );
        let generates = |rank: &Member| rank.seat().group.role == Role::Generation;
        let is_near =
            |rank: &Member| generates(rank) && prompt.uncached(rank).max(1) <= local as usize;
        let member = open
            .filter(|rank| !generates(rank) || sources.is_empty() || is_near(rank))
            .min_by_key(|rank| (!is_near(rank), prompt.cost(rank)))?;
        let (seat, request) = (member.seat(), self.requests.get_mut(&id)?);
        (request.seat, request.backlog) = (Some(seat), prompt.uncached(member));
        prompt.remember(member);
        member.status.requests += 1;
        member.status.placed += 1;
        member.backlog += request.backlog;
        member.held.push(id);
        if seat.group.role == Role::Prefill && request.tokens_left() > 1 {
            self.handoffs.insert(id, Handoff::new(seat, tokens));
        }
        Some(())
    }

    /// Notes that the rank on which a request ends has its reply cached, for a chat's next turn.
    pub(super) fn remember_reply(&mut self, id: RequestId) -> Option<()> {
        let seat = self.requests.get(&id)?.seat?;
        let member = self.groups.get_mut(&seat.group)?.ranks[seat.rank as usize].as_mut()?;
        let (request, unit) = (&self.requests[&id], BLOCK.max(member.cache.page_tokens as usize));
        // The last token was only drawn, and a rank that adopts takes no snapshot at the first.
        let end = (request.tokens().len() - 1) / unit * unit;
        if end > request.prompt_length() + 1 {
            let Prompt { blocks, .. } = Prompt::new(&request.tokens()[..end], request.cache_salt());
            // A recurrent model can start only from the snapshot at the reply's end.
            let first = if member.cache.state.is_some() { blocks.len() - 1 } else { 0 };
            member.prefixes.remember(&blocks[first..]);
        }
        Some(())
    }
}

/// A prompt, as placement weighs it.
pub struct Prompt {
    tokens: usize,
    /// For each whole block, a hash of the tokens up to its end.
    blocks: Vec<u64>,
}

impl Prompt {
    pub fn new(tokens: &[u32], salt: Option<&str>) -> Self {
        let mut hasher = DefaultHasher::new();
        salt.hash(&mut hasher);
        let link = |block: &[u32]| {
            block.hash(&mut hasher);
            hasher.finish()
        };
        Self { tokens: tokens.len(), blocks: tokens.chunks_exact(BLOCK).map(link).collect() }
    }

    fn uncached(&self, rank: &Member) -> usize {
        self.tokens - rank.prefixes.matching(&self.blocks) * BLOCK
    }

    pub fn cost(&self, rank: &Member) -> (usize, u64) {
        // Its earlier prompts are taken to be half done.
        let load = rank.status.requests as usize * REQUEST_TOKENS + rank.backlog / 2;
        // Among equals, take turns, so that all caches are put to use.
        (self.uncached(rank) + load, rank.status.placed)
    }

    pub fn remember(&self, rank: &mut Member) {
        rank.prefixes.remember(&self.blocks);
    }
}

/// A worker's latest prompts and replies, as a guess at what its prefix cache holds. A new block
/// overwrites whichever had its slot. A wrong guess costs time, never a wrong answer.
pub struct Prefixes {
    slots: Vec<u64>,
}

impl Prefixes {
    pub fn new(cache_tokens: usize) -> Self {
        Self { slots: vec![0; cache_tokens / BLOCK + 1] }
    }

    fn slot(&self, block: u64) -> usize {
        block as usize % self.slots.len()
    }

    /// Blocks up to the last one remembered, whose hash vouches for those before it.
    fn matching(&self, blocks: &[u64]) -> usize {
        let last = blocks.iter().rposition(|&block| self.slots[self.slot(block)] == block);
        last.map_or(0, |last| last + 1)
    }

    fn remember(&mut self, blocks: &[u64]) {
        for &block in blocks {
            let slot = self.slot(block);
            self.slots[slot] = block;
        }
    }
}
