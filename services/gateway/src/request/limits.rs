//! The sizes that a request may have, alone and multiplied together.

use baton_model::MAX_TOP_LOGPROBS;

use super::{Request, Tokenized};
use crate::error::{Error, Result};

const MAX_N: usize = 128;
/// Over all the prompts of a batch.
pub const MAX_CHOICES: usize = 1024;
const MAX_STOPS: usize = 64;
/// For a stop string or a cache salt.
const MAX_STRING_BYTES: usize = 1024;
const MAX_STOP_TOKENS: usize = 256;
const MAX_BIASES: usize = 1024;
/// Each choice has its own copy of its prompt.
const MAX_PROMPT_TOKENS: usize = 1 << 24;
/// Log-probabilities that are held at once, alternatives included.
pub const MAX_SCORES: usize = 1 << 22;

impl Request {
    /// The checks that need no model.
    pub(super) fn check_limits(&self) -> Result<()> {
        let refuse = |field: &str, fault: bool, cause: &str| {
            if fault { Err(Error::invalid(field, cause)) } else { Ok(()) }
        };
        let (n, prompts) = (self.n.unwrap_or(1) as usize, self.prompts.len());
        let is_chat = self.prompts.iter().any(|prompt| prompt.chat().is_some());
        refuse("prompt", prompts == 0, "is required")?;
        refuse("batch", is_chat && prompts > 1, "may hold only text and ids")?;
        refuse("n", n == 0, "must be at least 1")?;
        let scored = self.echo || self.prompt_logprobs.is_some();
        let cause = "must be at least 1, unless `echo` or `prompt_logprobs` is set";
        refuse("max_tokens", self.max_tokens == Some(0) && !scored, cause)?;
        let over = self.max_tokens.is_some_and(|most| self.min_tokens > most);
        refuse("min_tokens", over, "must be at most `max_tokens`")?;
        let unknown = self.logit_bias.values().any(|bias| bias.is_nan());
        refuse("logit_bias", unknown, "must hold numbers")?;
        refuse("cache_salt", self.cache_salt.as_deref() == Some(""), "must not be empty")?;

        let (top, asked) = (MAX_TOP_LOGPROBS.into(), |count: Option<u32>| count.unwrap_or(0) as _);
        let longest_stop = self.stop.iter().map(String::len).max().unwrap_or(0);
        let salt = self.cache_salt.as_ref().map_or(0, String::len);
        let logprobs = if is_chat { "top_logprobs" } else { "logprobs" };
        let limits = [
            ("n", n, MAX_N, "choices"),
            ("prompt", n * prompts, MAX_CHOICES, "choices in a batch"),
            (logprobs, asked(self.logprobs), top, "alternatives"),
            ("prompt_logprobs", asked(self.prompt_logprobs), top, "alternatives"),
            ("stop", self.stop.len(), MAX_STOPS, "strings"),
            ("stop", longest_stop, MAX_STRING_BYTES, "bytes in a string"),
            ("stop_token_ids", self.stop_token_ids.len(), MAX_STOP_TOKENS, "ids"),
            ("logit_bias", self.logit_bias.len(), MAX_BIASES, "ids"),
            ("cache_salt", salt, MAX_STRING_BYTES, "bytes"),
        ];
        within(limits)
    }

    /// The checks that need the prompts' lengths.
    pub(super) fn check_products(&self, prompts: &[Tokenized]) -> Result<()> {
        let tokens = prompts.iter().map(|prompt| prompt.ids.len()).sum::<usize>();
        let tokens = tokens * self.n.unwrap_or(1) as usize;
        let scores = self.prompt_alternatives().map_or(0, |top| tokens * (1 + top as usize));
        let field = if self.prompt_logprobs.is_some() { "prompt_logprobs" } else { "logprobs" };
        within([
            ("n", tokens, MAX_PROMPT_TOKENS, "prompt tokens over all choices"),
            (field, scores, MAX_SCORES, "log-probabilities over all choices"),
        ])
    }
}

/// Each of `limits` is a field, its count, the most that it may be, and their unit.
fn within<const N: usize>(limits: [(&str, usize, usize, &str); N]) -> Result<()> {
    match limits.into_iter().find(|(_, count, limit, _)| count > limit) {
        Some((field, _, limit, unit)) => {
            Err(Error::invalid(field, format!("is over the limit of {limit} {unit}")))
        }
        None => Ok(()),
    }
}
