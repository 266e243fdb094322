//! A request's progress. A [`Sequence`] is what survives preemption; a [`Running`] one also holds a
//! row and pages, and knows how far its steps have been planned and computed.

use baton_model::{Chunk, Input, Pick, Picked, Read};

use crate::batch::Budget;
use crate::cache::Holding;
use crate::pages::{Digest, PageLease};
use crate::{Ending, Output, Request};

pub struct Sequence {
    /// Its prompt grows by each token drawn.
    pub request: Request,
    goal: u32,
    /// The positions whose successor in the prompt has yet to be scored.
    unscored: std::ops::Range<u32>,
    digests: Vec<Digest>,
    /// The last snapshot of its output.
    pub output_snapshot: Option<Digest>,
    pub started: bool,
}

impl Sequence {
    pub fn new(request: Request) -> Self {
        let last = request.prompt.len() as u32 - 1;
        let unscored = 0..request.prompt_logprobs.map_or(0, |_| last);
        let goal = last + request.max_tokens;
        Self { request, goal, unscored, digests: Vec::new(), output_snapshot: None, started: false }
    }

    /// Whether it asks for neither a token nor a score.
    pub fn wants_nothing(&self) -> bool {
        self.request.max_tokens == 0 && self.unscored.is_empty()
    }

    /// Tokens to compute in all. The very last is only drawn.
    pub fn goal(&self) -> u32 {
        self.goal
    }

    /// Tokens to compute whose ids are known.
    pub fn known(&self) -> u32 {
        self.goal.min(self.request.prompt.len() as u32)
    }

    /// Leading tokens whose logits are not needed, so that the prefix cache may supply them.
    pub fn skippable(&self) -> u32 {
        if self.unscored.is_empty() { self.known() - 1 } else { self.unscored.start }
    }

    /// The digest of a page that known tokens fill. Each is computed once.
    pub fn digest(&mut self, page: usize, page_tokens: u32) -> Digest {
        let size = page_tokens as usize;
        while self.digests.len() <= page {
            let tokens = &self.request.prompt[self.digests.len() * size..][..size];
            let root =
                || self.request.cache_salt.as_deref().map(Digest::salted).unwrap_or_default();
            self.digests.push(self.digests.last().copied().unwrap_or_else(root).then(tokens));
        }
        self.digests[page]
    }

    /// Takes the answer to its next read, and says whether that stops it.
    pub fn absorb(&mut self, picked: Picked) -> (Output, Option<Ending>) {
        if self.unscored.next().is_some() {
            return (Output::Score(picked), None);
        }
        self.request.prompt.push(picked.token);
        let stop = self.request.stop_tokens.contains(&picked.token);
        if let Some(guide) = &self.request.guide
            && !stop
            && self.request.prompt.len() as u32 <= self.goal
        {
            guide.take(picked.token);
        }
        (Output::Token(picked), stop.then_some(Ending::Stop))
    }
}

pub struct Running {
    pub sequence: Sequence,
    pub holding: Holding,
    /// Tokens that are cached once the steps in flight have run.
    pub planned: u32,
    /// Tokens that are cached now.
    pub computed: u32,
    /// Tokens that were known when it was admitted. Those after them are drawn on its row.
    prefill: u32,
    /// Pages that the device has been told of.
    listed: usize,
    /// Whether it sits out the step that is being planned, as its guide is not ready.
    pub held: bool,
}

impl Running {
    pub fn new(sequence: Sequence, holding: Holding, page_tokens: u32) -> Self {
        let (cached, prefill) = (holding.published as u32 * page_tokens, sequence.known());
        Self {
            sequence,
            holding,
            planned: cached,
            computed: cached,
            prefill,
            listed: 0,
            held: false,
        }
    }

    /// Once for each step, as a guide may become ready at any time.
    pub fn ask_guide(&mut self) {
        let (guide, length) = (&self.sequence.request.guide, self.prefill.max(self.planned + 1));
        self.held = guide.as_ref().is_some_and(|guide| !guide.is_ready(length));
    }

    pub fn prefills(&self) -> bool {
        !self.held && self.planned < self.prefill
    }

    /// Whether it needs a step for a token that its row has drawn, or will have by then.
    pub fn decodes(&self) -> bool {
        !self.held && (self.prefill..self.sequence.goal).contains(&self.planned)
    }

    /// Forgets the chunks that have been planned.
    pub fn rewind(&mut self) {
        (self.planned, self.listed) = (self.computed, 0);
    }

    pub fn decode(&mut self, page_tokens: u32) -> Chunk {
        self.chunk(Input::Sampled, vec![self.draw(0)], page_tokens)
    }

    /// As much of the prefill as the budget allows, which must not be spent.
    pub fn prefill(&mut self, budget: &Budget, page_tokens: u32) -> Chunk {
        let Sequence { request, unscored, .. } = &self.sequence;
        let start = self.planned;
        let mut end = self.prefill.min(start + budget.chunk_after(start));
        let first_score = start.max(unscored.start);
        if first_score < unscored.end {
            // Every token from there on is read.
            end = end.min(first_score + budget.reads);
        }
        end = self.holding.marks.cut(start, end);
        let score = |position: u32| Read {
            offset: position - start,
            pick: Pick::Given(request.prompt[position as usize + 1]),
            logprobs: request.prompt_logprobs,
        };
        let mut reads: Vec<_> = (first_score..end.min(unscored.end)).map(score).collect();
        if end as usize == request.prompt.len() {
            reads.push(self.draw(end - start - 1));
        }
        let input = Input::Tokens(request.prompt[start as usize..end as usize].to_vec());
        self.chunk(input, reads, page_tokens)
    }

    fn draw(&self, offset: u32) -> Read {
        let request = &self.sequence.request;
        Read { offset, pick: Pick::Sample(request.sampling), logprobs: request.logprobs }
    }

    fn chunk(&mut self, input: Input, reads: Vec<Read>, page_tokens: u32) -> Chunk {
        let row = self.holding.row.tenancy().row;
        let mut chunk = Chunk {
            row,
            cached: self.planned,
            input,
            new_pages: Vec::new(),
            reads,
            snapshots: Default::default(),
        };
        self.planned = chunk.end();
        let reached = self.planned.div_ceil(page_tokens) as usize;
        let unlisted = &self.holding.pages[self.listed..reached];
        chunk.new_pages.extend(unlisted.iter().map(PageLease::page));
        self.listed = reached;
        chunk
    }
}
