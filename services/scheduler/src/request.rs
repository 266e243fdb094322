//! What goes into the scheduler and what comes out.

use std::fmt::Debug;
use std::sync::Arc;

use baton_model::{Page, Picked, Row, Sampling, Steering};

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
    /// Steers its draws.
    pub guide: Option<Arc<dyn Guide>>,
    /// Lower runs first.
    pub priority: i32,
    /// It shares prefixes only with requests that have the same.
    pub cache_salt: Option<String>,
    /// Drawing one of these ends the request. It is still output.
    pub stop_tokens: Vec<u32>,
    /// If set, each token comes with its log-probability and this many alternatives.
    pub logprobs: Option<u8>,
    /// Likewise for each token of the prompt but the first.
    pub prompt_logprobs: Option<u8>,
    /// Its pages are offered as they are computed. At `max_tokens` it does not end, but keeps them
    /// until it is released.
    pub hand_off: bool,
}

/// Follows one request's tokens, and says how to draw the next. It outlasts preemption.
pub trait Guide: Debug + Send + Sync {
    /// Whether the draw after `length` tokens could be steered without holding its step up. Until
    /// then the request sits steps out.
    fn is_ready(&self, length: u32) -> bool;

    /// Given each token once, unless that ends the request.
    fn take(&self, token: u32);

    /// For the draw after all the tokens so far, or why there can be none.
    fn steering(&self) -> Result<Steering, String>;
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

/// What happens to a request.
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
    /// More pages of a request that is to be handed off are computed.
    Offered {
        /// See [`Loans::stands`](crate::Loans::stands).
        lease: u64,
        /// They follow those offered under the same lease.
        pages: Vec<Page>,
        /// Whether they are the last.
        whole: bool,
        /// With the last, if the model is recurrent: its row, and the tokens that its state covers.
        state: Option<(Row, u32)>,
    },
    /// An adopted request has its row and pages.
    Adopted {
        /// For the whole prompt.
        pages: Vec<Page>,
        /// Leading pages that came from the prefix cache, and must not be written.
        present: u32,
        /// Where a recurrent state must go.
        row: Row,
    },
    /// There is no room to adopt it, and nothing was taken.
    Saturated {
        /// There will be none until [`Load::releases`](crate::Load::releases) passes this.
        releases: u64,
    },
    /// Comes exactly once, and last, unless the request is released.
    Ended(Ending),
}

/// Why a request ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    /// Its last token was a stop token.
    Stop,
    /// It reached `max_tokens`.
    Length,
    /// The caller cancelled it.
    Cancelled,
    /// Its guide could not go on, for this reason.
    Stuck(String),
}
