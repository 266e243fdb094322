//! Writes deltas straight to bytes: each as a chunk of a stream, or whole choices as a plain reply.

use std::sync::Arc;

use serde::Serialize;

use super::body::{Form, Route};
use super::error;
use super::logprobs::{self, Logprobs};
use super::shapes::{Choice, Counts, Head, Message, OfPrompt, Reply, ToolCall};
use crate::delta::{Delta, Finish};
use crate::error::Result;
use crate::model::Model;
use crate::request::{Tokenized, Valid};
use crate::turn::Said;

/// Writes the reply to one request.
pub struct Writer {
    model: Arc<Model>,
    form: Form,
    /// The JSON of the fields that never change, without its closing brace.
    head: Vec<u8>,
    /// Choices for each prompt.
    n: usize,
    /// For each prompt, its ids if they are to be sent.
    prompt_ids: Vec<Option<Vec<u32>>>,
    /// For each choice, whether it has had a chunk.
    begun: Vec<bool>,
}

impl Writer {
    pub fn new(model: Arc<Model>, form: Form, request: &Valid) -> Self {
        let (kind, object) = match form.route {
            Route::Completions => ("cmpl", "text_completion"),
            Route::Chat if form.stream => ("chatcmpl", "chat.completion.chunk"),
            Route::Chat => ("chatcmpl", "chat.completion"),
        };
        let id = format!("{kind}-{:032x}", fastrand::u128(..));
        let created = jiff::Timestamp::now().as_second();
        let mut head = to_json(&Head { id, object, created, model: &model.name });
        head.pop();
        // A stream's first token does not wait behind ids that the client itself sent.
        let ids = |Tokenized { ids, text }: &Tokenized| {
            (form.token_ids && (text.is_some() || !form.stream)).then(|| ids.clone())
        };
        let (n, prompt_ids) = (request.n as usize, request.prompts.iter().map(ids).collect());
        Self { model, form, head, n, prompt_ids, begun: vec![false; n * request.prompts.len()] }
    }

    /// The body of a reply that is not streamed.
    pub fn whole(&self, choices: &[Delta], usage: Counts) -> Vec<u8> {
        let (mut out, prompt) = (Vec::new(), self.of_prompt(Route::Chat, &choices[0]));
        let choices: Vec<_> = choices.iter().map(|delta| self.choice(delta)).collect();
        self.write(&mut out, Reply { choices: &choices, usage: Some(usage), prompt });
        out
    }

    /// The events for the next item of a stream. None if the client would learn nothing from them.
    pub fn events(&mut self, item: &Result<Delta>) -> Option<Vec<u8>> {
        let mut out = Vec::with_capacity(self.head.len() + 256);
        out.extend_from_slice(b"data: ");
        match item {
            Ok(delta) => {
                let Form { token_ids, logprobs, running_usage, final_usage, .. } = self.form;
                let silent = delta.said.is_empty() && delta.echo.is_empty();
                if silent && delta.finish.is_none() && !(token_ids || logprobs || running_usage) {
                    return None;
                }
                let usage = || Counts::new(delta.usage, delta.timing);
                let (choices, prompt) = (&[self.choice(delta)], self.of_prompt(Route::Chat, delta));
                self.write(&mut out, Reply { choices, usage: running_usage.then(usage), prompt });
                self.begun[delta.index as usize] = true;
                if delta.timing.is_none() {
                    out.extend_from_slice(b"\n\n");
                    return Some(out);
                }
                if final_usage {
                    out.extend_from_slice(b"\n\ndata: ");
                    self.write(
                        &mut out,
                        Reply { choices: &[], usage: Some(usage()), prompt: None },
                    );
                }
            }
            Err(failure) => out.extend(to_json(&error::describe(failure).1)),
        }
        out.extend_from_slice(b"\n\ndata: [DONE]\n\n");
        Some(out)
    }

    /// One object of the head's fields and then the reply's, whose opening brace becomes a comma.
    fn write(&self, out: &mut Vec<u8>, reply: Reply) {
        out.extend_from_slice(&self.head);
        let brace = out.len();
        write_json(out, &reply);
        out[brace] = b',';
    }

    fn choice<'a>(&'a self, delta: &'a Delta) -> Choice<'a> {
        let Form { route, stream, logprobs, token_ids, .. } = self.form;
        let text = || match &*delta.echo {
            "" => (&delta.said.text).into(),
            echo => [echo, &delta.said.text].concat().into(),
        };
        Choice {
            index: delta.index,
            text: (route == Route::Completions).then(text),
            message: (route == Route::Chat && !stream).then(|| self.message(delta)),
            delta: (route == Route::Chat && stream).then(|| self.message(delta)),
            logprobs: logprobs.then(|| Logprobs::new(self.form, delta, &self.model.tokenizer)),
            finish_reason: delta.finish,
            stop_reason: delta.finish.map(|_| &delta.stop),
            token_ids: token_ids.then_some(&delta.ids),
            prompt: self.of_prompt(Route::Completions, delta),
        }
    }

    fn message<'a>(&self, delta: &'a Delta) -> Message<'a> {
        let Said { reasoning, text, calls } = &delta.said;
        let calling = !calls.is_empty() || delta.finish == Some(Finish::ToolCalls);
        let reasoning = if self.form.reasoning { reasoning } else { "" };
        Message {
            role: (!self.begun[delta.index as usize]).then_some("assistant"),
            content: Some(&**text).filter(|text| !(text.is_empty() && calling)),
            reasoning,
            reasoning_content: reasoning,
            tool_calls: calls.iter().map(|call| ToolCall::new(call, self.form.stream)).collect(),
        }
    }

    /// What the start of a choice says of its prompt, if this is the place for it on `route`.
    fn of_prompt(&self, route: Route, delta: &Delta) -> Option<OfPrompt<'_>> {
        let index = delta.index as usize;
        let scores = || logprobs::of_prompt(delta, &self.model.tokenizer);
        (self.form.route == route && !self.begun[index]).then(|| OfPrompt {
            prompt_token_ids: self.prompt_ids[index / self.n].as_deref(),
            prompt_logprobs: self.form.prompt_logprobs.then(scores),
        })
    }
}

pub fn to_json(value: &impl Serialize) -> Vec<u8> {
    let mut out = Vec::new();
    write_json(&mut out, value);
    out
}

fn write_json(out: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(out, value).expect("every key of a reply is a string or a number");
}
