//! Log-probabilities in OpenAI's two shapes: parallel lists for a completion, and a list of objects
//! for a chat.

use std::borrow::Cow;

use serde::{Serialize, Serializer};

use super::body::Route;
use crate::delta::Score;
use crate::text::Tokenizer;

/// What OpenAI gives an impossible token, as JSON has no infinity.
const FLOOR: f32 = -9999.0;

/// The `logprobs` of a choice.
#[derive(Serialize)]
#[serde(untagged)]
pub enum Logprobs<'a> {
    Completion {
        tokens: Vec<Cow<'a, str>>,
        token_logprobs: Vec<Option<f32>>,
        top_logprobs: Vec<Option<ByLabel<'a>>>,
        text_offset: Vec<usize>,
    },
    Chat {
        content: Vec<Entry<'a>>,
    },
}

/// An object from tokens' labels to their scores, best first.
pub struct ByLabel<'a>(Vec<(Cow<'a, str>, f32)>);

/// A token of a chat, or an alternative to one.
#[derive(Serialize)]
pub struct Entry<'a> {
    token: Cow<'a, str>,
    logprob: f32,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Entry<'a>>>,
}

impl<'a> Logprobs<'a> {
    pub fn new(route: Route, scores: &[Score], tokenizer: &'a Tokenizer) -> Self {
        match route {
            Route::Completions => Self::Completion {
                tokens: scores.iter().map(|score| tokenizer.label(score.id)).collect(),
                token_logprobs: scores.iter().map(|s| s.logprob.map(|p| p.max(FLOOR))).collect(),
                top_logprobs: scores.iter().map(|score| ByLabel::new(score, tokenizer)).collect(),
                text_offset: scores.iter().map(|score| score.offset).collect(),
            },
            Route::Chat => {
                let entry = |&(id, logprob): &(u32, f32)| Entry {
                    token: tokenizer.label(id),
                    logprob: logprob.max(FLOOR),
                    bytes: tokenizer.bytes(id),
                    top_logprobs: None,
                };
                let with_top = |score: &Score| Entry {
                    top_logprobs: Some(score.top.iter().map(entry).collect()),
                    ..entry(&(score.id, score.logprob.unwrap_or(FLOOR)))
                };
                Self::Chat { content: scores.iter().map(with_top).collect() }
            }
        }
    }
}

impl<'a> ByLabel<'a> {
    /// The alternatives and the token itself. Where two share a label, the likelier has it.
    fn new(score: &Score, tokenizer: &'a Tokenizer) -> Option<Self> {
        let mut entries = Vec::with_capacity(score.top.len() + 1);
        for &(id, logprob) in score.top.iter().chain([&(score.id, score.logprob?)]) {
            let label = tokenizer.label(id);
            if entries.iter().all(|(taken, _)| *taken != label) {
                entries.push((label, logprob.max(FLOOR)));
            }
        }
        Some(Self(entries))
    }
}

impl Serialize for ByLabel<'_> {
    fn serialize<S: Serializer>(&self, writer: S) -> Result<S::Ok, S::Error> {
        writer.collect_map(self.0.iter().map(|(label, logprob)| (label, logprob)))
    }
}
