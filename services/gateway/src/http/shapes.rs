//! The JSON of a reply, or of a chunk of one: OpenAI's fields, and vLLM's beside them.

use std::borrow::Cow;

use serde::Serialize;

use super::logprobs::{Logprobs, PromptLogprobs};
use crate::delta::{Finish, Stop, Usage, milliseconds};
use crate::turn::Call;

/// All but its [`Head`].
#[derive(Serialize)]
pub struct Reply<'a> {
    pub choices: &'a [Choice<'a>],
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Counts>,
    /// A chat has it here, as it has one prompt.
    #[serde(flatten)]
    pub prompt: Option<OfPrompt<'a>>,
}

/// What every chunk of a stream repeats.
#[derive(Serialize)]
pub struct Head<'a> {
    pub id: String,
    pub object: &'static str,
    pub created: i64,
    pub model: &'a str,
}

#[derive(Serialize)]
pub struct Choice<'a> {
    pub index: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<Message<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delta: Option<Message<'a>>,
    pub logprobs: Option<Logprobs<'a>>,
    pub finish_reason: Option<Finish>,
    /// With the finish reason only, and then perhaps null.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_reason: Option<&'a Option<Stop>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_ids: Option<&'a [u32]>,
    #[serde(flatten)]
    pub prompt: Option<OfPrompt<'a>>,
}

#[derive(Serialize)]
pub struct OfPrompt<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_token_ids: Option<&'a [u32]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_logprobs: Option<PromptLogprobs<'a>>,
}

#[derive(Serialize)]
pub struct Message<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<&'static str>,
    pub content: Option<&'a str>,
    /// vLLM's name for it.
    #[serde(skip_serializing_if = "str::is_empty")]
    pub reasoning: &'a str,
    /// DeepSeek's, which vLLM once used.
    #[serde(skip_serializing_if = "str::is_empty")]
    pub reasoning_content: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall<'a>>,
}

#[derive(Serialize)]
pub struct ToolCall<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a str>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    kind: Option<&'static str>,
    function: Function<'a>,
}

#[derive(Serialize)]
struct Function<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<&'a str>,
    arguments: &'a str,
}

#[derive(Serialize)]
pub struct Counts {
    prompt_tokens: u32,
    completion_tokens: u32,
    total_tokens: u32,
    prompt_tokens_details: PromptDetails,
    #[serde(skip_serializing_if = "Option::is_none")]
    timing: Option<Timing>,
}

#[derive(Serialize)]
struct Timing {
    queue_ms: f64,
    prefill_ms: f64,
    transfer_ms: f64,
    retry_ms: f64,
    retries: u32,
}

#[derive(Serialize)]
struct PromptDetails {
    cached_tokens: u32,
}

impl<'a> ToolCall<'a> {
    pub fn new(Call { index, id, name, arguments }: &'a Call, streamed: bool) -> Self {
        let (id, function) = (id.as_deref(), Function { name: name.as_deref(), arguments });
        Self { index: streamed.then_some(*index), id, kind: id.map(|_| "function"), function }
    }
}

impl Counts {
    pub fn new(usage: Usage, timing: Option<baton_coordinator::Timing>) -> Self {
        Self {
            prompt_tokens: usage.prompt,
            completion_tokens: usage.completion,
            total_tokens: usage.prompt + usage.completion,
            prompt_tokens_details: PromptDetails { cached_tokens: usage.cached },
            timing: timing.map(|timing| {
                let [queue_ms, prefill_ms, transfer_ms, retry_ms] = milliseconds(timing);
                Timing { queue_ms, prefill_ms, transfer_ms, retry_ms, retries: timing.retries }
            }),
        }
    }
}
