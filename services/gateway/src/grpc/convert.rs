//! From the gateway's deltas and errors to the messages and statuses of `baton.v1`.

use baton_proto::v1;
use baton_proto::v1::generate_response::StopReason;
use tonic::{Code, Status};

use crate::delta::{Delta, Finish, Score, Stop, milliseconds};
use crate::error::Error;
use crate::text::Tokenizer;
use crate::turn::Call;

pub fn response(delta: Delta, tokenizer: &Tokenizer) -> v1::GenerateResponse {
    let entry = |id, logprob| v1::Logprob { id, piece: tokenizer.bytes(id).to_vec(), logprob };
    let scored = |score: &Score| v1::TokenLogprobs {
        token: Some(entry(score.id, score.logprob)),
        top: score.top.iter().map(|&(id, logprob)| entry(id, Some(logprob))).collect(),
    };
    let call = |Call { index, id, name, arguments }| {
        let (id, name) = (id.unwrap_or_default(), name.unwrap_or_default());
        v1::ToolCall { index, id, name, arguments }
    };
    let finish_reason = match delta.finish {
        None => v1::FinishReason::Unspecified,
        Some(Finish::Stop) => v1::FinishReason::Stop,
        Some(Finish::Length) => v1::FinishReason::Length,
        Some(Finish::ToolCalls) => v1::FinishReason::ToolCalls,
    };
    v1::GenerateResponse {
        index: delta.index,
        prompt_text: delta.echo,
        prompt_logprobs: delta.prompt_scores.iter().map(scored).collect(),
        reasoning: delta.said.reasoning,
        text: delta.said.text,
        tool_calls: delta.said.calls.into_iter().map(call).collect(),
        token_ids: delta.ids,
        logprobs: delta.scores.iter().map(scored).collect(),
        finish_reason: finish_reason.into(),
        stop_reason: delta.stop.map(|stop| match stop {
            Stop::Text(text) => StopReason::StopString(text),
            Stop::Token(id) => StopReason::StopTokenId(id),
        }),
        usage: delta.timing.map(|_| v1::Usage {
            prompt_tokens: delta.usage.prompt,
            completion_tokens: delta.usage.completion,
            cached_tokens: delta.usage.cached,
        }),
        timing: delta.timing.map(|timing| {
            let [queue_ms, prefill_ms, transfer_ms, retry_ms] = milliseconds(timing);
            v1::Timing { queue_ms, prefill_ms, transfer_ms, retry_ms, retries: timing.retries }
        }),
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Invalid { .. } | Error::Malformed(_) | Error::TooLong(_) => {
                Code::InvalidArgument
            }
            Error::UnknownModel { .. } => Code::NotFound,
            Error::TooLarge(_) => Code::OutOfRange,
            Error::Unauthenticated(_) => Code::Unauthenticated,
            Error::Busy(_) => Code::ResourceExhausted,
            Error::Unavailable(_) => Code::Unavailable,
            Error::Internal(_) => Code::Internal,
        };
        Self::new(code, error.message())
    }
}
