//! A request as either protocol delivers it, and the checks that turn it into jobs. Nothing
//! reaches the coordinator but through [`Request::validate`].

mod draw;
mod limits;
mod prompt;

use std::collections::BTreeMap;
use std::sync::Arc;

use baton_coordinator::Job;
use serde_json::Value;

use crate::constraint::{self, Constraint, Draft, Tools};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::text::Stops;
use crate::transcript::Style;
use crate::turn::Thinking;
pub use draw::Draw;
pub use limits::{MAX_CHOICES, MAX_SCORES};
pub use prompt::{Prompt, Tokenized};

/// Enough to ban a token or to force it.
const LARGEST_BIAS: f32 = 100.0;

/// What a client asked for, unchecked. `inference.proto` explains the fields.
#[derive(Clone, Debug)]
pub struct Request {
    /// Empty for whichever is served.
    pub model: String,
    pub prompts: Vec<Prompt>,
    pub add_special_tokens: Option<bool>,
    pub n: Option<u32>,
    pub max_tokens: Option<u32>,
    pub min_tokens: u32,
    pub draw: Draw,
    pub seed: Option<u64>,
    pub logit_bias: BTreeMap<u32, f32>,
    pub constraint: Option<Constraint>,
    pub stop: Vec<String>,
    pub stop_token_ids: Vec<u32>,
    pub ignore_eos: bool,
    pub include_stop: bool,
    pub skip_special_tokens: bool,
    pub logprobs: Option<u32>,
    pub prompt_logprobs: Option<u32>,
    pub echo: bool,
    pub priority: i32,
    pub cache_salt: Option<String>,
}

/// A request that only its grammar and the cluster's own limits can still have refused.
pub struct Valid {
    pub prompts: Vec<Tokenized>,
    /// Choices for each of those.
    pub n: u32,
    /// What the job of every choice has, which is all but its prompt and its seed.
    pub job: Job,
    pub seed: Option<u64>,
    pub style: Arc<Style>,
}

impl Request {
    /// Takes time in proportion to the prompts.
    pub fn validate(mut self, model: &Model) -> Result<Valid> {
        model.check_name(&self.model)?;
        self.stop.retain(|stop| !stop.is_empty());
        self.check_limits()?;
        model.check_ids("stop_token_ids", &self.stop_token_ids)?;
        model.check_ids("logit_bias", self.logit_bias.keys())?;
        let (sampling, mut rules) = self.draw.over(model.defaults)?;
        let bias = |(&id, bias): (&u32, &f32)| (id, bias.clamp(-LARGEST_BIAS, LARGEST_BIAS));
        rules.logit_bias = self.logit_bias.iter().map(bias).collect();
        rules.min_tokens = self.min_tokens;

        let chat = self.prompts[0].chat();
        let tools = match chat {
            Some(chat) => Tools::new(&chat.tools, &chat.tool_choice, model.template()?.calls)?,
            None => None,
        };
        let tokenize = |prompt: &Prompt| prompt.tokenize(model, self.add_special_tokens);
        let prompts = self.prompts.iter().map(tokenize).collect::<Result<Vec<_>>>()?;
        self.check_products(&prompts)?;
        let prompt_logprobs = self.prompt_alternatives();
        let thinking = match &prompts[0].text {
            Some(text) if chat.is_some() && model.template()?.thinks => Thinking::after(text),
            _ => Thinking::No,
        };
        let single = chat.is_some_and(|chat| chat.single_call);
        let offer = tools.as_ref().map(|tools| tools.offer(single, self.constraint.is_some()));
        let draft = constraint::draft(self.constraint, tools.as_ref(), thinking, &model.tokenizer)?;

        let mut stop_tokens = self.stop_token_ids;
        // A grammar that is complete allows nothing else.
        if !self.ignore_eos || draft.is_some() {
            stop_tokens.extend(&model.eos);
        }
        let mut grammar_field = "";
        if let Some(Draft { field, lark }) = draft {
            if stop_tokens.is_empty() {
                let cause = "needs `stop_token_ids`, as the model has no end-of-sequence token";
                return Err(Error::invalid(field, cause));
            }
            (grammar_field, rules.grammar) = (field, Some(lark.into()));
        }
        let job = Job {
            prompt: Vec::new(),
            generated: 0,
            max_tokens: self.max_tokens,
            sampling,
            rules,
            stop_tokens,
            logprobs: self.logprobs.map(|count| count as u8),
            prompt_logprobs: prompt_logprobs.map(|count| count as u8),
            priority: self.priority,
            cache_salt: self.cache_salt,
            has_deadline: false,
            span: tracing::Span::current(),
        };
        let Self { n, seed, stop, include_stop, skip_special_tokens, echo, .. } = self;
        let style = Style {
            stops: Stops::new(&stop),
            include_stop,
            skip_special_tokens,
            echo,
            thinking,
            offer,
            grammar_field,
        };
        Ok(Valid { prompts, n: n.unwrap_or(1), job, seed, style: style.into() })
    }

    /// How many come with each token of a prompt, if those are scored.
    fn prompt_alternatives(&self) -> Option<u32> {
        self.prompt_logprobs.or(self.logprobs.filter(|_| self.echo))
    }
}

/// Whether a setting is null or has the value that does nothing, whose JSON is `neutral`.
pub fn is_neutral(value: &Value, neutral: &str) -> bool {
    let written = value.as_f64().map_or_else(|| value.to_string(), |number| number.to_string());
    value.is_null() || written == neutral
}
