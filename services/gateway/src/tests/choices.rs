//! Replies of several choices, and the parts of a chat, as they are written over HTTP.

use serde_json::{Value, json};

use super::checkpoint::*;
use super::http::Call;
use super::rig::Rig;
use crate::request::MAX_SCORES;

async fn chunks(mut call: Call) -> Vec<Value> {
    assert_eq!(call.status().await, 200);
    let mut chunks = Vec::new();
    while let Some(chunk) = call.event().await {
        chunks.push(chunk);
    }
    chunks
}

#[tokio::test]
async fn a_batch_is_indexed_by_prompt_and_then_choice_and_each_prompt_counts_once() {
    let rig = Rig::start().await;
    let mut worker = rig.join_with(4, 64).await;
    let body = json!({ "prompt": ["a", ids("bcd")], "n": 2, "seed": 7, "echo": true, "return_token_ids": true });
    let call = Call::post(&rig, body).await;
    let firsts = [worker.accept().await, worker.accept().await];
    let mut seeds = Vec::new();
    // In this order only if each second choice waits for the token of its first.
    for first in firsts.iter().rev() {
        worker.finish(first, &ids("0"));
        let second = worker.answer(&ids("11")).await;
        assert_eq!(second.prompt, first.prompt);
        seeds.push([first, &second].map(|job| job.sampling.unwrap().seed));
    }
    assert!(seeds[0] == seeds[1] && seeds[0][0] == 7 && seeds[0][1].abs_diff(7) > 1 << 32);

    let (_, reply) = call.whole().await;
    let choices = reply["choices"].as_array().unwrap();
    let each = |key| Value::from_iter(choices.iter().map(|choice| choice[key].clone()));
    assert_eq!(each("index"), json!([0, 1, 2, 3]));
    assert_eq!(each("text"), json!(["a0", "a11", "bcd0", "bcd11"]));
    assert_eq!(each("prompt_token_ids"), json!([[BOS, 97], [BOS, 97], ids("bcd"), ids("bcd")]));
    let usage = &reply["usage"];
    let counts = [&usage["prompt_tokens"], &usage["completion_tokens"]];
    assert_eq!(
        json!([counts, usage["prompt_tokens_details"]["cached_tokens"]]),
        json!([[5, 6], 2])
    );
}

#[tokio::test]
async fn each_choice_of_a_stream_has_one_role_and_one_finish_and_usage_comes_last() {
    let rig = Rig::start().await;
    let mut worker = rig.join_with(2, 64).await;
    let body = json!({ "n": 2, "stream": true, "stream_options": { "include_usage": true } });
    let call = Call::post(&rig, chat(body)).await;
    worker.answer(&ids("ab")).await;
    worker.answer(&ids("c")).await;
    let chunks = chunks(call).await;
    let (last, chunks) = chunks.split_last().unwrap();
    assert_eq!(json!([last["choices"], last["usage"]["completion_tokens"]]), json!([[], 3]));
    for index in 0..2 {
        let own =
            || chunks.iter().map(|chunk| &chunk["choices"][0]).filter(|c| c["index"] == index);
        assert_eq!(own().filter(|choice| choice["delta"]["role"] == "assistant").count(), 1);
        assert_eq!(own().filter(|choice| choice["finish_reason"] == "length").count(), 1);
    }
}

#[tokio::test]
async fn a_plain_reply_with_too_many_log_probabilities_fails_and_frees_its_job() {
    let rig = Rig::start().await;
    let mut worker = rig.join_with(1, 1 << 20).await;
    let call = Call::post(&rig, chat(json!({ "logprobs": true, "top_logprobs": 20 }))).await;
    let job = worker.accept().await;
    for _ in 0..=MAX_SCORES / 21 / 1000 {
        worker.generate(&job, &[1; 1000]);
    }
    worker.expect_cancel(&job).await;
    let (status, reply) = call.whole().await;
    assert_eq!(json!([status, reply["error"]["param"]]), json!([400, "logprobs"]));
}

#[tokio::test]
async fn a_choice_that_fails_or_is_refused_ends_the_reply_and_frees_the_others() {
    let rig = Rig::start().await;
    let mut worker = rig.join_with(2, 64).await;
    let call = Call::post(&rig, json!({ "prompt": ["a", "b"] })).await;
    let (first, second) = (worker.accept().await, worker.accept().await);
    worker.fail(&second);
    assert_eq!(call.whole().await.0, 500);
    worker.expect_cancel(&first).await;

    let call = Call::post(&rig, json!({ "prompt": "a", "n": 2, "stream": true })).await;
    let first = worker.accept().await;
    worker.fail(&first);
    assert_eq!(call.whole().await.0, 500);

    let call = Call::post(&rig, json!({ "prompt": ["a", "b".repeat(64)], "stream": true })).await;
    assert_eq!(call.whole().await.0, 400);
    let first = worker.accept().await;
    worker.expect_cancel(&first).await;
}

#[tokio::test]
async fn reasoning_and_a_call_that_is_cut_short_have_their_own_fields_streamed_or_not() {
    let mut files = files();
    files["chat_template.jinja"] = "{# tools #}<think>".into();
    let rig = Rig::serving(load(&files).unwrap()).await;
    let mut worker = rig.join().await;
    let body = chat(json!({ "tools": [{ "type": "function", "function": { "name": "f" } }] }));
    let begun = ids(r#"hm</think><tool_call>{"name": "f", "arguments": {"a"#);

    let call = Call::post(&rig, body.clone()).await;
    worker.answer(&begun).await;
    let choice = &call.whole().await.1["choices"][0];
    let mut made = json!({ "id": choice["message"]["tool_calls"][0]["id"], "type": "function",
                           "function": { "name": "f", "arguments": "{\"a" } });
    let mut message = json!({ "role": "assistant", "content": null, "reasoning": "hm",
                              "reasoning_content": "hm", "tool_calls": [made] });
    assert_eq!(json!([choice["message"], choice["finish_reason"]]), json!([message, "length"]));

    let mut call = Call::post(&rig, merged(body, json!({ "stream": true }))).await;
    let job = worker.accept().await;
    assert_eq!(call.status().await, 200);
    worker.generate(&job, &begun);
    let delta = &call.event().await.unwrap()["choices"][0]["delta"];
    (made["index"], made["id"]) = (0.into(), delta["tool_calls"][0]["id"].as_str().into());
    message["tool_calls"][0] = made;
    assert_eq!(delta, &message);
    worker.generate(&job, &ids("\": 1}}"));
    let more = json!([{ "index": 0, "function": { "arguments": "\": 1}" } }]);
    assert_eq!(call.event().await.unwrap()["choices"][0]["delta"]["tool_calls"], more);
}

#[tokio::test]
async fn a_prompts_scores_are_by_id_in_a_completions_choice_and_at_the_top_of_a_chat() {
    let rig = Rig::start().await;
    let mut worker = rig.join().await;
    let fields = json!({ "prompt_logprobs": 1, "max_tokens": 0 });
    for (body, place) in [
        (merged(json!({ "prompt": "u" }), fields.clone()), "/choices/0/prompt_logprobs"),
        (chat(fields), "/prompt_logprobs"),
    ] {
        let call = Call::post(&rig, body).await;
        worker.answer(&[]).await;
        let (_, reply) = call.whole().await;
        let scores = reply.pointer(place).unwrap().as_array().unwrap();
        let second = json!({ "33": { "logprob": -0.5, "rank": 1, "decoded_token": "!" },
                             "117": { "logprob": -2.0, "rank": null, "decoded_token": "u" } });
        assert_eq!(scores[..2], [Value::Null, second]);
        assert_eq!(scores.len(), reply["usage"]["prompt_tokens"]);
    }
}
