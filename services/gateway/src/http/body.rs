//! The JSON bodies of the routes that take a prompt, turned into a [`Request`].
//!
//! Known fields are read straight from the bytes, so a prompt of ids is never held as a JSON tree.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Number, Value};

use super::prompt::Prompts;
use super::structured::{ResponseFormat, Structured};
use super::unsupported;
use crate::error::{Error, Result};
use crate::request::{Draw, Request};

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
    /// The prompt's scores are among the `logprobs`.
    pub echo: bool,
    /// They have a field of their own.
    pub prompt_logprobs: bool,
    /// Scores name their tokens by id.
    pub tokens_as_ids: bool,
    pub token_ids: bool,
    pub reasoning: bool,
}

#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
pub struct Body {
    model: Option<String>,
    prompt: Option<Prompts>,
    add_special_tokens: Option<bool>,
    pub messages: Option<Vec<Map<String, Value>>>,
    pub tools: Option<Vec<Map<String, Value>>>,
    pub tool_choice: Option<Value>,
    pub parallel_tool_calls: Option<bool>,
    pub chat_template_kwargs: Option<Map<String, Value>>,
    pub documents: Option<Vec<Map<String, Value>>>,
    pub reasoning_effort: Option<String>,
    pub add_generation_prompt: Option<bool>,
    pub continue_final_message: Option<bool>,
    n: Option<u32>,
    max_tokens: Option<u32>,
    max_completion_tokens: Option<u32>,
    min_tokens: Option<u32>,
    temperature: Option<f32>,
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    repetition_penalty: Option<f32>,
    logit_bias: Option<BTreeMap<u32, f32>>,
    seed: Option<Number>,
    pub response_format: Option<ResponseFormat>,
    pub structured_outputs: Option<Structured>,
    pub guided_json: Option<Value>,
    pub guided_regex: Option<String>,
    pub guided_choice: Option<Vec<String>>,
    pub guided_grammar: Option<String>,
    stop: Option<StopField>,
    stop_token_ids: Option<Vec<u32>>,
    ignore_eos: Option<bool>,
    include_stop_str_in_output: Option<bool>,
    skip_special_tokens: Option<bool>,
    pub logprobs: Option<Value>,
    pub top_logprobs: Option<u32>,
    prompt_logprobs: Option<u32>,
    echo: Option<bool>,
    priority: Option<i32>,
    cache_salt: Option<String>,
    include_reasoning: Option<bool>,
    return_token_ids: Option<bool>,
    return_tokens_as_token_ids: Option<bool>,
    pub return_token_strs: Option<bool>,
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

/// Reads any body. Only one that fails is read again, more slowly, to name the field at fault.
pub fn read<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(|cause| {
        let mut reader = serde_json::Deserializer::from_slice(json);
        match serde_path_to_error::deserialize::<_, T>(&mut reader) {
            Err(error) if cause.is_data() && error.path().iter().next().is_some() => {
                Error::invalid(error.path().to_string(), cause)
            }
            _ => Error::Malformed(format!("the body is not a valid request: {cause}")),
        }
    })
}

/// Reads a body that was sent to `route`.
pub fn parse(route: Route, json: &[u8]) -> Result<(Request, Form)> {
    read::<Body>(json)?.into_request(route)
}

impl Body {
    pub fn into_request(mut self, route: Route) -> Result<(Request, Form)> {
        unsupported::check("", &self.others)?;
        let max_tokens = self.max_completion_tokens.or(self.max_tokens);
        let (prompts, logprobs, max_tokens) = match route {
            Route::Completions => {
                self.refuse_chat_fields()?;
                let prompts = self.prompt.take().map(|prompts| prompts.0).unwrap_or_default();
                let logprobs = self.logprobs.as_ref().map(u32::deserialize).transpose();
                let logprobs = logprobs.map_err(|_| Error::invalid("logprobs", "must be a count"));
                (prompts, logprobs?, max_tokens.or(Some(COMPLETION_TOKENS)))
            }
            Route::Chat => {
                let given = [("prompt", self.prompt.is_some()), ("echo", self.echo == Some(true))];
                only_for("/v1/completions", given)?;
                (vec![self.chat()?], self.chat_logprobs()?, max_tokens)
            }
        };
        let constraint = self.constraint()?;
        let seed = self.seed.map(|seed| {
            let bits = seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned));
            bits.ok_or_else(|| Error::invalid("seed", "must be an integer of 64 bits"))
        });
        let request = Request {
            model: self.model.unwrap_or_default(),
            prompts,
            add_special_tokens: self.add_special_tokens,
            n: self.n,
            max_tokens,
            min_tokens: self.min_tokens.unwrap_or_default(),
            draw: Draw {
                temperature: self.temperature,
                top_k: self.top_k,
                top_p: self.top_p,
                min_p: self.min_p,
                presence_penalty: self.presence_penalty,
                frequency_penalty: self.frequency_penalty,
                repetition_penalty: self.repetition_penalty,
            },
            seed: seed.transpose()?,
            logit_bias: self.logit_bias.unwrap_or_default(),
            constraint,
            stop: match self.stop {
                Some(StopField::One(stop)) => vec![stop],
                Some(StopField::Many(stops)) => stops,
                None => Vec::new(),
            },
            stop_token_ids: self.stop_token_ids.unwrap_or_default(),
            ignore_eos: self.ignore_eos.unwrap_or_default(),
            include_stop: self.include_stop_str_in_output.unwrap_or_default(),
            skip_special_tokens: self.skip_special_tokens.unwrap_or(true),
            logprobs,
            prompt_logprobs: self.prompt_logprobs,
            echo: self.echo.unwrap_or_default(),
            priority: self.priority.unwrap_or_default(),
            cache_salt: self.cache_salt,
        };
        let options = self.stream_options.unwrap_or_default();
        let form = Form {
            route,
            stream: self.stream.unwrap_or_default(),
            final_usage: options.include_usage.unwrap_or_default(),
            running_usage: options.continuous_usage_stats.unwrap_or_default(),
            logprobs: logprobs.is_some(),
            echo: request.echo,
            prompt_logprobs: self.prompt_logprobs.is_some(),
            tokens_as_ids: self.return_tokens_as_token_ids.unwrap_or_default(),
            token_ids: self.return_token_ids.unwrap_or_default(),
            reasoning: self.include_reasoning.unwrap_or(true),
        };
        if form.stream && form.prompt_logprobs {
            return Err(Error::invalid("prompt_logprobs", "cannot be streamed"));
        }
        Ok((request, form))
    }
}

/// Refuses the first of `fields` that was given.
pub fn only_for<const N: usize>(route: &str, fields: [(&str, bool); N]) -> Result<()> {
    let Some((field, _)) = fields.into_iter().find(|&(_, given)| given) else { return Ok(()) };
    Err(Error::invalid(field, format!("is only for {route}")))
}
