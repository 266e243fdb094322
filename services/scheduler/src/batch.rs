//! A step while it is being filled, and the record of it that is kept while it is in flight.

use baton_model::{Chunk, Limits, Pick, Profile, Step};

use crate::cache::{Cache, Holding};
use crate::mapper::Tenancy;
use crate::sequence::Running;
use crate::snapshots::Use;

/// With more requests than this waiting, steps with decodes grow, as a backlog clears sooner in
/// long ones: by their usual size for every further `BACKLOG_PER_STEP`, up to `LONGEST` times it.
const CALM_BACKLOG: u32 = 4;
const BACKLOG_PER_STEP: u32 = 12;
const LONGEST: u32 = 3;

/// What a step still has room for.
pub struct Budget {
    tokens: u32,
    pub reads: u32,
    /// While streams wait for the step, so many keys to attend to count as one more token.
    keys_per_token: Option<u32>,
}

impl Budget {
    /// A step with decodes is kept short, so that streams flow, but prompts always advance too.
    pub fn new(limits: &Limits, profile: &Profile, decodes: u32, waiting: u32) -> Self {
        let (usual, reads) = (profile.mixed_step_tokens, limits.step_reads);
        if decodes == 0 {
            return Self { tokens: limits.step_tokens, reads, keys_per_token: None };
        }
        let backlog = waiting.saturating_sub(CALM_BACKLOG).min((LONGEST - 1) * BACKLOG_PER_STEP);
        let mixed = (usual + usual * backlog / BACKLOG_PER_STEP).max(decodes + (usual / 4).max(1));
        Self {
            tokens: limits.step_tokens.min(mixed),
            reads,
            keys_per_token: Some(profile.keys_per_token.max(1)),
        }
    }

    /// The longest chunk that fits after `cached` tokens, and at least one token.
    pub fn chunk_after(&self, cached: u32) -> u32 {
        // The root of tokens * (1 + (cached + tokens / 2) / keys) = budget.
        let longest = self.keys_per_token.map_or(f64::INFINITY, |keys| {
            let (twice, first) = (
                2.0 * f64::from(keys) * f64::from(self.tokens),
                f64::from(keys) + f64::from(cached),
            );
            twice / ((first * first + twice).sqrt() + first)
        });
        self.tokens.min(longest.ceil() as u32)
    }

    fn spend(&mut self, chunk: &Chunk, prefills: bool) {
        let pairs =
            u64::from(chunk.tokens()) * (u64::from(chunk.cached) + u64::from(chunk.end())) / 2;
        let attention =
            self.keys_per_token.filter(|_| prefills).map_or(0, |keys| pairs / u64::from(keys));
        self.tokens = u64::from(self.tokens - chunk.tokens()).saturating_sub(attention) as u32;
        self.reads -= chunk.reads.len() as u32;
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
    pub snapshots: Vec<Use>,
    /// Whether some part is of a request that had yet to be resumed.
    pub early: bool,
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
    pub early: bool,
    chunks: Vec<Chunk>,
    parts: Vec<Part>,
    snapshots: Vec<Use>,
    steered: bool,
}

impl Batch {
    pub fn new(budget: Budget, sequences: usize) -> Self {
        let (chunks, parts) = (Vec::with_capacity(sequences), Vec::with_capacity(sequences));
        Self { budget, early: false, chunks, parts, snapshots: Vec::new(), steered: false }
    }

    /// Adds a sequence's next chunk.
    pub fn add(&mut self, running: &mut Running, cache: &mut Cache) {
        let (prefills, page_tokens) = (running.prefills(), cache.page_tokens);
        let mut chunk = match prefills {
            true => running.prefill(&self.budget, page_tokens),
            false => running.decode(page_tokens),
        };
        if let Some(shelf) = &mut cache.shelf {
            shelf.attach(running, &mut chunk, &mut self.snapshots);
        }
        self.steered |= running.sequence.request.guide.is_some()
            && chunk.reads.last().is_some_and(|read| matches!(read.pick, Pick::Sample(_)));
        let reads = chunk.reads.len() as u32;
        self.budget.spend(&chunk, prefills);
        self.parts.push(Part { tenancy: running.holding.row.tenancy(), end: chunk.end(), reads });
        self.chunks.push(chunk);
    }

    /// The step and its record, unless it is empty.
    pub fn close(self) -> Option<(Step, Flight)> {
        let Self { parts, snapshots, early, .. } = self;
        let flight = Flight { parts, retired: Vec::new(), snapshots, early };
        (!self.chunks.is_empty()).then_some((
            Step { chunks: self.chunks, group_tokens: 0, steered: self.steered },
            flight,
        ))
    }
}
