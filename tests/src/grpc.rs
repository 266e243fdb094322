//! A request through `baton.v1.Inference`.

use baton_proto::v1::generate_request::Constraint;
use baton_proto::v1::inference_client::InferenceClient;
use baton_proto::v1::{self, FinishReason, GenerateRequest, ToolChoice, prompt::Kind};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tonic::transport::Channel;

use crate::{Refused, Reply, Score};

/// The gRPC form of an OpenAI body.
pub fn generate_request(body: &Value) -> GenerateRequest {
    let (prompt, batch) = match body["prompt"].as_array() {
        Some(batch) if batch.iter().any(|item| !item.is_number()) => {
            (None, batch.iter().map(|item| prompt(item, body)).collect())
        }
        _ => (Some(prompt(&body["prompt"], body)), Vec::new()),
    };
    let structured = &body["structured_outputs"];
    let schema = structured.get("json").map(Value::to_string).map(Constraint::JsonSchema);
    let regex = field::<Option<_>>(structured, "regex").map(Constraint::Regex);
    let grammar = field::<Option<_>>(structured, "grammar").map(Constraint::Grammar);
    GenerateRequest {
        model: field(body, "model"),
        prompt,
        batch,
        n: field(body, "n"),
        max_tokens: field(body, "max_tokens"),
        min_tokens: field(body, "min_tokens"),
        temperature: field(body, "temperature"),
        top_k: field(body, "top_k"),
        top_p: field(body, "top_p"),
        min_p: field(body, "min_p"),
        presence_penalty: field(body, "presence_penalty"),
        frequency_penalty: field(body, "frequency_penalty"),
        repetition_penalty: field(body, "repetition_penalty"),
        logit_bias: field(body, "logit_bias"),
        constraint: schema.or(regex).or(grammar),
        seed: field(body, "seed"),
        stop: field(body, "stop"),
        stop_token_ids: field(body, "stop_token_ids"),
        ignore_eos: field(body, "ignore_eos"),
        include_stop_str_in_output: field(body, "include_stop_str_in_output"),
        skip_special_tokens: field(body, "skip_special_tokens"),
        add_special_tokens: field(body, "add_special_tokens"),
        logprobs: field(body, "logprobs"),
        prompt_logprobs: field(body, "prompt_logprobs"),
        echo: field(body, "echo"),
        priority: field(body, "priority"),
        cache_salt: field(body, "cache_salt"),
    }
}

/// With no `given` prompt, it is the chat in `body`.
fn prompt(given: &Value, body: &Value) -> v1::Prompt {
    let json = |key| body.get(key).map(Value::to_string).unwrap_or_default();
    let choice = body["tool_choice"].as_str().unwrap_or("auto").to_uppercase();
    let kind = match given {
        Value::String(text) => Kind::Text(text.clone()),
        Value::Array(_) => Kind::TokenIds(v1::TokenIds { ids: Vec::deserialize(given).unwrap() }),
        _ => Kind::Chat(v1::Chat {
            messages: field::<Vec<Value>>(body, "messages").iter().map(message).collect(),
            tools_json: json("tools"),
            tool_choice: ToolChoice::from_str_name(&format!("TOOL_CHOICE_{choice}"))
                .unwrap()
                .into(),
            tool_name: field(&body["tool_choice"]["function"], "name"),
            parallel_tool_calls: field(body, "parallel_tool_calls"),
            template_kwargs_json: json("chat_template_kwargs"),
            add_generation_prompt: field(body, "add_generation_prompt"),
            continue_final_message: field(body, "continue_final_message"),
        }),
    };
    v1::Prompt { kind: Some(kind) }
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
        let choice = reply.open(delta.index as usize);
        if delta.finish_reason() != FinishReason::Unspecified {
            let name = delta.finish_reason().as_str_name();
            choice.finish = name.trim_start_matches("FINISH_REASON_").to_lowercase();
        }
        choice.text.extend([delta.prompt_text, delta.text]);
        choice.reasoning.push_str(&delta.reasoning);
        delta.tool_calls.iter().for_each(|call| choice.call(&call.name, &call.arguments));
        choice.ids.extend(delta.token_ids);
        choice.scores.extend(delta.prompt_logprobs.iter().chain(&delta.logprobs).filter_map(score));
        let usage = delta.usage.unwrap_or_default();
        (reply.prompt_tokens, reply.completion_tokens, reply.cached_tokens) =
            (usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens);
    }
    Ok(reply)
}

fn score(scored: &v1::TokenLogprobs) -> Option<Score> {
    Some(Score { logprob: scored.token.as_ref()?.logprob?, best: scored.top[0].logprob() })
}
