//! A checkpoint without weights. A byte's id is its value, and the vocabulary outgrows the tokenizer.

use serde_json::{Map, Value, json};

use crate::error::Result;
use crate::http::body::{Route, parse};
use crate::request::Valid;
use crate::{Model, StartError};

pub const NAME: &str = "maker/tiny";
pub const VOCAB: u32 = 300;
pub const BOS: u32 = 256;
pub const EOS: u32 = 257;
/// A second end-of-sequence token, which only `generation_config.json` lists.
pub const END: u32 = 258;
/// Added to the tokenizer, but not special.
pub const THINK: u32 = 259;
const CALL: u32 = 260;

/// The files of a folder, by name. A string is written as it is, and null not at all.
pub fn files() -> Value {
    json!({
        "config.json": {
            "model_type": "llama", "vocab_size": VOCAB, "hidden_size": 128, "intermediate_size": 128,
            "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5, "rope_theta": 1e4, "eos_token_id": 10,
        },
        "tokenizer.json": tokenizer(),
        "tokenizer_config.json": {
            "bos_token": { "content": "<s>" },
            "eos_token": "</s>",
            "chat_template": "{{ bos_token }}{% for m in messages %}{{ m.role + ':' + m.content }};{% endfor %}",
        },
        "generation_config.json": { "temperature": 0.5, "top_k": 20, "eos_token_id": [EOS, END] },
    })
}

/// It adds BOS, and was saved with truncation and padding on.
fn tokenizer() -> Value {
    let mut stand_ins = '\u{100}'..;
    let letters = (0..=u8::MAX).map(|byte| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => char::from(byte),
        _ => stand_ins.next().unwrap(),
    });
    let vocab: Map<_, _> =
        letters.zip(0..).map(|(letter, id)| (letter.into(), json!(id))).collect();
    let added =
        [(BOS, "<s>"), (EOS, "</s>"), (END, "<end>"), (THINK, "<think>"), (CALL, "<|tool_call|>")]
            .map(|(id, text)| {
                json!({ "id": id, "content": text, "special": id != THINK, "single_word": false,
                "lstrip": false, "rstrip": false, "normalized": false })
            });
    let byte_level = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true });
    let part = |kind: &str, id: &str| json!({ kind: { "id": id, "type_id": 0 } });
    json!({
        "version": "1.0",
        "truncation": { "direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0 },
        "padding": { "strategy": { "Fixed": 8 }, "direction": "Right", "pad_to_multiple_of": null,
                     "pad_id": EOS, "pad_type_id": 0, "pad_token": "</s>" },
        "added_tokens": added,
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [part("SpecialToken", "<s>"), part("Sequence", "A")],
            "pair": [part("Sequence", "A"), part("Sequence", "B")],
            "special_tokens": { "<s>": { "id": "<s>", "ids": [BOS], "tokens": ["<s>"] } },
        },
        "model": { "type": "BPE", "vocab": vocab, "merges": [] },
    })
}

pub fn load(files: &Value) -> Result<Model, StartError> {
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in files.as_object().unwrap().iter().filter(|(_, file)| !file.is_null()) {
        let text = content.as_str().map_or_else(|| content.to_string(), String::from);
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    // The grammars are read before the folder goes.
    Model::load(folder.path(), NAME, |_| Ok(None))
        .inspect(|model| assert!(model.checker.grammars.is_ok()))
}

pub fn model() -> Model {
    load(&files()).unwrap()
}

pub fn ids(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

pub fn merged(mut body: Value, fields: Value) -> Value {
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

pub fn completion(fields: Value) -> Value {
    merged(json!({ "prompt": "hi" }), fields)
}

pub fn chat(fields: Value) -> Value {
    merged(json!({ "messages": [{ "role": "u", "content": "hi" }] }), fields)
}

/// The route that takes `body`.
pub fn route(body: &Value) -> Route {
    if body.get("messages").is_some() { Route::Chat } else { Route::Completions }
}

pub fn validate(model: &Model, body: &Value) -> Result<Valid> {
    parse(route(body), body.to_string().as_bytes())?.0.validate(model)
}
