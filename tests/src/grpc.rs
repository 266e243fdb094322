//! A request through `baton.v1.Inference`.

use baton_proto::v1::inference_client::InferenceClient;
use baton_proto::v1::{self, FinishReason, GenerateRequest, prompt::Kind};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tonic::transport::Channel;

use crate::{Refused, Reply, Score};

/// The gRPC form of an OpenAI body.
pub fn generate_request(body: &Value) -> GenerateRequest {
    let kind = match &body["prompt"] {
        Value::String(text) => Kind::Text(text.clone()),
        Value::Array(_) => Kind::TokenIds(v1::TokenIds { ids: field(body, "prompt") }),
        _ => Kind::Chat(v1::Chat {
            messages: field::<Vec<Value>>(body, "messages").iter().map(message).collect(),
            tools_json: body.get("tools").map(Value::to_string).unwrap_or_default(),
        }),
    };
    GenerateRequest {
        model: field(body, "model"),
        prompt: Some(v1::Prompt { kind: Some(kind) }),
        max_tokens: field(body, "max_tokens"),
        temperature: field(body, "temperature"),
        top_k: field(body, "top_k"),
        top_p: field(body, "top_p"),
        seed: field(body, "seed"),
        stop: field(body, "stop"),
        stop_token_ids: field(body, "stop_token_ids"),
        ignore_eos: field(body, "ignore_eos"),
        logprobs: field(body, "logprobs"),
        echo: field(body, "echo"),
    }
}

fn message(turn: &Value) -> v1::ChatMessage {
    let (role, content) = (field(turn, "role"), field(turn, "content"));
    v1::ChatMessage { role, content, ..Default::default() }
}

fn field<T: DeserializeOwned + Default>(object: &Value, key: &str) -> T {
    object.get(key).map(|value| T::deserialize(value).unwrap()).unwrap_or_default()
}

pub async fn ask(mut client: InferenceClient<Channel>, body: &Value) -> Result<Reply, Refused> {
    let refused = |status: tonic::Status| Refused {
        status: format!("{:?}", status.code()),
        message: status.message().into(),
    };
    let mut stream = client.generate(generate_request(body)).await.map_err(refused)?.into_inner();
    let mut reply = Reply::default();
    while let Some(delta) = stream.message().await.map_err(refused)? {
        assert_eq!(reply.finish, "", "a message came after the finish reason");
        reply.finish = match delta.finish_reason() {
            FinishReason::Unspecified => String::new(),
            FinishReason::Stop => "stop".into(),
            FinishReason::Length => "length".into(),
        };
        reply.text.extend([delta.prompt_text, delta.text]);
        reply.ids.extend(delta.token_ids);
        reply.scores.extend(delta.prompt_logprobs.iter().chain(&delta.logprobs).filter_map(score));
        let usage = delta.usage.unwrap_or_default();
        (reply.prompt_tokens, reply.completion_tokens, reply.cached_tokens) =
            (usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens);
    }
    Ok(reply)
}

fn score(scored: &v1::TokenLogprobs) -> Option<Score> {
    Some(Score { logprob: scored.token.as_ref()?.logprob?, best: scored.top[0].logprob() })
}
