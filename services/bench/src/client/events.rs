//! Reads an OpenAI event stream and counts its tokens: by `token_ids`, else by a running usage.
//! With neither, each piece of text stands for one token until the last usage gives the total.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::reply::{Recorder, Timing};

#[derive(Deserialize)]
struct Event {
    choices: Option<Vec<Choice>>,
    usage: Option<Usage>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Choice {
    token_ids: Option<Vec<IgnoredAny>>,
    text: Option<String>,
    delta: Option<Delta>,
    finish_reason: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Delta {
    content: Option<String>,
    reasoning: Option<String>,
    reasoning_content: Option<String>,
}

#[derive(Deserialize)]
struct Usage {
    prompt_tokens: Option<u32>,
    completion_tokens: Option<u32>,
    prompt_tokens_details: Option<Details>,
    timing: Option<Timing>,
}

#[derive(Deserialize)]
struct Details {
    cached_tokens: Option<u32>,
}

impl Choice {
    fn has_text(&self) -> bool {
        let delta =
            self.delta.iter().flat_map(|d| [&d.content, &d.reasoning, &d.reasoning_content]);
        delta.chain([&self.text]).flatten().any(|text| !text.is_empty())
    }
}

/// One reply's stream.
#[derive(Default)]
pub struct Events {
    /// The start of a line whose end has not come.
    partial: Vec<u8>,
    has_ids: bool,
    /// The latest usage's count.
    reported: Option<u32>,
    finished: bool,
}

impl Events {
    /// Takes the stream's next bytes, wherever they were cut.
    pub fn feed(&mut self, bytes: &[u8], recorder: &mut Recorder) -> Result<()> {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.partial.extend_from_slice(piece);
            if piece.ends_with(b"\n") {
                self.end_line(recorder)?;
            }
        }
        Ok(())
    }

    pub fn finish(mut self, recorder: &mut Recorder) -> Result<()> {
        self.end_line(recorder)?;
        ensure!(self.finished, "the stream ended before the reply did");
        if !self.has_ids {
            recorder.reply.output =
                self.reported.context("the server sent neither token_ids nor usage to count")?;
        }
        Ok(())
    }

    fn end_line(&mut self, recorder: &mut Recorder) -> Result<()> {
        match self.partial.strip_prefix(b"data:").map(<[u8]>::trim_ascii) {
            None | Some(b"") => {}
            Some(b"[DONE]") => self.finished = true,
            Some(json) => {
                let event = serde_json::from_slice(json).context("an event is not OpenAI's")?;
                self.take(event, recorder)?;
            }
        }
        self.partial.clear();
        Ok(())
    }

    fn take(&mut self, event: Event, recorder: &mut Recorder) -> Result<()> {
        if let Some(error) = &event.error {
            bail!("in the stream: {}", error_message(error));
        }
        let total = event.usage.as_ref().and_then(|usage| usage.completion_tokens);
        if let Some(choice) = event.choices.iter().flatten().next() {
            let ids = choice.token_ids.as_ref().map_or(0, Vec::len) as u32;
            self.has_ids |= ids > 0;
            self.finished |= choice.finish_reason.is_some();
            let tokens = match total {
                _ if self.has_ids => ids,
                Some(total) if choice.has_text() || self.reported.is_some() => {
                    total.saturating_sub(recorder.reply.output)
                }
                _ => choice.has_text().into(),
            };
            recorder.arrived(tokens);
        }
        self.reported = total.or(self.reported);
        if let Some(usage) = event.usage {
            let reply = &mut recorder.reply;
            reply.input = usage.prompt_tokens.unwrap_or(reply.input);
            reply.cached = usage.prompt_tokens_details.and_then(|details| details.cached_tokens);
            reply.timing = usage.timing.or(reply.timing);
        }
        Ok(())
    }
}

/// The words of an error object, or all of it if it has another shape.
pub fn error_message(error: &Value) -> String {
    error["message"].as_str().or(error.as_str()).map_or_else(|| error.to_string(), String::from)
}
