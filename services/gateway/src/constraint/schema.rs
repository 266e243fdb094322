//! A JSON schema as part of a grammar.

use serde_json::{Value, json};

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
    let keywords = schema.as_object_mut().ok_or("the schema must be a JSON object")?;
    let options = json!({ "whitespace_pattern": WHITE_SPACE, "lenient": !strict });
    keywords.entry("x-guidance").or_insert(options);
    Ok(format!("%json {schema}"))
}

/// Of objects and arrays. The JSON parser has bounded it.
fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
