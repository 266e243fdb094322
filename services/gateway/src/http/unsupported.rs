//! Fields of a body that Baton does not act on. One passes only if ignoring it cannot change the
//! answer; any other, known or not, is refused by name.

use serde_json::{Map, Value};

use crate::error::{Error, Result};
use crate::request::is_neutral;

/// Bookkeeping and hints, whatever their value.
const HARMLESS: &[&str] = &[
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
];

/// Fields of OpenAI's and vLLM's interfaces, each with the JSON of the value that does nothing.
const NEUTRAL: &[(&str, &str)] = &[
    ("add_generation_prompt", "true"),
    ("best_of", "1"),
    ("chat_template_kwargs", "{}"),
    ("continue_final_message", "false"),
    ("frequency_penalty", "0"),
    ("function_call", r#""none""#),
    ("functions", "[]"),
    ("include_stop_str_in_output", "false"),
    ("length_penalty", "1"),
    ("logit_bias", "{}"),
    ("min_p", "0"),
    ("min_tokens", "0"),
    ("modalities", r#"["text"]"#),
    ("n", "1"),
    ("parallel_tool_calls", "true"),
    ("presence_penalty", "0"),
    ("priority", "0"),
    ("repetition_penalty", "1"),
    ("response_format", r#"{"type":"text"}"#),
    ("skip_special_tokens", "true"),
    ("suffix", r#""""#),
    ("use_beam_search", "false"),
];

/// Refuses the first of `fields` that matters. Null is the same as absent.
pub fn check(fields: &Map<String, Value>) -> Result<()> {
    for (name, value) in fields {
        if value.is_null() || HARMLESS.contains(&name.as_str()) {
            continue;
        }
        let Some((_, neutral)) = NEUTRAL.iter().find(|(known, _)| known == name) else {
            return Err(Error::invalid(name, "is not supported"));
        };
        if !is_neutral(value, neutral) {
            return Err(Error::invalid(name, format!("is not supported, except as {neutral}")));
        }
    }
    Ok(())
}
