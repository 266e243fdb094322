//! From the messages of `baton.v1` to the gateway's own requests.

use baton_proto::v1;
use baton_proto::v1::generate_request::Constraint as Given;
use baton_proto::v1::prompt::Kind;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::constraint::{Constraint, Shape};
use crate::error::{Error, Result};
use crate::request::{Draw, Prompt, Request};
use crate::text::{Conversation, Ending, ToolChoice};

const OBJECTS: &str = "array of objects";

pub fn generate(request: v1::GenerateRequest) -> Result<Request> {
    if request.prompt.is_some() && !request.batch.is_empty() {
        return Err(Error::invalid("batch", "cannot be set with `prompt`"));
    }
    let prompts = request.prompt.into_iter().chain(request.batch);
    Ok(Request {
        model: request.model,
        prompts: prompts.map(prompt).collect::<Result<_>>()?,
        add_special_tokens: request.add_special_tokens,
        n: request.n,
        max_tokens: request.max_tokens,
        min_tokens: request.min_tokens,
        draw: Draw {
            temperature: request.temperature,
            top_k: request.top_k.map(i64::from),
            top_p: request.top_p,
            min_p: request.min_p,
            presence_penalty: request.presence_penalty,
            frequency_penalty: request.frequency_penalty,
            repetition_penalty: request.repetition_penalty,
        },
        seed: request.seed,
        logit_bias: request.logit_bias.into_iter().collect(),
        constraint: request.constraint.map(constraint),
        stop: request.stop,
        stop_token_ids: request.stop_token_ids,
        ignore_eos: request.ignore_eos,
        include_stop: request.include_stop_str_in_output,
        skip_special_tokens: request.skip_special_tokens.unwrap_or(true),
        logprobs: request.logprobs,
        prompt_logprobs: request.prompt_logprobs,
        echo: request.echo,
        priority: request.priority,
        cache_salt: request.cache_salt,
    })
}

fn constraint(given: Given) -> Constraint {
    let (field, shape) = match given {
        Given::JsonSchema(json) => ("json_schema", Shape::Schema(json.into())),
        Given::Regex(regex) => ("regex", Shape::Regex(regex)),
        Given::Grammar(grammar) => ("grammar", Shape::Grammar(grammar)),
    };
    Constraint { field, shape }
}

pub fn prompt(prompt: v1::Prompt) -> Result<Prompt> {
    match prompt.kind {
        Some(Kind::Text(text)) => Ok(Prompt::Text(text)),
        Some(Kind::TokenIds(tokens)) => Ok(Prompt::Ids(tokens.ids)),
        Some(Kind::Chat(chat)) => conversation(chat).map(Prompt::Chat),
        None => Err(Error::invalid("prompt", "is required")),
    }
}

fn conversation(chat: v1::Chat) -> Result<Conversation> {
    let tool_choice = match (chat.tool_name, chat.tool_choice.try_into()) {
        (Some(name), _) => ToolChoice::Named(name),
        (None, Ok(v1::ToolChoice::Auto)) => ToolChoice::Auto,
        (None, Ok(v1::ToolChoice::None)) => ToolChoice::None,
        (None, Ok(v1::ToolChoice::Required)) => ToolChoice::Required,
        (None, Err(unknown)) => return Err(Error::invalid("tool_choice", unknown)),
    };
    Ok(Conversation {
        messages: chat.messages.into_iter().map(message).collect::<Result<_>>()?,
        tools: json("tools_json", &chat.tools_json, OBJECTS)?,
        tool_choice,
        single_call: chat.parallel_tool_calls == Some(false),
        variables: json("template_kwargs_json", &chat.template_kwargs_json, "object")?,
        ending: Ending::new(chat.add_generation_prompt, chat.continue_final_message)?,
    })
}

fn message(message: v1::ChatMessage) -> Result<Map<String, Value>> {
    let calls: Vec<Map<_, _>> = json("tool_calls_json", &message.tool_calls_json, OBJECTS)?;
    let fields = [
        ("role", Some(message.role.into())),
        ("content", Some(message.content.into())),
        ("name", message.name.map(Value::from)),
        ("reasoning", message.reasoning.map(Value::from)),
        ("tool_calls", (!calls.is_empty()).then(|| calls.into())),
        ("tool_call_id", message.tool_call_id.map(Value::from)),
    ];
    Ok(fields.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect())
}

/// An empty `text` stands for an empty array or object.
fn json<T: DeserializeOwned + Default>(field: &str, text: &str, what: &str) -> Result<T> {
    let value = if text.is_empty() { Ok(T::default()) } else { serde_json::from_str(text) };
    value.map_err(|error| Error::invalid(field, format!("must be a JSON {what}: {error}")))
}
