//! A request as either protocol delivers it, and the checks that turn it into a job. Nothing
//! reaches the coordinator but through [`Request::validate`].

use baton_coordinator::Job;
use baton_model::{MAX_TOP_LOGPROBS, Sampling};
use serde::Deserialize;
use serde_json::Value;

use crate::error::{Error, Result};
use crate::model::Model;
use crate::text::Conversation;

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_STOP_TOKENS: usize = 256;
/// Below this a draw is as good as greedy, and dividing by it risks an overflow.
const COLDEST: f32 = 1e-5;

/// What a client asked for, unchecked.
#[derive(Clone, Debug)]
pub struct Request {
    /// Empty for whichever is served.
    pub model: String,
    pub prompt: Prompt,
    pub max_tokens: Option<u32>,
    pub draw: Draw,
    pub seed: Option<u64>,
    pub stop: Vec<String>,
    pub stop_token_ids: Vec<u32>,
    pub ignore_eos: bool,
    /// If set, log-probabilities are wanted, with this many alternatives.
    pub logprobs: Option<u32>,
    pub echo: bool,
}

/// What the model is asked to continue.
#[derive(Clone, Debug)]
pub enum Prompt {
    Text(String),
    Chat(Conversation),
    Ids(Vec<u32>),
}

/// The sampling settings that a request or `generation_config.json` may give.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct Draw {
    pub temperature: Option<f32>,
    /// Zero and -1 both keep all.
    pub top_k: Option<i64>,
    pub top_p: Option<f32>,
}

/// A prompt in ids, all inside the vocabulary.
#[derive(Clone, Debug)]
pub struct Tokenized {
    pub ids: Vec<u32>,
    /// What they were made from, unless they came as ids.
    pub text: Option<String>,
}

/// A request that only the cluster's own limits can still refuse.
pub struct Valid {
    pub job: Job,
    /// None is empty.
    pub stops: Vec<String>,
    /// The prompt, if the reply starts with it.
    pub echo: Option<Tokenized>,
}

impl Request {
    /// Takes time in proportion to the prompt.
    pub fn validate(mut self, model: &Model) -> Result<Valid> {
        model.check_name(&self.model)?;
        let seed = self.seed.unwrap_or_else(|| fastrand::u64(..));
        let sampling = self.draw.over(Sampling { seed, ..model.sampling })?;
        if self.max_tokens == Some(0) && !self.echo {
            return Err(Error::invalid("max_tokens", "must be at least 1, unless `echo` is set"));
        }
        if self.logprobs > Some(MAX_TOP_LOGPROBS.into()) {
            let field =
                if matches!(self.prompt, Prompt::Chat(_)) { "top_logprobs" } else { "logprobs" };
            return Err(Error::invalid(field, format!("must be at most {MAX_TOP_LOGPROBS}")));
        }
        let logprobs = self.logprobs.map(|count| count as u8);

        self.stop.retain(|stop| !stop.is_empty());
        if self.stop.len() > MAX_STOPS || self.stop.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
            let cause =
                format!("may hold up to {MAX_STOPS} strings of up to {MAX_STOP_BYTES} bytes");
            return Err(Error::invalid("stop", cause));
        }
        let mut stop_tokens = self.stop_token_ids;
        if stop_tokens.len() > MAX_STOP_TOKENS {
            return Err(Error::invalid(
                "stop_token_ids",
                format!("may hold up to {MAX_STOP_TOKENS} ids"),
            ));
        }
        check_ids("stop_token_ids", &stop_tokens, model)?;
        if !self.ignore_eos {
            stop_tokens.extend(&model.eos);
        }

        let prompt = self.prompt.tokenize(model)?;
        let echo = self.echo.then(|| prompt.clone());
        let job = Job {
            prompt: prompt.ids,
            max_tokens: self.max_tokens,
            sampling,
            stop_tokens,
            logprobs,
            prompt_logprobs: logprobs.filter(|_| self.echo),
            generated: 0,
            rules: Default::default(),
            priority: 0,
            cache_salt: None,
            has_deadline: false,
            span: tracing::Span::current(),
        };
        Ok(Valid { job, stops: self.stop, echo })
    }
}

impl Prompt {
    /// Only plain text gains the tokenizer's special tokens: a template writes its own.
    pub fn tokenize(self, model: &Model) -> Result<Tokenized> {
        let encode = |text: String, add_special_tokens| {
            let ids = model.tokenizer.encode(&text, add_special_tokens);
            ids.map(|ids| Tokenized { ids, text: Some(text) })
                .map_err(|error| Error::invalid("prompt", format!("cannot be tokenized: {error}")))
        };
        let prompt = match (self, &model.template) {
            (Self::Ids(ids), _) => Tokenized { ids, text: None },
            (Self::Text(text), _) => encode(text, true)?,
            (Self::Chat(chat), Some(template)) => encode(template.render(chat)?, false)?,
            (Self::Chat(_), None) => {
                let cause = "the model has no chat template; send a plain prompt instead";
                return Err(Error::invalid("messages", cause));
            }
        };
        check_ids("prompt", &prompt.ids, model)?;
        Ok(prompt)
    }
}

impl Draw {
    /// `defaults` with whatever is set here in its place.
    pub fn over(self, defaults: Sampling) -> Result<Sampling> {
        let temperature = self.temperature.unwrap_or(defaults.temperature);
        if !(0.0..f32::INFINITY).contains(&temperature) {
            return Err(Error::invalid("temperature", "must be zero or a positive number"));
        }
        let top_k = match self.top_k {
            None => defaults.top_k,
            Some(..-1) => {
                return Err(Error::invalid("top_k", "must be a count, or 0 or -1 for all"));
            }
            Some(count) => count.try_into().unwrap_or(0),
        };
        let top_p = self.top_p.unwrap_or(defaults.top_p);
        if !(0.0..=1.0).contains(&top_p) {
            return Err(Error::invalid("top_p", "must be from 0 to 1"));
        }
        Ok(Sampling {
            temperature: if temperature < COLDEST { 0.0 } else { temperature },
            // No share of the probability is the likeliest token alone.
            top_k: if top_p == 0.0 { 1 } else { top_k },
            top_p: if top_p == 0.0 { 1.0 } else { top_p },
            ..defaults
        })
    }
}

/// Whether a setting is null or has the value that does nothing, whose JSON is `neutral`.
pub fn is_neutral(value: &Value, neutral: &str) -> bool {
    let written = value.as_f64().map_or_else(|| value.to_string(), |number| number.to_string());
    value.is_null() || written == neutral
}

fn check_ids(field: &str, ids: &[u32], model: &Model) -> Result<()> {
    let Some(id) = ids.iter().find(|&&id| id >= model.vocab) else { return Ok(()) };
    let cause = format!("the id {id} is outside the vocabulary of {} tokens", model.vocab);
    Err(Error::invalid(field, cause))
}
