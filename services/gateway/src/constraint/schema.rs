//! A JSON schema as part of a grammar.

use serde_json::{Value, json};

use super::{MAX_PATTERN_BYTES, within};

const MAX_DEPTH: usize = 64;
/// Bounded, as a model that is denied the token it wants may write blanks for ever.
const WHITE_SPACE: &str = r"[\x20\n\r\t]{1,64}";

/// Unless `strict`, a keyword that cannot be enforced is passed over.
pub fn lark(schema: Value, strict: bool) -> Result<String, String> {
    let mut schema = match schema {
        Value::String(json) => {
            serde_json::from_str(&json).map_err(|error| format!("is not JSON: {error}"))?
        }
        schema => schema,
    };
    if depth(&schema) > MAX_DEPTH {
        return Err(format!("the schema is nested deeper than the limit of {MAX_DEPTH}"));
    }
    within(pattern_bytes(&schema), MAX_PATTERN_BYTES)
        .map_err(|cause| format!("the sum of the schema's patterns {cause}"))?;
    let keywords = schema.as_object_mut().ok_or("the schema must be a JSON object")?;
    let options = json!({ "whitespace_pattern": WHITE_SPACE, "lenient": !strict });
    keywords.entry("x-guidance").or_insert(options);
    Ok(format!("%json {schema}"))
}

fn pattern_bytes(value: &Value) -> usize {
    let of_field = |(key, value): (&String, &Value)| match value {
        Value::String(regex) if key.ends_with("pattern") => regex.len(),
        Value::Object(by_regex) if key == "patternProperties" => {
            by_regex.keys().map(String::len).sum::<usize>() + pattern_bytes(value)
        }
        _ => pattern_bytes(value),
    };
    match value {
        Value::Array(items) => items.iter().map(pattern_bytes).sum(),
        Value::Object(fields) => fields.iter().map(of_field).sum(),
        _ => 0,
    }
}

/// Of objects and arrays. The JSON parser has bounded it.
fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
