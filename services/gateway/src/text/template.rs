//! A checkpoint's chat template, rendered as transformers renders it.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, context};
use serde_json::Value;

use super::Conversation;
use super::python_json::tojson;
use crate::error::{Error, Result};

const DEFAULT: &str = "default";
/// Among named templates, the one for a conversation with tools.
const TOOL_USE: &str = "tool_use";

/// Compiled templates, with the special tokens that they may print.
pub struct Template {
    environment: Environment<'static>,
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
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        for name in settings.as_object().into_iter().flat_map(|settings| settings.keys()) {
            if let Some(token) = special_token(settings, name).filter(|_| name.ends_with("_token"))
            {
                environment.add_global(name.clone(), token.to_owned());
            }
        }
        for (name, source) in [(DEFAULT, default), (TOOL_USE, tool_use)] {
            // Python's Jinja reads every kind of line ending as a line feed.
            environment
                .add_template_owned(name, source.replace("\r\n", "\n").replace('\r', "\n"))?;
        }
        Ok(Some(Self { environment }))
    }

    /// The prompt that asks for the assistant's next turn.
    pub fn render(&self, mut conversation: Conversation) -> Result<String> {
        conversation.normalize()?;
        let mut rendered = self.run(&conversation);
        // Some templates tell null content from empty, and others cannot take null at all.
        if rendered.is_err() && conversation.fill_missing_content() {
            rendered = self.run(&conversation);
        }
        rendered.map_err(|error| {
            Error::invalid("messages", format!("the model's chat template refused them: {error}"))
        })
    }

    fn run(
        &self,
        Conversation { messages, tools }: &Conversation,
    ) -> Result<String, minijinja::Error> {
        let tools = Some(tools).filter(|tools| !tools.is_empty());
        let name = if tools.is_some() { TOOL_USE } else { DEFAULT };
        self.environment.get_template(name)?.render(context! {
            messages => Serde(messages),
            tools => Serde(tools),
            documents => (),
            add_generation_prompt => true,
        })
    }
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
