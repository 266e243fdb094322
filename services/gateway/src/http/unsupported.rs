//! Fields of a body that Baton does not act on. One passes only if ignoring it cannot change the
//! answer; any other, known or not, is refused by name.

use serde_json::{Map, Value};

use crate::error::{Error, Result};
use crate::request::is_neutral;

/// Bookkeeping and hints, whatever their value.
const HARMLESS: &[&str] = &[
    "guided_decoding_backend",
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "session_id",
    "spaces_between_special_tokens",
    "store",
    "stream_interval",
    "user",
];

/// Fields of OpenAI's and vLLM's interfaces, each with the JSON of the value that does nothing.
const NEUTRAL: &[(&str, &str)] = &[
    ("bad_words", "[]"),
    ("best_of", "1"),
    ("disable_additional_properties", "false"),
    ("disable_any_whitespace", "false"),
    ("function_call", r#""none""#),
    ("functions", "[]"),
    ("length_penalty", "1"),
    ("modalities", r#"["text"]"#),
    ("suffix", r#""""#),
    ("use_beam_search", "false"),
];

/// Refuses the first of `fields` that matters, naming it after `path`. Null is the same as absent.
pub fn check(path: &str, fields: &Map<String, Value>) -> Result<()> {
    for (name, value) in fields {
        if value.is_null() || HARMLESS.contains(&name.as_str()) {
            continue;
        }
        let Some((_, neutral)) = NEUTRAL.iter().find(|(known, _)| known == name) else {
            return Err(Error::invalid([path, name].concat(), "is not supported"));
        };
        if !is_neutral(value, neutral) {
            let cause = format!("is not supported, except as {neutral}");
            return Err(Error::invalid([path, name].concat(), cause));
        }
    }
    Ok(())
}
