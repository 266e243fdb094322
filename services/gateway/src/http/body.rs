//! The JSON bodies of both completion routes, turned into a [`Request`].
//!
//! Known fields are read straight from the bytes, so a prompt of ids is never held as a JSON tree.

use serde::Deserialize;
use serde_json::{Map, Number, Value};

use super::prompt::PromptField;
use super::unsupported;
use crate::error::{Error, Result};
use crate::request::{Draw, Prompt, Request};
use crate::text::Conversation;

/// OpenAI's default for `/v1/completions`.
const COMPLETION_TOKENS: u32 = 16;

/// Which route was called, and so which shape its reply has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    Completions,
    Chat,
}

/// What a body says about the form of its reply.
#[derive(Clone, Copy, Debug)]
pub struct Form {
    pub route: Route,
    pub stream: bool,
    /// A stream ends with a chunk that has usage and no choices.
    pub final_usage: bool,
    /// Every chunk of a stream has the usage so far.
    pub running_usage: bool,
    pub logprobs: bool,
    pub token_ids: bool,
}

#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Body {
    model: Option<String>,
    prompt: Option<PromptField>,
    messages: Option<Vec<Map<String, Value>>>,
    tools: Option<Vec<Map<String, Value>>>,
    tool_choice: Option<Value>,
    max_tokens: Option<u32>,
    max_completion_tokens: Option<u32>,
    temperature: Option<f32>,
    top_k: Option<i64>,
    top_p: Option<f32>,
    seed: Option<Number>,
    stop: Option<StopField>,
    stop_token_ids: Option<Vec<u32>>,
    ignore_eos: Option<bool>,
    logprobs: Option<Value>,
    top_logprobs: Option<u32>,
    echo: Option<bool>,
    return_token_ids: Option<bool>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "must be a string or a list of strings")]
enum StopField {
    One(String),
    Many(Vec<String>),
}

/// Reads a body that was sent to `route`.
pub fn parse(route: Route, json: &[u8]) -> Result<(Request, Form)> {
    let malformed = |error| Error::Malformed(format!("the body is not a valid request: {error}"));
    let mut reader = serde_json::Deserializer::from_slice(json);
    let body: Body = serde_path_to_error::deserialize(&mut reader).map_err(|error| {
        if error.inner().is_data() && error.path().iter().next().is_some() {
            Error::invalid(error.path().to_string(), error.inner())
        } else {
            malformed(error.into_inner())
        }
    })?;
    reader.end().map_err(malformed)?;
    body.into_request(route)
}

impl Body {
    fn into_request(mut self, route: Route) -> Result<(Request, Form)> {
        unsupported::check(&self.others)?;
        let max_tokens = self.max_completion_tokens.or(self.max_tokens);
        let ((prompt, logprobs), max_tokens) = match route {
            Route::Completions => (self.completion()?, max_tokens.or(Some(COMPLETION_TOKENS))),
            Route::Chat => (self.chat()?, max_tokens),
        };
        let seed = self.seed.map(|seed| {
            let bits = seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned));
            bits.ok_or_else(|| Error::invalid("seed", "must be an integer of 64 bits"))
        });
        let request = Request {
            model: self.model.unwrap_or_default(),
            prompt,
            max_tokens,
            draw: Draw { temperature: self.temperature, top_k: self.top_k, top_p: self.top_p },
            seed: seed.transpose()?,
            stop: match self.stop {
                Some(StopField::One(stop)) => vec![stop],
                Some(StopField::Many(stops)) => stops,
                None => Vec::new(),
            },
            stop_token_ids: self.stop_token_ids.unwrap_or_default(),
            ignore_eos: self.ignore_eos.unwrap_or_default(),
            logprobs,
            echo: self.echo.unwrap_or_default(),
        };
        let options = self.stream_options.unwrap_or_default();
        let form = Form {
            route,
            stream: self.stream.unwrap_or_default(),
            final_usage: options.include_usage.unwrap_or_default(),
            running_usage: options.continuous_usage_stats.unwrap_or_default(),
            logprobs: logprobs.is_some(),
            token_ids: self.return_token_ids.unwrap_or_default(),
        };
        Ok((request, form))
    }

    /// The prompt, and how many alternatives are wanted if log-probabilities are.
    fn completion(&mut self) -> Result<(Prompt, Option<u32>)> {
        belongs_to("/v1/chat/completions", "messages", self.messages.is_some())?;
        belongs_to("/v1/chat/completions", "tools", self.tools.is_some())?;
        belongs_to("/v1/chat/completions", "top_logprobs", self.top_logprobs.is_some())?;
        let prompt = self.prompt.take().ok_or_else(|| Error::invalid("prompt", "is required"))?;
        let logprobs = self.logprobs.as_ref().map(u32::deserialize).transpose();
        Ok((prompt.0, logprobs.map_err(|_| Error::invalid("logprobs", "must be a count"))?))
    }

    /// The same for a chat.
    fn chat(&mut self) -> Result<(Prompt, Option<u32>)> {
        belongs_to("/v1/completions", "prompt", self.prompt.is_some())?;
        belongs_to("/v1/completions", "echo", self.echo == Some(true))?;
        let messages =
            self.messages.take().ok_or_else(|| Error::invalid("messages", "is required"))?;
        let tools = match self.tool_choice.as_ref().map_or(Some("auto"), Value::as_str) {
            Some("auto") => self.tools.take().unwrap_or_default(),
            Some("none") => Vec::new(),
            _ => return Err(Error::invalid("tool_choice", "only `auto` and `none` are supported")),
        };
        let logprobs =
            match (self.logprobs.as_ref().map_or(Some(false), Value::as_bool), self.top_logprobs) {
                (Some(true), top) => Some(top.unwrap_or(0)),
                (Some(false), None | Some(0)) => None,
                (Some(false), _) => {
                    return Err(Error::invalid("top_logprobs", "needs `logprobs: true`"));
                }
                (None, _) => return Err(Error::invalid("logprobs", "must be true or false")),
            };
        Ok((Prompt::Chat(Conversation { messages, tools }), logprobs))
    }
}

fn belongs_to(route: &str, field: &str, present: bool) -> Result<()> {
    if present { Err(Error::invalid(field, format!("is only for {route}"))) } else { Ok(()) }
}
