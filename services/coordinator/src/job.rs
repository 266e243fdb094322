//! A request in tokens, and all that can come of it.

use std::time::Duration;

use baton_model::{Picked, Rules, Sampling};

/// One sequence to generate. The caller has checked its ids against the vocabulary.
#[derive(Clone)]
pub struct Job {
    /// At least one id.
    pub prompt: Vec<u32>,
    /// The ids at its end that an earlier run of the job generated, which its rules take for output.
    pub generated: u32,
    /// If unset, as many as the context has room for. Zero only scores the prompt.
    pub max_tokens: Option<u32>,
    /// How tokens are drawn.
    pub sampling: Sampling,
    /// Penalties, biases and a grammar.
    pub rules: Rules,
    /// Lower runs first.
    pub priority: i32,
    /// Only jobs with the same one, or with none, share cached prefixes.
    pub cache_salt: Option<String>,
    /// Drawing one of these ends the job. It is still sent as a token.
    pub stop_tokens: Vec<u32>,
    /// If set, each token comes with its log-probability and this many alternatives, which is at
    /// most [`baton_model::MAX_TOP_LOGPROBS`].
    pub logprobs: Option<u8>,
    /// Likewise for the prompt, which is then sent as [`Event::Scores`].
    pub prompt_logprobs: Option<u8>,
    /// Whether the caller will drop it at a deadline, until which it may wait for a restart.
    pub has_deadline: bool,
    /// The span in which what happens to the job is logged, and the parent of its stages' spans.
    pub span: tracing::Span,
}

/// Why a job was not taken.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// Worth retrying.
    #[error("no worker is ready to serve; try again shortly")]
    NotReady,
    /// Worth retrying.
    #[error("the queue is full at {limit} waiting requests; try again shortly")]
    QueueFull {
        /// The queue's length.
        limit: usize,
    },
    /// The job can never run.
    #[error(
        "a prompt of {prompt} tokens and {output} more to generate exceed the context limit of \
         {context} tokens"
    )]
    TooLong {
        /// Tokens in the prompt.
        prompt: usize,
        /// `max_tokens`, or one if it was unset.
        output: u32,
        /// The most that the two may come to.
        context: u32,
    },
    /// The job can never run.
    #[error("the prompt is empty")]
    EmptyPrompt,
}

/// What happens to a job, in the order listed. Only `End` is certain, and it comes exactly once.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The job has left the queue. Comes once, before any score or token.
    Started {
        /// Tokens of the prompt that were found in the prefix cache.
        cached_tokens: u32,
    },
    /// If asked for, once: an entry for each token of the prompt but the first.
    Scores(Vec<Picked>),
    /// One generated token.
    Token(Picked),
    /// The last event.
    End(Result<Finish, Failure>),
}

/// Where a job's time went, apart from generation. The parts do not overlap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timing {
    /// Until a worker started on the prompt.
    pub queue: Duration,
    /// From then to the first token.
    pub prefill: Duration,
    /// What was left of the transfer after that.
    pub transfer: Duration,
    /// Waiting, after the first token, for room on the generation side.
    pub retry: Duration,
    /// Times that the generation side had no room.
    pub retries: u32,
}

/// Why a job ended well.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The last token was a stop token.
    Stop,
    /// It reached `max_tokens`, or the end of the context.
    Length,
}

/// Why a job that was taken could not finish.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize)]
pub enum Failure {
    /// Worth retrying.
    #[error("a worker was lost and no other came in time to take the request; try again shortly")]
    WorkerLost,
    /// Not worth retrying.
    #[error("workers were lost {0} times in a row while they ran this request, so it is given up")]
    KillsWorkers(u32),
    /// Worth retrying.
    #[error("the coordinator is shutting down")]
    Stopped,
    /// Not worth retrying.
    #[error("the grammar cannot go on: {0}")]
    Grammar(String),
    /// A fault in the cluster, not in the job.
    #[error("a worker refused the request: {0}")]
    Internal(String),
}
