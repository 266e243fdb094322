//! A reply as both protocols see it: a series of deltas, which join to make the whole.

use baton_coordinator::Timing;

/// What a reply has gained.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Delta {
    /// The text and scores are the prompt's. All such deltas come first.
    pub echoed: bool,
    /// Whole characters. They may trail the ids.
    pub text: String,
    /// Generated tokens.
    pub ids: Vec<u32>,
    /// One for each token, if the request asked.
    pub scores: Vec<Score>,
    /// Set on the last delta only.
    pub finish: Option<Finish>,
    /// The counts so far.
    pub usage: Usage,
    /// Set on the last delta only.
    pub timing: Option<Timing>,
}

/// A token's log-probability and the likeliest tokens in its place.
#[derive(Clone, Debug, PartialEq)]
pub struct Score {
    pub id: u32,
    /// None for a prompt's first token.
    pub logprob: Option<f32>,
    /// Best first.
    pub top: Vec<(u32, f32)>,
    /// Characters of the reply's text before this token's.
    pub offset: usize,
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finish {
    Stop,
    Length,
}

/// A request's token counts.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub prompt: u32,
    pub completion: u32,
    /// Prompt tokens that came from the prefix cache.
    pub cached: u32,
}

impl Delta {
    /// Adds the delta that follows this one.
    pub fn append(&mut self, next: Self) {
        self.text.push_str(&next.text);
        self.ids.extend(next.ids);
        self.scores.extend(next.scores);
        self.finish = next.finish;
        self.usage = next.usage;
        self.timing = next.timing;
    }
}

/// A timing's queue, prefill, transfer and retry, in milliseconds.
pub fn milliseconds(timing: Timing) -> [f64; 4] {
    let parts = [timing.queue, timing.prefill, timing.transfer, timing.retry];
    parts.map(|part| part.as_micros() as f64 / 1e3)
}
