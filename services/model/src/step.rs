//! One step's work as the scheduler hands it to a device: a ragged batch, in which a prefill, a
//! chunk of one and a decode are the same thing.

use crate::Sampling;

/// The most alternatives that a [`Read`] may ask for.
pub const MAX_TOP_LOGPROBS: u8 = 20;

/// A row of the device's page table. The index mapper gives each running sequence one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Row(pub u32);

/// A page of the KV cache: `page_tokens` positions in every layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Page(pub u32);

/// A slot that keeps a [`Recurrent`](crate::Recurrent) state as it was at some position. A running
/// sequence's own state is in the slot of its row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Snapshot(pub u32);

/// One forward pass. It may be empty, and then writes nothing, but still serves the rank's peers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Step {
    /// At most one for each row.
    pub chunks: Vec<Chunk>,
    /// The most tokens that any rank of the group has in this step. A rank's own count stands in
    /// for a smaller one, so zero will do for a group of one.
    pub group_tokens: u32,
    /// Whether its draws wait for [`Engine::steer`](crate::Engine::steer).
    pub steered: bool,
}

/// The new tokens of one sequence.
#[derive(Clone, Debug, PartialEq)]
pub struct Chunk {
    /// Where the sequence's pages are listed.
    pub row: Row,
    /// Tokens whose KV is in the cache once earlier steps have run: the first new token's position.
    pub cached: u32,
    /// The new tokens.
    pub input: Input,
    /// The last entries of the row, ending with the page of the last new token. The device
    /// remembers those before them from earlier steps, so a sequence's first chunk lists all its
    /// pages and most decodes list none.
    pub new_pages: Vec<Page>,
    /// The new tokens whose logits are wanted, in rising order.
    pub reads: Vec<Read>,
    /// Empty unless the model is recurrent.
    pub snapshots: Snapshots,
}

/// A chunk's recurrent state starts from zero if nothing is cached, else from `restore`, else from
/// its row's. It always ends in its row's. No step restores a snapshot that it saves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Snapshots {
    /// Holds the state after the cached tokens.
    pub restore: Option<Snapshot>,
    /// A copy to take on the way.
    pub save: Option<Save>,
}

/// A copy of a state within a chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Save {
    /// The chunk's tokens that it covers: at least one, and perhaps all.
    pub tokens: u32,
    /// Where it goes.
    pub to: Snapshot,
}

/// Where a chunk's tokens come from.
#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    /// One or more ids that the host knows.
    Tokens(Vec<u32>),
    /// The token last drawn for this row by [`Pick::Sample`], perhaps in a step still in flight.
    Sampled,
}

/// A request for what follows one token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Read {
    /// The token's index in its chunk.
    pub offset: u32,
    /// How the next token is found. Only a chunk's last token may sample.
    pub pick: Pick,
    /// If set, the pick's log-probability is wanted, with this many of the likeliest tokens.
    pub logprobs: Option<u8>,
}

/// How a [`Read`] finds its token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pick {
    /// Draw it.
    Sample(Sampling),
    /// It is known, as in a prompt that is being scored.
    Given(u32),
}

/// The answer to a [`Read`]. Log-probabilities are the model's own, before temperature and filters.
#[derive(Clone, Debug, PartialEq)]
pub struct Picked {
    /// The token drawn or given.
    pub token: u32,
    /// Set if the read asked for it.
    pub logprob: Option<f32>,
    /// The likeliest tokens, best first.
    pub top: Vec<(u32, f32)>,
}

impl Chunk {
    /// How many new tokens there are.
    pub fn tokens(&self) -> u32 {
        match &self.input {
            Input::Tokens(ids) => ids.len() as u32,
            Input::Sampled => 1,
        }
    }

    /// The sequence's length after this chunk.
    pub fn end(&self) -> u32 {
        self.cached + self.tokens()
    }

    /// The index in the row of the first of `new_pages`.
    pub fn first_new_page(&self, page_tokens: u32) -> usize {
        self.end().div_ceil(page_tokens) as usize - self.new_pages.len()
    }
}

impl Step {
    /// New tokens in all chunks.
    pub fn tokens(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.tokens() as usize).sum()
    }

    /// Reads in all chunks.
    pub fn reads(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.reads.len()).sum()
    }
}
