//! Which worker gets a request: of those with a free row, the one for which its load and the
//! uncached part of the prompt together cost least.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::{Member, Request, WorkerId};

/// Tokens in the blocks by which prefixes are remembered.
const BLOCK: usize = 32;

/// A request that a worker already has weighs as much as prefilling this many tokens.
const REQUEST_TOKENS: usize = 256;

/// Picks a worker and counts the request against it.
pub fn choose(members: &mut BTreeMap<WorkerId, Member>, request: &Request) -> Option<WorkerId> {
    let mut open = members.iter_mut().filter(|(_, member)| member.has_room(request)).peekable();
    open.peek()?;
    let blocks = chain(request.tokens());
    let (&id, member) = open.min_by_key(|(_, member)| {
        let uncached = (blocks.len() - member.prefixes.matching(&blocks)) * BLOCK;
        // Among equals, take turns, so that all caches are put to use.
        (uncached + member.status.requests as usize * REQUEST_TOKENS, member.status.placed)
    })?;
    member.prefixes.remember(&blocks);
    member.status.requests += 1;
    member.status.placed += 1;
    Some(id)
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
