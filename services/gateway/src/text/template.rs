//! A checkpoint's chat template, rendered as transformers renders it.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::Value;

use super::conversation::{Conversation, Dialect, Ending, Message, ToolChoice};
use super::python_json::tojson;
use crate::error::{Error, Result};
use crate::turn::{END_THINK, Format, THINK};

const DEFAULT: &str = "default";
/// Among named templates, the one for a conversation with tools.
const TOOL_USE: &str = "tool_use";
/// What a request's own variables may not replace.
const OWN: [&str; 4] = ["messages", "tools", "add_generation_prompt", "continue_final_message"];
/// Put after the content of a message that is to be continued, to find where that is rendered. Its
/// space shows whether the template trims content.
const BOOKMARK: &str = "BATON_CONTINUES_HERE ";

/// Compiled templates, with the special tokens that they may print.
pub struct Template {
    environment: Environment<'static>,
    /// How the model calls tools.
    pub calls: &'static Format,
    /// Whether it may reason before it answers.
    pub thinks: bool,
}

impl Template {
    /// Compiles `file`, the text of `chat_template.jinja`, or without one the template or list of
    /// named templates in `settings`, which is `tokenizer_config.json`. None if there is neither.
    pub fn compile(file: Option<&str>, settings: &Value) -> Result<Option<Self>, minijinja::Error> {
        let inline = &settings["chat_template"];
        let named = |name: &str| {
            inline.as_array()?.iter().find(|entry| entry["name"] == name)?["template"].as_str()
        };
        let Some(default) = file.or(inline.as_str()).or(named(DEFAULT)) else {
            return Ok(None);
        };
        let tool_use = file.or(named(TOOL_USE)).unwrap_or(default);

        let mut environment = Environment::new();
        environment
            .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson);
        // Unlike Python, minijinja iterates over none.
        let iterable = |value: minijinja::Value| !value.is_none() && value.try_iter().is_ok();
        environment.add_test("iterable", iterable);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        for name in settings.as_object().into_iter().flat_map(|settings| settings.keys()) {
            if let Some(token) = special_token(settings, name).filter(|_| name.ends_with("_token"))
            {
                environment.add_global(name.clone(), token.to_owned());
            }
        }
        for (name, source) in [(DEFAULT, default), (TOOL_USE, tool_use)] {
            environment.add_template_owned(name, as_transformers_reads(source))?;
        }
        let thinks = default.contains(THINK) || default.contains(END_THINK);
        Ok(Some(Self { environment, calls: Format::of(tool_use), thinks }))
    }

    /// The prompt, from the first dialect of the messages that the template takes.
    pub fn render(&self, conversation: &Conversation) -> Result<String> {
        if let Some(name) = OWN.into_iter().find(|&name| conversation.variables.contains_key(name))
        {
            let cause = format!("may not set `{name}`, which has a field of its own");
            return Err(Error::invalid("chat_template_kwargs", cause));
        }
        let continued = conversation.ending == Ending::InLastMessage;
        let mut refusal = None;
        for dialect in Dialect::ALL {
            let mut messages = conversation.messages_in(dialect)?;
            if let Some(last) = messages.last_mut().filter(|_| continued) {
                let content = last["content"].as_str().unwrap_or_default();
                last["content"] = [content, BOOKMARK].concat().into();
            }
            match self.run(messages, conversation) {
                Ok(prompt) if continued => return cut_at_bookmark(&prompt),
                Ok(prompt) => return Ok(prompt),
                Err(error) => refusal = Some(error),
            }
        }
        let cause = refusal.expect("there is a dialect");
        Err(Error::invalid("messages", format!("the model's chat template refused them: {cause}")))
    }

    fn run(&self, messages: Vec<Message>, of: &Conversation) -> Result<String, minijinja::Error> {
        let offered = !of.tools.is_empty() && of.tool_choice != ToolChoice::None;
        let mut variables = of.variables.clone();
        variables.entry("documents").or_insert(Value::Null);
        variables.extend([
            ("messages".into(), messages.into()),
            ("tools".into(), offered.then(|| of.tools.clone()).into()),
            ("add_generation_prompt".into(), (of.ending == Ending::NewTurn).into()),
        ]);
        let name = if offered { TOOL_USE } else { DEFAULT };
        self.environment.get_template(name)?.render(Serde(variables))
    }
}

/// Python's Jinja takes every kind of line ending for a line feed, and transformers adds a
/// `generation` block, which marks text for training and changes none.
fn as_transformers_reads(source: &str) -> String {
    let mut source = source.replace("\r\n", "\n").replace('\r', "\n");
    for start in ["{% ", "{%- "] {
        for (tag, plain) in [("generation ", "if true "), ("endgeneration ", "endif ")] {
            source = source.replace(&[start, tag].concat(), &[start, plain].concat());
        }
    }
    source
}

fn cut_at_bookmark(prompt: &str) -> Result<String> {
    let cause = "the model's chat template does not print the last message";
    let found = prompt.rfind(BOOKMARK.trim_end());
    let (kept, rest) =
        prompt.split_at(found.ok_or_else(|| Error::invalid("continue_final_message", cause))?);
    Ok(if rest.starts_with(BOOKMARK) { kept } else { kept.trim_end() }.into())
}

/// The text of a special token in `tokenizer_config.json`, which may be wrapped in an object.
pub fn special_token<'a>(settings: &'a Value, name: &str) -> Option<&'a str> {
    settings[name].as_str().or(settings[name]["content"].as_str())
}

fn raise_exception(message: String) -> Result<String, minijinja::Error> {
    Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
}

fn strftime_now(format: &str) -> Result<String, minijinja::Error> {
    jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now())
        .or_else(|error| raise_exception(error.to_string()))
}
