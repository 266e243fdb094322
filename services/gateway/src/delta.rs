//! A reply as both protocols see it: a series of deltas, which join to make each whole choice.

use baton_coordinator::Timing;
use serde::Serialize;

use crate::turn::Said;

/// What one choice has gained.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Delta {
    /// The choice's place in the reply.
    pub index: u32,
    /// The prompt's text, if the request asked. It and its scores come before all else.
    pub echo: String,
    pub prompt_scores: Vec<Score>,
    /// Whole characters. They may trail the ids.
    pub said: Said,
    /// Generated tokens.
    pub ids: Vec<u32>,
    /// One for each of those, if the request asked.
    pub scores: Vec<Score>,
    /// Set on the choice's last delta only.
    pub finish: Option<Finish>,
    /// Likewise, if one of the request's own stops ended it.
    pub stop: Option<Stop>,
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
    /// Characters of the choice's text before this token's.
    pub offset: usize,
}

/// Why a choice ended.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Finish {
    Stop,
    Length,
    ToolCalls,
}

/// A stop that a request named.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Stop {
    Text(String),
    Token(u32),
}

/// Counts of tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub prompt: u32,
    pub completion: u32,
    /// Prompt tokens that came from the prefix cache.
    pub cached: u32,
}

impl Delta {
    /// Its log-probabilities, alternatives included.
    pub fn score_count(&self) -> usize {
        self.prompt_scores.iter().chain(&self.scores).map(|score| 1 + score.top.len()).sum()
    }

    /// Adds the delta that follows this one in its choice.
    pub fn append(&mut self, next: Self) {
        self.echo.push_str(&next.echo);
        self.prompt_scores.extend(next.prompt_scores);
        self.said.append(next.said);
        self.ids.extend(next.ids);
        self.scores.extend(next.scores);
        (self.index, self.finish, self.stop) = (next.index, next.finish, next.stop);
        (self.usage, self.timing) = (next.usage, next.timing);
    }
}

/// A timing's queue, prefill, transfer and retry, in milliseconds.
pub fn milliseconds(timing: Timing) -> [f64; 4] {
    let parts = [timing.queue, timing.prefill, timing.transfer, timing.retry];
    parts.map(|part| part.as_micros() as f64 / 1e3)
}
