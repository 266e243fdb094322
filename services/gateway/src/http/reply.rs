//! Replies in OpenAI's shapes. A chunk of a stream and a whole reply are both one [`Delta`], written
//! straight to bytes.

use std::sync::Arc;

use serde::Serialize;

use super::body::{Form, Route};
use super::error;
use super::logprobs::Logprobs;
use crate::delta::{Delta, Finish, milliseconds};
use crate::error::Error;
use crate::model::Model;

/// Writes the reply to one request.
pub struct Writer {
    model: Arc<Model>,
    form: Form,
    id: String,
    created: i64,
    /// Whether a chunk has named the assistant's role.
    begun: bool,
}

#[derive(Serialize)]
struct Reply<'a> {
    id: &'a str,
    object: &'static str,
    created: i64,
    model: &'a str,
    choices: &'a [Choice<'a>],
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Counts>,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<Message<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<Message<'a>>,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<&'a [u32]>,
}

#[derive(Clone, Copy, Serialize)]
struct Message<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: &'a str,
}

#[derive(Serialize)]
struct Counts {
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

impl From<&Delta> for Counts {
    fn from(Delta { usage, timing, .. }: &Delta) -> Self {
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

impl Writer {
    pub fn new(model: Arc<Model>, form: Form) -> Self {
        let kind = if form.route == Route::Chat { "chatcmpl" } else { "cmpl" };
        let id = format!("{kind}-{:032x}", fastrand::u128(..));
        Self { model, form, id, created: jiff::Timestamp::now().as_second(), begun: false }
    }

    /// The body of a reply that is not streamed.
    pub fn whole(&self, delta: &Delta) -> Vec<u8> {
        let mut out = Vec::new();
        write_json(&mut out, &self.reply(&[self.choice(delta)], Some(delta)));
        out
    }

    /// The events for the next item of a stream. None if the client would learn nothing from them.
    pub fn events(&mut self, item: &Result<Delta, Error>) -> Option<Vec<u8>> {
        let mut out = Vec::with_capacity(384);
        match item {
            Ok(delta) => {
                let wanted = self.form.token_ids || self.form.logprobs || self.form.running_usage;
                if delta.text.is_empty() && delta.finish.is_none() && !wanted {
                    return None;
                }
                let usage = self.form.running_usage.then_some(delta);
                write_event(&mut out, &self.reply(&[self.choice(delta)], usage));
                self.begun = true;
                if delta.finish.is_none() {
                    return Some(out);
                }
                if self.form.final_usage {
                    write_event(&mut out, &self.reply(&[], Some(delta)));
                }
            }
            Err(failure) => write_event(&mut out, &error::describe(failure).1),
        }
        out.extend_from_slice(b"data: [DONE]\n\n");
        Some(out)
    }

    fn reply<'a>(&'a self, choices: &'a [Choice], usage: Option<&Delta>) -> Reply<'a> {
        let object = match self.form.route {
            Route::Completions => "text_completion",
            Route::Chat if self.form.stream => "chat.completion.chunk",
            Route::Chat => "chat.completion",
        };
        let (id, model, usage) = (&self.id, &self.model.name, usage.map(Counts::from));
        Reply { id, object, created: self.created, model, choices, usage }
    }

    fn choice<'a>(&'a self, delta: &'a Delta) -> Choice<'a> {
        let Form { route, stream, logprobs, token_ids, .. } = self.form;
        let role = (!self.begun).then_some("assistant");
        let message = (route == Route::Chat).then_some(Message { role, content: &delta.text });
        Choice {
            index: 0,
            text: (route == Route::Completions).then_some(&delta.text),
            message: message.filter(|_| !stream),
            delta: message.filter(|_| stream),
            logprobs: logprobs.then(|| Logprobs::new(route, &delta.scores, &self.model.tokenizer)),
            finish_reason: delta.finish.map(|finish| match finish {
                Finish::Stop => "stop",
                Finish::Length => "length",
            }),
            token_ids: token_ids.then_some(&delta.ids),
        }
    }
}

fn write_json(out: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(out, value).expect("every key of a reply is a string");
}

fn write_event(out: &mut Vec<u8>, value: &impl Serialize) {
    out.extend_from_slice(b"data: ");
    write_json(out, value);
    out.extend_from_slice(b"\n\n");
}
