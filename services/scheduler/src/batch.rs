//! A step while it is being filled, and the record of it that is kept while it is in flight.

use baton_model::{Chunk, Limits, Step};

use crate::cache::Holding;
use crate::mapper::Tenancy;
use crate::sequence::Running;

/// What a step still has room for.
pub struct Budget {
    pub tokens: u32,
    pub reads: u32,
}

impl Budget {
    /// A step with decodes is kept short, so that streams flow, but prompts always advance too.
    pub fn new(limits: &Limits, mixed_step_tokens: u32, decodes: u32) -> Self {
        let mixed = mixed_step_tokens.max(decodes + (mixed_step_tokens / 4).max(1));
        let tokens = if decodes == 0 { limits.step_tokens } else { limits.step_tokens.min(mixed) };
        Self { tokens, reads: limits.step_reads }
    }

    pub fn is_spent(&self) -> bool {
        self.tokens == 0 || self.reads == 0
    }
}

/// A step that has been planned and not completed.
pub struct Flight {
    pub parts: Vec<Part>,
    /// The leases of sequences that ended while this step, or one before it, still used them.
    pub retired: Vec<Holding>,
}

/// One chunk of a [`Flight`].
pub struct Part {
    pub tenancy: Tenancy,
    /// The sequence's length after it.
    pub end: u32,
    pub reads: u32,
}

pub struct Batch {
    pub budget: Budget,
    chunks: Vec<Chunk>,
    parts: Vec<Part>,
}

impl Batch {
    pub fn new(budget: Budget, sequences: usize) -> Self {
        Self { budget, chunks: Vec::with_capacity(sequences), parts: Vec::with_capacity(sequences) }
    }

    /// Adds a sequence's next chunk.
    pub fn add(&mut self, running: &mut Running, page_tokens: u32) {
        let chunk = match running.prefills() {
            true => running.prefill(&self.budget, page_tokens),
            false => running.decode(page_tokens),
        };
        let reads = chunk.reads.len() as u32;
        self.budget.tokens -= chunk.tokens();
        self.budget.reads -= reads;
        self.parts.push(Part { tenancy: running.holding.row.tenancy(), end: chunk.end(), reads });
        self.chunks.push(chunk);
    }

    /// The step and its record, unless it is empty.
    pub fn close(self) -> Option<(Step, Flight)> {
        let flight = Flight { parts: self.parts, retired: Vec::new() };
        (!self.chunks.is_empty()).then_some((Step { chunks: self.chunks, group_tokens: 0 }, flight))
    }
}
