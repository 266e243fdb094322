//! Chat messages as clients send them, checked and put in the form that templates expect. Keys that
//! are not named here pass to the template untouched and in their order.

use serde_json::{Map, Value};

use crate::error::{Error, Result};

/// DeepSeek's templates join them in time that grows with their number times their size.
const MAX_SYSTEM_MESSAGES: usize = 1024;

pub type Message = Map<String, Value>;

/// Messages and tools in OpenAI's shape.
#[derive(Clone, Debug)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Vec<Map<String, Value>>,
    pub tool_choice: ToolChoice,
    /// Whether the turn may make only one call.
    pub single_call: bool,
    /// For the template, beside its own.
    pub variables: Map<String, Value>,
    pub ending: Ending,
}

/// Whether the assistant calls a tool.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

/// Where the prompt stops.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    /// At the start of the assistant's next turn.
    NewTurn,
    AfterLastMessage,
    /// At the end of that message's content.
    InLastMessage,
}

impl Ending {
    pub fn new(add_generation_prompt: Option<bool>, continue_final_message: bool) -> Result<Self> {
        match (add_generation_prompt, continue_final_message) {
            (None | Some(true), false) => Ok(Self::NewTurn),
            (Some(false), false) => Ok(Self::AfterLastMessage),
            (None | Some(false), true) => Ok(Self::InLastMessage),
            (Some(true), true) => {
                let cause = "cannot be set with `add_generation_prompt`";
                Err(Error::invalid("continue_final_message", cause))
            }
        }
    }
}

/// A form of messages that some templates need and others cannot take.
#[derive(Clone, Copy)]
pub struct Dialect {
    /// The arguments of calls are objects, and not JSON in strings.
    objects: bool,
    /// A message with no content has null, and not an empty string.
    nulls: bool,
}

impl Dialect {
    /// The commonest first.
    pub const ALL: [Self; 4] = [
        Self { objects: true, nulls: true },
        Self { objects: false, nulls: true },
        Self { objects: true, nulls: false },
        Self { objects: false, nulls: false },
    ];
}

impl Conversation {
    /// Checks each message, and gives them all in `dialect` with their text parts joined.
    pub fn messages_in(&self, dialect: Dialect) -> Result<Vec<Message>> {
        if self.messages.is_empty() {
            return Err(Error::invalid("messages", "must hold at least one message"));
        }
        let mut messages = self.messages.clone();
        for (index, message) in messages.iter_mut().enumerate() {
            normalize(message, dialect).map_err(|(key, cause)| {
                Error::invalid(format!("messages[{index}].{key}"), cause)
            })?;
        }
        if messages.iter().filter(|of| of["role"] == "system").count() > MAX_SYSTEM_MESSAGES {
            let cause = format!("is over the limit of {MAX_SYSTEM_MESSAGES} system messages");
            return Err(Error::invalid("messages", cause));
        }
        Ok(messages)
    }
}

/// Fails with the key at fault and the cause.
fn normalize(message: &mut Message, dialect: Dialect) -> Result<(), (&'static str, &'static str)> {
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
        Value::Null if from_assistant && dialect.nulls => {}
        Value::Null if from_assistant => *content = "".into(),
        Value::Array(parts) => {
            let texts: Option<Vec<_>> = parts.iter().map(text_of).collect();
            *content = texts
                .ok_or(("content", "only parts of type `text` are supported"))?
                .join("\n")
                .into();
        }
        _ => return Err(("content", "must be a string or a list of text parts")),
    }
    // Templates know it by its older name.
    if let Some(reasoning) = message.get("reasoning").filter(|text| text.is_string()).cloned() {
        message.insert("reasoning_content".into(), reasoning);
    }
    match message.get_mut("tool_calls") {
        Some(Value::Array(calls)) if !calls.is_empty() => {
            calls.iter_mut().filter(|_| dialect.objects).for_each(parse_arguments);
        }
        // Templates ask whether the key is there, and clients send back the nothing they got.
        Some(Value::Null | Value::Array(_)) | None => drop(message.shift_remove("tool_calls")),
        Some(_) => return Err(("tool_calls", "must be a list")),
    }
    Ok(())
}

fn text_of(part: &Value) -> Option<&str> {
    part["text"].as_str().filter(|_| part["type"] == "text")
}

/// OpenAI carries a call's arguments as JSON in a string; most templates want the object. What a model
/// wrote may not be JSON, and then stays a string.
fn parse_arguments(call: &mut Value) {
    if let Some(arguments) = call.pointer_mut("/function/arguments")
        && let Some(Ok(parsed)) = arguments.as_str().map(serde_json::from_str)
    {
        *arguments = Value::Object(parsed);
    }
}
