//! What the client saw of one request. Times are milliseconds from the start of the run.

use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::progress::Progress;

#[derive(Clone, Default)]
pub struct Reply {
    pub sent: f64,
    /// How long after its time in the plan it was sent.
    pub late: f64,
    /// When its last token came, or else its error.
    pub ended: f64,
    pub chunks: Vec<Chunk>,
    pub input: u32,
    pub cached: Option<u32>,
    pub asked: u32,
    pub output: u32,
    pub timing: Option<Timing>,
    pub error: Option<String>,
}

/// Tokens that arrived together.
#[derive(Clone, Copy)]
pub struct Chunk {
    pub at: f64,
    pub tokens: u32,
}

/// Where Baton says that a request's time went.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Timing {
    pub queue_ms: f64,
    pub prefill_ms: f64,
    pub transfer_ms: f64,
    pub retry_ms: f64,
    pub retries: u32,
}

/// A reply as it arrives.
pub struct Recorder {
    pub reply: Reply,
    pub origin: Instant,
    pub progress: Arc<Progress>,
}

impl Recorder {
    pub fn now(&self) -> f64 {
        self.origin.elapsed().as_secs_f64() * 1e3
    }

    /// Notes that `tokens` have just arrived.
    pub fn arrived(&mut self, tokens: u32) {
        if tokens > 0 {
            let at = self.now();
            self.reply.chunks.push(Chunk { at, tokens });
            self.reply.output = self.reply.output.saturating_add(tokens);
            self.progress.add_tokens(tokens);
        }
    }
}
