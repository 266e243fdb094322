//! Which rank gets a request: of those with a free row, the one for which its load and the uncached
//! part of the prompt together cost least.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::{Group, Member, Request, RequestId};

/// Tokens in the blocks by which prefixes are remembered.
const BLOCK: usize = 32;

/// A request that a worker already has weighs as much as prefilling this many tokens.
const REQUEST_TOKENS: usize = 256;

/// Picks a rank, and has it hold the request.
pub fn place(
    groups: &mut BTreeMap<u32, Group>,
    id: RequestId,
    request: &mut Request,
) -> Option<()> {
    let length = request.length();
    let able = groups.values_mut().filter(|group| group.context() >= Some(length));
    let mut open = able.flat_map(Group::schedulers).filter(|member| member.has_room()).peekable();
    open.peek()?;
    let blocks = chain(request.tokens());
    let uncached =
        |member: &Member| request.tokens().len() - member.prefixes.matching(&blocks) * BLOCK;
    let member = open.min_by_key(|member| {
        // Its earlier prompts are taken to be half done.
        let load = member.status.requests as usize * REQUEST_TOKENS + member.backlog / 2;
        // Among equals, take turns, so that all caches are put to use.
        (uncached(member) + load, member.status.placed)
    })?;
    (request.seat, request.backlog) = (Some(member.seat()), uncached(member));
    member.prefixes.remember(&blocks);
    member.status.requests += 1;
    member.status.placed += 1;
    member.backlog += request.backlog;
    member.held.push(id);
    Some(())
}

/// For each whole block, a hash of the tokens up to its end.
fn chain(tokens: &[u32]) -> Vec<u64> {
    let mut hasher = DefaultHasher::new();
    let link = |block: &[u32]| {
        block.hash(&mut hasher);
        hasher.finish()
    };
    tokens.chunks_exact(BLOCK).map(link).collect()
}

/// The prompts lately sent to a worker, as a guess at what its prefix cache holds. A new block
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
