//! Between the messages of `baton.v1` and the gateway's own types.

use baton_proto::v1;
use baton_proto::v1::prompt::Kind;
use serde_json::{Map, Value};
use tonic::{Code, Status};

use crate::delta::{Delta, Finish, Score, milliseconds};
use crate::error::{Error, Result};
use crate::request::{Draw, Prompt, Request};
use crate::text::{Conversation, Tokenizer};

pub fn request(request: v1::GenerateRequest) -> Result<Request> {
    let v1::GenerateRequest { temperature, top_k, top_p, .. } = request;
    Ok(Request {
        model: request.model,
        prompt: prompt(request.prompt)?,
        max_tokens: request.max_tokens,
        draw: Draw { temperature, top_k: top_k.map(i64::from), top_p },
        seed: request.seed,
        stop: request.stop,
        stop_token_ids: request.stop_token_ids,
        ignore_eos: request.ignore_eos,
        logprobs: request.logprobs,
        echo: request.echo,
    })
}

pub fn prompt(prompt: Option<v1::Prompt>) -> Result<Prompt> {
    match prompt.and_then(|prompt| prompt.kind) {
        Some(Kind::Text(text)) => Ok(Prompt::Text(text)),
        Some(Kind::TokenIds(tokens)) => Ok(Prompt::Ids(tokens.ids)),
        Some(Kind::Chat(chat)) => Ok(Prompt::Chat(Conversation {
            messages: chat.messages.into_iter().map(message).collect::<Result<_>>()?,
            tools: objects("tools_json", &chat.tools_json)?,
        })),
        None => Err(Error::invalid("prompt", "is required")),
    }
}

fn message(message: v1::ChatMessage) -> Result<Map<String, Value>> {
    let calls = objects("tool_calls_json", &message.tool_calls_json)?;
    let fields = [
        ("role", Some(message.role.into())),
        ("content", Some(message.content.into())),
        ("name", message.name.map(Value::from)),
        ("tool_calls", (!calls.is_empty()).then(|| calls.into())),
        ("tool_call_id", message.tool_call_id.map(Value::from)),
    ];
    Ok(fields.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect())
}

fn objects(field: &str, json: &str) -> Result<Vec<Map<String, Value>>> {
    serde_json::from_str(if json.is_empty() { "[]" } else { json })
        .map_err(|error| Error::invalid(field, format!("must be a JSON array of objects: {error}")))
}

pub fn response(delta: Delta, tokenizer: &Tokenizer) -> v1::GenerateResponse {
    let entry = |id, logprob| v1::Logprob { id, piece: tokenizer.bytes(id).to_vec(), logprob };
    let scored = |score: &Score| v1::TokenLogprobs {
        token: Some(entry(score.id, score.logprob)),
        top: score.top.iter().map(|&(id, logprob)| entry(id, Some(logprob))).collect(),
    };
    let logprobs = delta.scores.iter().map(scored).collect();
    if delta.echoed {
        let (prompt_text, prompt_logprobs) = (delta.text, logprobs);
        return v1::GenerateResponse { prompt_text, prompt_logprobs, ..Default::default() };
    }
    let finish_reason = match delta.finish {
        None => v1::FinishReason::Unspecified,
        Some(Finish::Stop) => v1::FinishReason::Stop,
        Some(Finish::Length) => v1::FinishReason::Length,
    };
    v1::GenerateResponse {
        text: delta.text,
        token_ids: delta.ids,
        logprobs,
        finish_reason: finish_reason.into(),
        usage: delta.finish.map(|_| v1::Usage {
            prompt_tokens: delta.usage.prompt,
            completion_tokens: delta.usage.completion,
            cached_tokens: delta.usage.cached,
        }),
        timing: delta.timing.map(|timing| {
            let [queue_ms, prefill_ms, transfer_ms, retry_ms] = milliseconds(timing);
            v1::Timing { queue_ms, prefill_ms, transfer_ms, retry_ms, retries: timing.retries }
        }),
        ..Default::default()
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Invalid { .. } | Error::Malformed(_) | Error::TooLong(_) => {
                Code::InvalidArgument
            }
            Error::UnknownModel { .. } => Code::NotFound,
            Error::TooLarge => Code::OutOfRange,
            Error::Busy(_) => Code::ResourceExhausted,
            Error::Unavailable(_) => Code::Unavailable,
            Error::Internal(_) => Code::Internal,
        };
        Self::new(code, error.message())
    }
}
