//! The HTTP routes, as bytes on a socket. HTTP/1.0 keeps the replies free of chunk framing.

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use super::checkpoint::*;
use super::rig::{CONTEXT, Rig};
use crate::MAX_REQUEST_BYTES;
use crate::http::body::Route;

pub struct Call(BufReader<TcpStream>);

impl Call {
    async fn raw(rig: &Rig, request: &str) -> Self {
        let mut socket = TcpStream::connect(rig.http).await.unwrap();
        socket.write_all(request.as_bytes()).await.unwrap();
        Self(BufReader::new(socket))
    }

    async fn get(rig: &Rig, path: &str) -> (u16, Value) {
        Self::raw(rig, &format!("GET {path} HTTP/1.0\r\n\r\n")).await.whole().await
    }

    pub async fn post(rig: &Rig, body: Value) -> Self {
        let path =
            if route(&body) == Route::Chat { "v1/chat/completions" } else { "v1/completions" };
        Self::post_to(rig, path, body).await
    }

    async fn post_to(rig: &Rig, path: &str, body: Value) -> Self {
        let body = body.to_string();
        Self::raw(
            rig,
            &format!("POST /{path} HTTP/1.0\r\ncontent-length: {}\r\n\r\n{body}", body.len()),
        )
        .await
    }

    async fn line(&mut self) -> String {
        let mut line = String::new();
        assert_ne!(self.0.read_line(&mut line).await.unwrap(), 0, "the reply was cut short");
        line
    }

    pub async fn status(&mut self) -> u16 {
        let status = self.line().await[9..12].parse().unwrap();
        while self.line().await != "\r\n" {}
        status
    }

    pub async fn whole(mut self) -> (u16, Value) {
        let (status, mut body) = (self.status().await, Vec::new());
        self.0.read_to_end(&mut body).await.unwrap();
        (status, serde_json::from_slice(&body).unwrap())
    }

    /// None for `[DONE]`.
    pub async fn event(&mut self) -> Option<Value> {
        let (line, blank) = (self.line().await, self.line().await);
        assert_eq!(blank, "\n");
        (line != "data: [DONE]\n").then(|| serde_json::from_str(&line["data: ".len()..]).unwrap())
    }
}

/// What `reply` must give as its usage. Its two times cannot be foreseen.
fn usage(prompt: u32, completion: u32, reply: &Value) -> Value {
    let time = |name| reply["usage"]["timing"][name].as_f64().unwrap();
    let timing = json!({ "queue_ms": time("queue_ms"), "prefill_ms": time("prefill_ms"),
                         "transfer_ms": 0.0, "retry_ms": 0.0, "retries": 0 });
    json!({ "prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion,
            "prompt_tokens_details": { "cached_tokens": 1 }, "timing": timing })
}

#[tokio::test]
async fn a_completion_echoes_and_scores_in_parallel_lists() {
    let rig = Rig::start().await;
    let mut worker = rig.join().await;
    let body = json!({ "prompt": ids("ab"), "max_tokens": 1, "echo": true, "logprobs": 1, "return_token_ids": true });
    let call = Call::post(&rig, body).await;
    worker.answer(&ids("!")).await;
    let (status, reply) = call.whole().await;
    let logprobs = json!({
        "tokens": ["a", "b", "!"],
        "token_logprobs": [null, -2.0, -2.0],
        "top_logprobs": [null, { "!": -0.5, "b": -2.0 }, { "!": -0.5 }],
        "text_offset": [0, 1, 2],
    });
    let choice = json!({ "index": 0, "text": "ab!", "logprobs": logprobs, "finish_reason": "length",
                         "stop_reason": null, "token_ids": [33], "prompt_token_ids": [97, 98] });
    assert_eq!(
        (status, &reply["choices"], &reply["usage"]),
        (200, &json!([choice]), &usage(2, 1, &reply))
    );
    assert_eq!((&reply["object"], &reply["model"]), (&json!("text_completion"), &json!(NAME)));
}

#[tokio::test]
async fn a_chat_has_a_message_and_scores_as_objects() {
    let rig = Rig::start().await;
    let mut worker = rig.join().await;
    let body = json!({ "messages": [{ "role": "u", "content": "" }], "max_tokens": 1, "logprobs": true, "top_logprobs": 1 });
    let call = Call::post(&rig, body).await;
    worker.answer(&ids("a")).await;
    let (_, reply) = call.whole().await;
    let top = json!([{ "token": "!", "logprob": -0.5, "bytes": [33] }]);
    let choice = json!({
        "index": 0,
        "message": { "role": "assistant", "content": "a" },
        "logprobs": { "content": [{ "token": "a", "logprob": -2.0, "bytes": [97], "top_logprobs": top }] },
        "finish_reason": "length",
        "stop_reason": null,
    });
    assert_eq!(
        (&reply["object"], &reply["choices"]),
        (&json!("chat.completion"), &json!([choice]))
    );
}

#[tokio::test]
async fn a_stream_sends_ids_before_their_text_and_a_stop_string_frees_the_job() {
    let rig = Rig::start().await;
    let mut worker = rig.join().await;
    let body = json!({ "messages": [{ "role": "u", "content": "" }], "stop": ".", "stream": true,
                       "return_token_ids": true, "stream_options": { "include_usage": true } });
    let mut call = Call::post(&rig, body).await;
    let job = worker.accept().await;
    assert_eq!(call.status().await, 200);
    for (id, delta, finish) in [
        (0xc3, json!({ "role": "assistant", "content": "" }), None),
        (0xa9, json!({ "content": "é" }), None),
        (46, json!({ "content": "" }), Some("stop")),
    ] {
        worker.generate(&job, &[id]);
        let chunk = call.event().await.unwrap();
        let mut choice = json!({ "index": 0, "delta": delta, "logprobs": null, "finish_reason": finish, "token_ids": [id] });
        finish.inspect(|_| choice["stop_reason"] = ".".into());
        assert_eq!(
            (&chunk["object"], &chunk["choices"]),
            (&json!("chat.completion.chunk"), &json!([choice]))
        );
    }
    let last = call.event().await.unwrap();
    assert_eq!((&last["choices"], &last["usage"]), (&json!([]), &usage(4, 3, &last)));
    assert_eq!(call.event().await, None);
    worker.expect_cancel(&job).await;
}

#[tokio::test]
async fn hanging_up_cancels_the_job_streamed_or_not() {
    let rig = Rig::start().await;
    let mut worker = rig.join().await;
    for stream in [false, true] {
        let call = Call::post(&rig, json!({ "prompt": "a", "stream": stream })).await;
        let job = worker.accept().await;
        drop(call);
        worker.expect_cancel(&job).await;
    }
}

#[tokio::test]
async fn a_failure_after_the_headers_is_an_error_event() {
    let rig = Rig::start().await;
    let mut worker = rig.join().await;
    let mut call = Call::post(&rig, json!({ "prompt": "a", "stream": true })).await;
    assert_eq!(call.status().await, 200);
    let job = worker.accept().await;
    worker.fail(&job);
    assert_eq!(call.event().await.unwrap()["error"]["type"], "server_error");
    assert_eq!(call.event().await, None);
}

#[tokio::test]
async fn a_refused_stream_gets_its_own_status_and_the_next_request_runs() {
    let rig = Rig::start().await;
    let mut worker = rig.join().await;
    for (mut body, status, code, cause) in [
        (json!({ "prompt": [VOCAB] }), 400, "invalid_value", "300"),
        (json!({ "prompt": "a", "guided_regex": "(" }), 400, "invalid_value", "guided_regex"),
        (json!({ "prompt": "a", "guided_json": { "not": {} } }), 400, "invalid_value", "not"),
        (json!({ "prompt": [] }), 400, "invalid_value", "empty"),
        (json!({ "prompt": "a".repeat(50_000) }), 400, "context_length_exceeded", "4096"),
        (json!({ "prompt": "a", "model": "other" }), 404, "model_not_found", NAME),
        (json!({ "prompt": "a".repeat(MAX_REQUEST_BYTES) }), 413, "request_too_large", "16 MiB"),
    ] {
        body["stream"] = true.into();
        let (got, reply) = Call::post(&rig, body).await.whole().await;
        assert_eq!((got, &reply["error"]["code"]), (status, &json!(code)));
        assert!(reply["error"]["message"].as_str().unwrap().contains(cause), "{reply}");
    }
    let call = Call::post(&rig, json!({ "prompt": "a", "max_tokens": 0, "echo": true })).await;
    worker.answer(&[]).await;
    assert_eq!(call.whole().await.1["choices"][0]["text"], "a");
}

#[tokio::test]
async fn a_body_declared_too_large_is_refused_before_it_is_sent() {
    let rig = Rig::start().await;
    let head = format!(
        "POST /v1/completions HTTP/1.0\r\ncontent-length: {}\r\n\r\n",
        MAX_REQUEST_BYTES + 1
    );
    assert_eq!(Call::raw(&rig, &head).await.status().await, 413);
}

#[tokio::test]
async fn text_and_chats_are_tokenized_and_ids_detokenized() {
    let rig = Rig::start().await;
    let _worker = rig.join().await;
    let ask = async |path, body| Call::post_to(&rig, path, body).await.whole().await;
    let tokens = json!({ "count": 2, "max_model_len": CONTEXT, "tokens": [BOS, 32], "token_strs": ["<s>", "Ġ"] });
    assert_eq!(
        ask("tokenize", json!({ "prompt": " ", "return_token_strs": true })).await.1,
        tokens
    );
    let tokens = &ask("tokenize", chat(json!({}))).await.1["tokens"];
    assert_eq!(ask("detokenize", json!({ "tokens": tokens })).await.1["prompt"], "<s>u:hi;");
    assert_eq!(ask("detokenize", json!({ "tokens": [VOCAB - 1, 0xc3] })).await.0, 200);
    assert_eq!(ask("detokenize", json!({ "tokens": [VOCAB] })).await.0, 400);
    assert_eq!(ask("tokenize", json!({ "prompt": "a", "model": "other" })).await.0, 404);
}

#[tokio::test]
async fn a_full_queue_is_a_429() {
    let rig = Rig::start().await;
    let _worker = rig.join().await;
    let call = async |_| Call::post(&rig, json!({ "prompt": "a" })).await.whole().await;
    let (status, reply) = FuturesUnordered::from_iter((0..32).map(call)).next().await.unwrap();
    assert_eq!((status, &reply["error"]["code"]), (429, &json!("queue_full")));
}

#[tokio::test]
async fn health_generation_and_status_follow_readiness() {
    let rig = Rig::start().await;
    assert_eq!(Call::get(&rig, "/health").await.0, 503);
    assert_eq!(Call::post(&rig, json!({ "prompt": "a" })).await.whole().await.0, 503);
    assert_eq!(Call::get(&rig, "/v1/models").await.1["data"][0]["id"], NAME);
    let _worker = rig.join().await;
    assert_eq!(Call::get(&rig, "/health").await.0, 200);
    assert_eq!(Call::get(&rig, "/v1/cluster").await.1["workers"][0]["state"], "ready");
    assert_eq!(Call::get(&rig, &format!("/v1/models/{NAME}")).await.1["max_model_len"], CONTEXT);
    for (path, status) in [("/v1/models/other", 404), ("/v2", 404), ("/v1/completions", 405)] {
        let (got, reply) = Call::get(&rig, path).await;
        assert_eq!((got, &reply["error"]["type"]), (status, &json!("invalid_request_error")));
    }
}
