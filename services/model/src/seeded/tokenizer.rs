//! The byte-level tokenizer, chat template and end-of-sequence id that seeded checkpoints share.

use serde_json::{Map, Value, json};

use super::EOS;

const SPECIAL: [&str; 3] = ["<s>", "</s>", "<pad>"];
const TEMPLATE: &str = "{% for message in messages %}<s>{{ message.role }}\n\
    {{ message.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}";

/// Each file's name and content. Byte `b` has id `3 + b`; pairs of the letters a to p follow.
pub(super) fn files() -> [(&'static str, Value); 3] {
    let pairs = ('a'..='p').flat_map(|first| ('a'..='p').map(move |second| [first, second]));
    let tokens = (SPECIAL.map(String::from).into_iter())
        .chain(byte_symbols().map(String::from))
        .chain(pairs.clone().map(String::from_iter));
    let vocab: Map<_, _> = tokens.zip((0..).map(Value::from)).collect();
    let added = (0..).zip(SPECIAL).map(|(id, content)| {
        json!({
            "id": id, "content": content, "special": true, "normalized": false,
            "single_word": false, "lstrip": false, "rstrip": false,
        })
    });
    let byte_level = json!({
        "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true,
    });
    let tokenizer = json!({
        "version": "1.0", "truncation": null, "padding": null, "normalizer": null,
        "added_tokens": added.collect::<Value>(), "pre_tokenizer": byte_level,
        "post_processor": null, "decoder": byte_level,
        "model": { "type": "BPE", "vocab": vocab, "merges": pairs.collect::<Vec<_>>() },
    });
    let settings =
        json!({ "bos_token": SPECIAL[0], "eos_token": SPECIAL[1], "chat_template": TEMPLATE });
    [
        ("tokenizer.json", tokenizer),
        ("tokenizer_config.json", settings),
        ("generation_config.json", json!({ "eos_token_id": EOS })),
    ]
}

/// How byte-level vocabularies spell each byte: as itself if it prints, else from U+0100 on.
fn byte_symbols() -> impl Iterator<Item = char> {
    let mut spare = '\u{100}'..;
    (0..=u8::MAX).filter_map(move |byte| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => Some(byte.into()),
        _ => spare.next(),
    })
}
