//! Checks each step against the reserved limits, so that a back end may trust every index in it.
//! The cost is linear in the step, and a step that is refused leaves no trace.

use std::ops::Range;

use crate::{
    Chunk, Error, Input, Limits, MAX_TOP_LOGPROBS, Pick, Read, Result, Sampling, Save, Snapshots,
    Steering, Step,
};

/// Returns the formatted reason unless the condition holds.
macro_rules! require {
    ($condition:expr, $($reason:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($reason)+));
        }
    };
}

type Verdict = std::result::Result<(), String>;

/// What the device remembers of a row.
#[derive(Clone, Copy, Default)]
struct RowState {
    listed_pages: usize,
    has_sampled: bool,
    /// The number of the last check that met the row.
    seen: u64,
}

pub(crate) struct Guard {
    limits: Limits,
    pub page_tokens: u32,
    vocab: u32,
    rows: Vec<RowState>,
    checks: u64,
    /// The reads of a step that waits to be steered.
    unsteered: Option<usize>,
}

impl Guard {
    pub fn new(limits: Limits, page_tokens: u32, vocab: u32) -> Self {
        let rows = vec![RowState::default(); limits.rows as usize];
        Self { limits, page_tokens, vocab, rows, checks: 0, unsteered: None }
    }

    pub fn check(&mut self, step: &Step) -> Result<()> {
        self.check_steered()?;
        self.checks += 1;
        self.check_counts(step).map_err(Error::Step)?;
        step.chunks.iter().try_for_each(|chunk| {
            let named = |reason| Error::Step(format!("row {}: {reason}", chunk.row.0));
            self.check_chunk(chunk).map_err(named)
        })
    }

    /// Refuses to go on while a step waits to be steered.
    pub fn check_steered(&self) -> Result<()> {
        self.unsteered
            .map_or(Ok(()), |_| Err(Error::Step("the last one is not steered yet".into())))
    }

    /// If they pass, the step that waited for them counts as steered.
    pub fn check_steerings(&mut self, steerings: &[Steering]) -> Result<()> {
        let reads = self.unsteered.ok_or_else(|| Error::Step("none waits to be steered".into()))?;
        let mut free = 0..reads;
        for steering in steerings {
            self.check_steering(steering, &free).map_err(Error::Step)?;
            free.start = steering.read as usize + 1;
        }
        self.unsteered = None;
        Ok(())
    }

    /// Notes what a checked step, now launched, has told the device.
    pub fn record(&mut self, step: &Step) {
        self.unsteered = step.steered.then(|| step.reads());
        for chunk in &step.chunks {
            let row = &mut self.rows[chunk.row.0 as usize];
            row.listed_pages = chunk.end().div_ceil(self.page_tokens) as usize;
            row.has_sampled |=
                chunk.reads.last().is_some_and(|r| matches!(r.pick, Pick::Sample(_)));
        }
    }

    /// Forgets what the rows hold, so that no later step may lean on it.
    pub fn forget(&mut self) {
        self.rows.fill(RowState::default());
        self.unsteered = None;
    }

    fn check_counts(&self, step: &Step) -> Verdict {
        let Limits { step_tokens, step_reads, .. } = self.limits;
        let (tokens, reads) = (step.tokens().max(step.group_tokens as usize), step.reads());
        require!(
            tokens <= step_tokens as usize,
            "{tokens} tokens, over the limit of {step_tokens}"
        );
        require!(reads <= step_reads as usize, "{reads} reads, over the limit of {step_reads}");
        Ok(())
    }

    fn check_chunk(&mut self, chunk: &Chunk) -> Verdict {
        let Limits { rows, pages, context, .. } = self.limits;
        require!(chunk.row.0 < rows, "there are only {rows} rows");
        let row = self.rows[chunk.row.0 as usize];
        require!(row.seen != self.checks, "two chunks in one step");
        self.rows[chunk.row.0 as usize].seen = self.checks;

        match &chunk.input {
            Input::Tokens(ids) => self.check_id(*ids.iter().max().ok_or("no tokens")?)?,
            Input::Sampled => {
                require!(row.has_sampled, "no token has been sampled for it");
            }
        }
        let end = u64::from(chunk.cached) + u64::from(chunk.tokens());
        require!(end <= context.into(), "{end} tokens, over the context of {context}");

        let (needed, new) =
            (chunk.end().div_ceil(self.page_tokens) as usize, chunk.new_pages.len());
        require!(new <= needed, "{new} pages for {end} tokens, which fill {needed}");
        let listed = row.listed_pages + new;
        require!(needed <= listed, "{end} tokens need {needed} pages, but {listed} are listed");
        for page in &chunk.new_pages {
            require!(page.0 < pages, "page {} is outside the cache of {pages}", page.0);
        }
        self.check_snapshots(chunk)?;

        require!(chunk.reads.is_sorted_by(|a, b| a.offset < b.offset), "reads are out of order");
        chunk.reads.iter().try_for_each(|read| self.check_read(read, chunk.tokens()))
    }

    fn check_snapshots(&self, chunk: &Chunk) -> Verdict {
        let (Snapshots { restore, save }, slots) = (chunk.snapshots, self.limits.snapshots);
        for snapshot in restore.into_iter().chain(save.map(|save| save.to)) {
            require!(snapshot.0 < slots, "there are only {slots} snapshots");
        }
        require!(restore.is_none() || chunk.cached > 0, "a snapshot of no tokens is restored");
        if let Some(Save { tokens, .. }) = save {
            require!(
                (1..=chunk.tokens()).contains(&tokens),
                "a snapshot after {tokens} new tokens"
            );
        }
        Ok(())
    }

    fn check_steering(&self, steering: &Steering, free: &Range<usize>) -> Verdict {
        let Steering { read, repeated, offsets, allowed, .. } = steering;
        require!(free.contains(&(*read as usize)), "read {read} is steered out of turn");
        for words in [repeated.len(), allowed.len()] {
            let whole = self.vocab.div_ceil(u32::BITS) as usize;
            require!(
                words == 0 || words == whole,
                "a set of tokens has {words} words, not {whole}"
            );
        }
        offsets.iter().try_for_each(|&(token, _)| self.check_id(token))
    }

    fn check_read(&self, read: &Read, tokens: u32) -> Verdict {
        let (offset, top) = (read.offset, read.logprobs.unwrap_or(0));
        require!(offset < tokens, "a read at offset {offset} of {tokens} tokens");
        require!(top <= MAX_TOP_LOGPROBS, "{top} logprobs, over the limit of {MAX_TOP_LOGPROBS}");
        match read.pick {
            Pick::Given(id) => self.check_id(id),
            Pick::Sample(Sampling { temperature, top_p, min_p, .. }) => {
                require!(offset + 1 == tokens, "a token before the last samples");
                require!(temperature >= 0.0, "temperature {temperature} is not 0 or more");
                require!(top_p > 0.0 && top_p <= 1.0, "top-p {top_p} is outside (0, 1]");
                require!((0.0..=1.0).contains(&min_p), "min-p {min_p} is outside [0, 1]");
                Ok(())
            }
        }
    }

    fn check_id(&self, id: u32) -> Verdict {
        require!(id < self.vocab, "token {id} is outside the vocabulary of {}", self.vocab);
        Ok(())
    }
}
