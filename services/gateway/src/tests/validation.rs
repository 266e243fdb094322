//! From a body to a job, or to a refusal that names the field.

use baton_coordinator::Job;
use serde_json::{Value, json};

use super::checkpoint::*;
use super::http::Call;
use super::rig::Rig;
use crate::error::Error;
use crate::gateway::Gateway;
use crate::http::body::{Route, parse};

fn job(body: Value) -> Job {
    validate(&model(), &body).unwrap().job
}

fn prompts(body: Value) -> Vec<Vec<u32>> {
    validate(&model(), &body).unwrap().prompts.into_iter().map(|prompt| prompt.ids).collect()
}

#[test]
fn each_kind_of_prompt_has_bos_once_unless_it_is_ids_or_says_otherwise() {
    assert_eq!(prompts(completion(json!({}))), [[vec![BOS], ids("hi")].concat()]);
    assert_eq!(prompts(chat(json!({}))), [[vec![BOS], ids("u:hi;")].concat()]);
    assert_eq!(prompts(json!({ "prompt": [5, VOCAB - 1] })), [[5, VOCAB - 1]]);
    assert_eq!(prompts(json!({ "prompt": ["a", [1, 2]] })), [[BOS, 97], [1, 2]]);
    assert_eq!(prompts(completion(json!({ "add_special_tokens": false }))), [ids("hi")]);
}

#[test]
fn a_bias_is_held_to_what_bans_or_forces_a_token() {
    let job = job(completion(json!({ "logit_bias": { "9": -1e9, "5": 1.5 } })));
    assert_eq!(job.rules.logit_bias, [(5, 1.5), (9, -100.0)]);
}

#[test]
fn the_request_beats_the_file_which_beats_the_default_and_zero_counts() {
    let drawn = |fields| {
        let sampling = job(completion(fields)).sampling;
        (sampling.temperature, sampling.top_k, sampling.top_p)
    };
    assert_eq!(drawn(json!({ "temperature": null })), (0.5, 20, 1.0));
    assert_eq!(drawn(json!({ "temperature": 0, "top_k": 0, "top_p": 0.25 })), (0.0, 0, 0.25));
    assert_eq!(drawn(json!({ "temperature": 1e-4, "top_k": -1 })), (1e-4, 0, 1.0));
    assert_eq!(drawn(json!({ "temperature": 1e-38, "top_p": 0 })), (0.0, 1, 1.0));
}

#[test]
fn any_listed_eos_stops_and_ignore_eos_leaves_only_the_requests_own() {
    assert_eq!(job(completion(json!({ "stop_token_ids": [7] }))).stop_tokens, [7, EOS, END]);
    assert_eq!(
        job(completion(json!({ "stop_token_ids": [7], "ignore_eos": true }))).stop_tokens,
        [7]
    );
}

#[tokio::test]
async fn each_unseeded_request_gets_a_fresh_seed() {
    let rig = Rig::start().await;
    let mut worker = rig.join().await;
    let mut seed = async |fields| {
        let call = Call::post(&rig, completion(fields)).await;
        let job = worker.answer(&[]).await;
        assert_eq!(call.whole().await.0, 200);
        job.sampling.unwrap().seed
    };
    assert_ne!(seed(json!({})).await, seed(json!({})).await);
    assert_eq!(
        [seed(json!({ "seed": 0 })).await, seed(json!({ "seed": -1 })).await],
        [0, u64::MAX]
    );
}

#[test]
fn only_a_completion_has_a_default_length() {
    assert_eq!(job(completion(json!({}))).max_tokens, Some(16));
    assert_eq!(job(chat(json!({}))).max_tokens, None);
    assert_eq!(
        job(chat(json!({ "max_tokens": 9, "max_completion_tokens": 3 }))).max_tokens,
        Some(3)
    );
}

#[test]
fn unsupported_fields_pass_with_their_neutral_values() {
    let neutral = json!({
        "best_of": 1, "length_penalty": 1.0, "bad_words": [], "audio": null,
        "response_format": { "type": "text" }, "user": "someone", "tool_choice": "auto",
    });
    assert_eq!(prompts(chat(neutral)), prompts(chat(json!({}))));
}

#[test]
fn a_bad_or_unsupported_field_is_refused_by_name() {
    let said = |content| json!({ "messages": [{ "role": "user", "content": content }] });
    let mut bodies = vec![
        ("prompt", json!({})),
        ("prompt[1]", json!({ "prompt": [1, -1] })),
        ("prompt[0]", json!({ "prompt": [1_u64 << 32] })),
        ("messages[0].role", json!({ "messages": [{ "content": "" }] })),
        ("messages[0].content", said(Value::Null)),
        ("messages[0].content", said(json!([{ "type": "image_url", "text": "" }]))),
        ("top_logprobs", chat(json!({ "logprobs": true, "top_logprobs": 21 }))),
        ("prompt", json!({ "prompt": vec!["a"; 9], "n": 128 })),
        ("n", json!({ "prompt": vec![1; 140_000], "n": 128 })),
        ("prompt_logprobs", json!({ "prompt": vec![1; 2000], "n": 128, "prompt_logprobs": 20 })),
        ("logprobs", json!({ "prompt": vec![1; 2000], "n": 128, "logprobs": 20, "echo": true })),
        ("prompt_logprobs", chat(json!({ "prompt_logprobs": 1, "stream": true }))),
        ("tools[0].function.name", chat(json!({ "tools": [{ "type": "web_search" }] }))),
        ("response_format.type", chat(json!({ "response_format": { "type": "structural_tag" } }))),
        ("structured_outputs.depth", chat(json!({ "structured_outputs": { "depth": 1 } }))),
        ("guided_regex", chat(json!({ "guided_json": {}, "guided_regex": "a" }))),
    ];
    let for_completions = [
        ("prompt", json!([1, VOCAB])),
        ("prompt", json!(["a", 1])),
        ("prompt", json!(vec!["a"; 2000])),
        ("stop_token_ids", json!([VOCAB])),
        ("stop_token_ids", json!(vec![1; 257])),
        ("stop", json!(vec!["a"; 65])),
        ("stop", json!("a".repeat(1025))),
        ("stop", json!(4)),
        ("temperature", json!(-0.1)),
        ("temperature", json!(1e300)),
        ("temperature", json!("hot")),
        ("top_p", json!(1.5)),
        ("top_k", json!(-2)),
        ("seed", json!(0.5)),
        ("max_tokens", json!(0)),
        ("max_tokens", json!(-1)),
        ("logprobs", json!(21)),
        ("logprobs", json!(true)),
        ("tools", json!([])),
        ("n", json!(0)),
        ("n", json!(129)),
        ("min_tokens", json!(17)),
        ("min_p", json!(1.5)),
        ("presence_penalty", json!(-2.5)),
        ("frequency_penalty", json!(2.5)),
        ("repetition_penalty", json!(0)),
        ("prompt_logprobs", json!(21)),
        ("logit_bias", json!({ VOCAB.to_string(): 1 })),
        ("cache_salt", json!("")),
        ("cache_salt", json!("a".repeat(1025))),
        ("guided_json", (0..64).fold(json!({}), |items, _| json!({ "items": items }))),
        ("guided_json", json!("{")),
        ("guided_json", json!([])),
        ("guided_regex", json!("a".repeat(33 << 10))),
        ("guided_json", json!({ "anyOf": [{ "pattern": "a".repeat(33 << 10) }] })),
        ("guided_choice", json!(["a".repeat(512 << 10)])),
        ("guided_choice", json!([])),
        ("guided_grammar", json!("root ::= [a")),
        ("chat_template_kwargs", json!({ "a": 1 })),
        ("best_of", json!(2)),
        ("truncate_prompt_tokens", json!(2)),
        ("prefill_address", json!("elsewhere")),
    ];
    let for_chats = [
        ("messages", json!([])),
        ("messages", json!(vec![json!({ "role": "developer", "content": "" }); 1025])),
        ("prompt", json!("a")),
        ("echo", json!(true)),
        ("logprobs", json!(1)),
        ("top_logprobs", json!(2)),
        ("tool_choice", json!("required")),
        ("tool_choice", json!({ "type": "allowed_tools" })),
        ("chat_template_kwargs", json!({ "messages": [] })),
        ("response_format", json!({ "type": "json_schema" })),
    ];
    bodies.extend(for_completions.map(|(name, value)| (name, completion(json!({ name: value })))));
    bodies.extend(for_chats.map(|(name, value)| (name, chat(json!({ name: value })))));
    let model = model();
    for (name, body) in bodies {
        let refusal = validate(&model, &body).err();
        assert!(
            matches!(&refusal, Some(Error::Invalid { field, .. }) if field == name),
            "{body}: {refusal:?}"
        );
    }
}

#[test]
fn ids_that_stand_for_too_much_text_are_not_decoded() {
    let refusal = model().detokenize("tokens", &vec![THINK; 2_400_000]).unwrap_err();
    assert!(refusal.message().contains("16 MiB"), "{refusal}");
}

#[test]
fn a_body_that_is_not_one_json_object_is_malformed() {
    let nested = format!(r#"{{"user": {}"#, "[".repeat(100_000));
    for body in ["", "7", r#"{"prompt": "a""#, r#"{"prompt": "a"} x"#, &nested] {
        assert!(matches!(parse(Route::Completions, body.as_bytes()), Err(Error::Malformed(_))));
    }
}

#[tokio::test]
async fn only_a_large_request_leaves_the_thread_that_streams() {
    let gateway =
        Gateway::new(model(), Rig::start().await.coordinator.handle(), crate::MAX_REQUEST_BYTES);
    let thread = || std::thread::current().id();
    assert_eq!(gateway.compute(1 << 10, move |_| Ok(thread())).await, Ok(thread()));
    assert_ne!(gateway.compute(1 << 20, move |_| Ok(thread())).await.unwrap(), thread());
}
