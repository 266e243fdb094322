//! Log-probabilities in OpenAI's two shapes, parallel lists for a completion and a list of objects
//! for a chat, and in vLLM's for a prompt.

use std::borrow::Cow;

use serde::{Serialize, Serializer};

use super::body::{Form, Route};
use crate::delta::{Delta, Score};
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
        top_logprobs: Vec<Option<Object<Cow<'a, str>, f32>>>,
        text_offset: Vec<usize>,
    },
    Chat {
        content: Vec<Entry<'a>>,
    },
}

/// For each token of a prompt but the first, an object from ids to their scores.
pub type PromptLogprobs<'a> = Vec<Option<Object<u32, Ranked<'a>>>>;

/// The alternatives to a token, best first, and the token itself.
pub struct Object<K, V>(Vec<(K, V)>);

/// A token of a chat, or an alternative to one.
#[derive(Serialize)]
pub struct Entry<'a> {
    token: Cow<'a, str>,
    logprob: f32,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Entry<'a>>>,
}

#[derive(Serialize)]
pub struct Ranked<'a> {
    logprob: f32,
    /// From 1. Unknown for a token that is not among the alternatives.
    rank: Option<usize>,
    decoded_token: Cow<'a, str>,
}

impl<'a> Logprobs<'a> {
    pub fn new(form: Form, delta: &Delta, tokenizer: &'a Tokenizer) -> Self {
        let label = |id| match form.tokens_as_ids {
            true => format!("token_id:{id}").into(),
            false => tokenizer.label(id),
        };
        let scores = || delta.prompt_scores.iter().filter(|_| form.echo).chain(&delta.scores);
        match form.route {
            Route::Completions => {
                let by_label = |score| Object::new(score, |id, logprob, _| (label(id), logprob));
                Self::Completion {
                    tokens: scores().map(|score| label(score.id)).collect(),
                    token_logprobs: scores().map(|s| s.logprob.map(|p| p.max(FLOOR))).collect(),
                    top_logprobs: scores().map(by_label).collect(),
                    text_offset: scores().map(|score| score.offset).collect(),
                }
            }
            Route::Chat => {
                let entry = |&(id, logprob): &(u32, f32)| Entry {
                    token: label(id),
                    logprob: logprob.max(FLOOR),
                    bytes: tokenizer.bytes(id),
                    top_logprobs: None,
                };
                let with_top = |score: &Score| Entry {
                    top_logprobs: Some(score.top.iter().map(entry).collect()),
                    ..entry(&(score.id, score.logprob.unwrap_or(FLOOR)))
                };
                Self::Chat { content: scores().map(with_top).collect() }
            }
        }
    }
}

pub fn of_prompt<'a>(delta: &Delta, tokenizer: &'a Tokenizer) -> PromptLogprobs<'a> {
    let by_id =
        |id, logprob, rank| (id, Ranked { logprob, rank, decoded_token: tokenizer.label(id) });
    delta.prompt_scores.iter().map(|score| Object::new(score, by_id)).collect()
}

impl<K: PartialEq, V> Object<K, V> {
    /// `entry` takes an id, its score and its rank. Where two share a key, the likelier has it.
    fn new(score: &Score, entry: impl Fn(u32, f32, Option<usize>) -> (K, V)) -> Option<Self> {
        let ranked = score.top.iter().copied().zip((1..).map(Some));
        let mut entries: Vec<(K, V)> = Vec::with_capacity(score.top.len() + 1);
        for ((id, logprob), rank) in ranked.chain([((score.id, score.logprob?), None)]) {
            let (key, value) = entry(id, logprob.max(FLOOR), rank);
            if entries.iter().all(|(taken, _)| *taken != key) {
                entries.push((key, value));
            }
        }
        Some(Self(entries))
    }
}

impl<K: Serialize, V: Serialize> Serialize for Object<K, V> {
    fn serialize<S: Serializer>(&self, writer: S) -> Result<S::Ok, S::Error> {
        writer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}
