//! Chat messages as clients send them, checked and put in the form that templates expect. Keys that
//! are not named here pass to the template untouched and in their order.

use serde_json::{Map, Value};

use crate::error::{Error, Result};

/// Messages and tools in OpenAI's shape.
#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Map<String, Value>>,
    pub tools: Vec<Map<String, Value>>,
}

impl Conversation {
    /// Checks each message, joins its text parts and parses the arguments of its tool calls.
    pub fn normalize(&mut self) -> Result<()> {
        if self.messages.is_empty() {
            return Err(Error::invalid("messages", "must hold at least one message"));
        }
        for (index, message) in self.messages.iter_mut().enumerate() {
            normalize(message).map_err(|(key, cause)| {
                Error::invalid(format!("messages[{index}].{key}"), cause)
            })?;
        }
        Ok(())
    }

    /// Gives empty content to each message that has none. False if all had some.
    pub fn fill_missing_content(&mut self) -> bool {
        let mut filled = false;
        for message in self.messages.iter_mut().filter(|message| message["content"].is_null()) {
            message["content"] = "".into();
            filled = true;
        }
        filled
    }
}

/// Fails with the key at fault and the cause.
fn normalize(message: &mut Map<String, Value>) -> Result<(), (&'static str, &'static str)> {
    match message.get("role").and_then(Value::as_str) {
        // OpenAI's newer name, which templates do not know.
        Some("developer") => message["role"] = "system".into(),
        Some(role) if !role.is_empty() => {}
        _ => return Err(("role", "must name a role, such as `user`")),
    }
    let from_assistant = message["role"] == "assistant";
    let content = message.entry("content").or_insert(Value::Null);
    match content {
        Value::String(_) => {}
        Value::Null if from_assistant => {}
        Value::Array(parts) => {
            let texts: Option<Vec<_>> = parts.iter().map(text_of).collect();
            *content = texts
                .ok_or(("content", "only parts of type `text` are supported"))?
                .join("\n")
                .into();
        }
        _ => return Err(("content", "must be a string or a list of text parts")),
    }
    match message.get_mut("tool_calls") {
        Some(Value::Array(calls)) => calls.iter_mut().for_each(parse_arguments),
        // Templates ask whether the key is there, and clients send back the null that they got.
        Some(Value::Null) | None => drop(message.shift_remove("tool_calls")),
        Some(_) => return Err(("tool_calls", "must be a list")),
    }
    Ok(())
}

fn text_of(part: &Value) -> Option<&str> {
    part["text"].as_str().filter(|_| part["type"] == "text")
}

/// OpenAI carries a call's arguments as JSON in a string; templates want the object. What a model
/// wrote may not be JSON, and then stays a string.
fn parse_arguments(call: &mut Value) {
    if let Some(arguments) = call.pointer_mut("/function/arguments")
        && let Some(Ok(parsed)) = arguments.as_str().map(serde_json::from_str)
    {
        *arguments = Value::Object(parsed);
    }
}
