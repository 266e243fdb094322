//! Tokenizers and defaults as publishers ship them.

use serde_json::{Value, json};

use super::checkpoint::*;
use super::http::Call;
use super::rig::Rig;
use crate::text::Tokenizer;

#[test]
fn saved_truncation_and_padding_do_not_change_a_count() {
    let model = model();
    for length in [3, 3000] {
        let prompt =
            validate(&model, &json!({ "prompt": "a".repeat(length - 1) })).unwrap().prompts;
        assert_eq!(prompt[0].ids.len(), length);
    }
}

#[test]
fn every_byte_level_token_stands_for_its_byte() {
    let tokenizer = model().tokenizer;
    for byte in 0..=u8::MAX {
        assert_eq!(tokenizer.bytes(byte.into()), [byte]);
    }
}

#[test]
fn every_token_has_a_label_of_its_own() {
    let tokenizer = model().tokenizer;
    let labels = [97, 0xe2, EOS, VOCAB - 1].map(|id| tokenizer.label(id));
    assert_eq!(labels, ["a", r"bytes:\xe2", "</s>", "token_id:299"]);
}

#[test]
fn sentencepiece_tokens_keep_their_spaces_and_raw_bytes() {
    let file = json!({
        "version": "1.0",
        "added_tokens": [],
        "decoder": { "type": "Sequence", "decoders": [
            { "type": "Replace", "pattern": { "String": "▁" }, "content": " " },
            { "type": "ByteFallback" },
            { "type": "Fuse" },
            { "type": "Strip", "content": " ", "start": 1, "stop": 0 },
        ] },
        "model": { "type": "BPE", "merges": [], "vocab": { "▁": 0, "▁on": 1, "ce": 2, "<0xC3>": 3 } },
    });
    let tokenizer = Tokenizer::parse(&file.to_string()).unwrap();
    assert_eq!([0, 1, 2, 3].map(|id| tokenizer.bytes(id)), [&b" "[..], b" on", b"ce", b"\xc3"]);
}

#[test]
fn without_a_generation_config_the_model_config_and_tokenizer_give_the_eos() {
    let mut files = files();
    files["generation_config.json"] = Value::Null;
    let model = load(&files).unwrap();
    assert_eq!(model.eos, [10, EOS]);
    let sampling = validate(&model, &completion(json!({}))).unwrap().job.sampling;
    assert_eq!((sampling.temperature, sampling.top_k), (1.0, 0));
}

#[test]
fn a_damaged_or_missing_file_is_named() {
    for (name, content) in [
        ("tokenizer.json", Value::Null),
        ("tokenizer.json", json!("{")),
        ("tokenizer_config.json", json!({ "chat_template": "{% if" })),
        ("chat_template.jinja", json!("{% endfor %}")),
        ("generation_config.json", json!({ "top_p": 7 })),
        ("generation_config.json", json!({ "eos_token_id": ["2"] })),
        ("generation_config.json", json!({ "do_sample": "false" })),
    ] {
        let mut files = files();
        files[name] = content;
        let message = load(&files).err().unwrap().to_string();
        assert!(message.contains(name), "{message}");
    }
}

#[test]
fn a_default_that_cannot_be_applied_is_refused_unless_it_does_nothing() {
    let with = |generation| {
        let mut files = files();
        files["generation_config.json"] = generation;
        load(&files)
    };
    for (key, value) in
        [("num_beams", json!(4)), ("typical_p", json!(0.1)), ("suppress_tokens", json!([7]))]
    {
        let message = with(json!({ key: value })).err().unwrap().to_string();
        assert!(
            message.contains(&format!("generation_config.json: `{key}` is {value}")),
            "{message}"
        );
    }
    with(json!({ "num_beams": 1.0, "typical_p": null, "suppress_tokens": [] })).unwrap();
}

#[tokio::test]
async fn the_publishers_penalty_and_length_serve_a_chat_that_sets_neither_as_far_as_it_fits() {
    let mut files = files();
    files["generation_config.json"] =
        json!({ "repetition_penalty": 1.5, "min_p": 0.25, "max_new_tokens": 50 });
    let model = load(&files).unwrap();
    let job = validate(&model, &chat(json!({}))).unwrap().job;
    assert_eq!((job.rules.repetition_penalty, job.sampling.min_p), (1.5, 0.25));

    let rig = Rig::serving(model).await;
    let mut worker = rig.join_with(1, 64).await;
    for (content, length) in [(0, 50), (30, 30)] {
        let body = json!({ "messages": [{ "role": "u", "content": "a".repeat(content) }] });
        let call = Call::post(&rig, body).await;
        assert_eq!(worker.answer(&[]).await.max_tokens, length);
        assert_eq!(call.whole().await.0, 200);
    }
}

#[test]
fn a_model_that_does_not_sample_is_greedy_unless_a_request_says_otherwise() {
    let mut files = files();
    files["generation_config.json"]["do_sample"] = false.into();
    let model = load(&files).unwrap();
    let bodies = [json!({ "prompt": "a" }), json!({ "prompt": "a", "temperature": 0.7 })];
    let temperatures = bodies.map(|body| validate(&model, &body).unwrap().job.sampling.temperature);
    assert_eq!(temperatures, [0.0, 0.7]);
}

#[test]
fn a_tokenizer_may_have_a_byte_order_mark() {
    let mut files = files();
    files["tokenizer.json"] = format!("\u{feff}{}", files["tokenizer.json"]).into();
    assert_eq!(load(&files).unwrap().tokenizer.id("</s>"), Some(EOS));
}
