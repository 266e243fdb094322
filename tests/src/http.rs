//! A request through the OpenAI routes.

use std::io::{BufRead, BufReader};

use serde_json::{Value, json};
use ureq::Agent;

use crate::{Refused, Reply, Score, with};

fn agent() -> Agent {
    Agent::config_builder().http_status_as_error(false).proxy(None).build().into()
}

pub fn get(address: &str, path: &str) -> (u16, Value) {
    let response = agent().get(format!("http://{address}{path}")).call().unwrap();
    (response.status().as_u16(), response.into_body().read_json().unwrap())
}

pub fn get_text(address: &str, path: &str) -> String {
    let response = agent().get(format!("http://{address}{path}")).call().unwrap();
    assert_eq!(response.status(), 200);
    response.into_body().read_to_string().unwrap()
}

pub fn ask(address: &str, body: &Value, stream: bool) -> Result<Reply, Refused> {
    let chat = body.get("messages").is_some();
    let mut body = with(body, json!({ "return_token_ids": true, "stream": stream }));
    if stream {
        body["stream_options"] = json!({ "include_usage": true });
    }
    if chat && body.get("logprobs").is_some() {
        body["top_logprobs"] = std::mem::replace(&mut body["logprobs"], true.into());
    }
    let route = if chat { "chat/completions" } else { "completions" };
    let response = agent().post(format!("http://{address}/v1/{route}")).send_json(&body).unwrap();
    let status = response.status();

    let mut reply = Reply::default();
    let mut take = |chunk: Value| match chunk["error"]["message"].as_str() {
        Some(message) => Err(Refused { status: status.as_str().into(), message: message.into() }),
        None => {
            append(&mut reply, &chunk);
            Ok(())
        }
    };
    if !stream || !status.is_success() {
        take(response.into_body().read_json().unwrap())?;
        return Ok(reply);
    }
    for line in BufReader::new(response.into_body().into_reader()).lines() {
        match line.unwrap().strip_prefix("data: ") {
            Some("[DONE]") => return Ok(reply),
            Some(event) => take(serde_json::from_str(event).unwrap())?,
            None => {}
        }
    }
    panic!("the stream ended without [DONE]");
}

/// Takes in a plain reply or one chunk, of either route.
fn append(reply: &mut Reply, chunk: &Value) {
    if let Some(usage) = chunk.get("usage") {
        reply.prompt_tokens = count(&usage["prompt_tokens"]);
        reply.completion_tokens = count(&usage["completion_tokens"]);
        reply.cached_tokens = count(&usage["prompt_tokens_details"]["cached_tokens"]);
    }
    for choice in items(&chunk["choices"]) {
        append_choice(reply.open(count(&choice["index"]) as usize), choice);
    }
}

fn append_choice(reply: &mut Reply, choice: &Value) {
    let message = choice.get("message").unwrap_or(&choice["delta"]);
    reply.finish = text(&choice["finish_reason"]).into();
    reply.text.extend([text(&choice["text"]), text(&message["content"])]);
    reply.reasoning.push_str(text(&message["reasoning"]));
    for call in items(&message["tool_calls"]) {
        reply.call(text(&call["function"]["name"]), text(&call["function"]["arguments"]));
    }
    reply.ids.extend(items(&choice["token_ids"]).map(count));

    let logprobs = &choice["logprobs"];
    let listed = items(&logprobs["token_logprobs"]).zip(items(&logprobs["top_logprobs"]));
    let listed = listed.filter_map(|(own, top)| Some((own, top.as_object()?.values().next()?)));
    let of_chat = items(&logprobs["content"]);
    let of_chat = of_chat.map(|entry| (&entry["logprob"], &entry["top_logprobs"][0]["logprob"]));
    let float = |value: &Value| value.as_f64().unwrap() as f32;
    let scores =
        listed.chain(of_chat).map(|(own, best)| Score { logprob: float(own), best: float(best) });
    reply.scores.extend(scores);
}

fn count(number: &Value) -> u32 {
    number.as_u64().unwrap() as u32
}

fn text(text: &Value) -> &str {
    text.as_str().unwrap_or_default()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
