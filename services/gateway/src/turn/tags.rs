//! Arguments that a model writes as tags, `<parameter=KEY>VALUE</parameter>`, turned into JSON one
//! by one. A value is bare text, so only the tool's schema says whether `7` is a string.

use serde_json::Value;

/// What opens such a call. Its name follows, and `>`.
pub const FUNCTION: &str = "<function=";
const PARAMETER: &str = "<parameter=";

pub struct Tags {
    /// The `properties` of the tool's schema.
    properties: Value,
    /// What has come since the last argument.
    text: String,
    any: bool,
}

impl Tags {
    pub fn new(properties: Value) -> Self {
        Self { properties, text: String::new(), any: false }
    }

    /// Adds to `json` what `letter` completes. True once that is all the arguments.
    pub fn push(&mut self, letter: char, json: &mut String) -> bool {
        self.text.push(letter);
        if self.text.ends_with("</function>") && !self.text.contains(PARAMETER) {
            json.push_str(if self.any { "}" } else { "{}" });
            return true;
        }
        let Some(tag) = self.text.strip_suffix("</parameter>") else { return false };
        if let Some((key, text)) = tag.split_once(PARAMETER).and_then(|tag| tag.1.split_once('>')) {
            let text = text.strip_prefix('\n').unwrap_or(text);
            let value = typed(text.strip_suffix('\n').unwrap_or(text), &self.properties[key]);
            json.push_str(if std::mem::replace(&mut self.any, true) { ", " } else { "{" });
            json.push_str(&format!("{}: {value}", Value::from(key)));
        }
        self.text.clear();
        false
    }
}

fn typed(text: &str, schema: &Value) -> Value {
    // Templates show the model its earlier calls as Python prints them.
    let json = match text {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        json => json,
    };
    match serde_json::from_str(json) {
        Ok(Value::Null) if schema["type"] != "string" => Value::Null,
        Ok(value) if !takes_text(schema) => value,
        _ => text.into(),
    }
}

fn takes_text(schema: &Value) -> bool {
    let listed = |key: &str| schema[key].as_array().into_iter().flatten();
    listed("type").chain([&schema["type"]]).any(|name| name == "string")
        || listed("anyOf").any(takes_text)
}
