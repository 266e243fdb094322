//! What goes into the scheduler and what comes out.

use baton_model::{Picked, Sampling};

/// Chosen by the caller, and unique among live requests.
pub type RequestId = u64;

/// One sequence to generate.
#[derive(Clone, Debug)]
pub struct Request {
    /// Names its outputs.
    pub id: RequestId,
    /// At least one id.
    pub prompt: Vec<u32>,
    /// Zero only scores the prompt.
    pub max_tokens: u32,
    /// How tokens are drawn.
    pub sampling: Sampling,
    /// Drawing one of these ends the request. It is still output.
    pub stop_tokens: Vec<u32>,
    /// If set, each token comes with its log-probability and this many alternatives.
    pub logprobs: Option<u8>,
    /// Likewise for each token of the prompt but the first.
    pub prompt_logprobs: Option<u8>,
}

/// Why a request was not queued. It has no outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejected {
    /// Worth retrying.
    #[error("the scheduler's queue is full at {0} requests")]
    QueueFull(usize),
    /// It can never run.
    #[error("{length} tokens exceed the context limit of {context}")]
    TooLong {
        /// The prompt and `max_tokens` together.
        length: usize,
        /// The most that they may come to.
        context: u32,
    },
    /// It can never run.
    #[error("the prompt is empty")]
    EmptyPrompt,
}

/// What happens to a request, in the order listed.
#[derive(Clone, Debug, PartialEq)]
pub enum Output {
    /// It has left the queue for the first time.
    Started {
        /// Tokens of the prompt that were found in the prefix cache.
        cached_tokens: u32,
    },
    /// The next token of a prompt that is being scored.
    Score(Picked),
    /// A generated token.
    Token(Picked),
    /// Comes exactly once, and last.
    Ended(Ending),
}

/// Why a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// Its last token was a stop token.
    Stop,
    /// It reached `max_tokens`.
    Length,
    /// The caller cancelled it.
    Cancelled,
}
