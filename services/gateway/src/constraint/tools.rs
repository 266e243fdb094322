//! The tools that a request offers, and the grammar of calls to them in the model's own format.

use serde_json::{Map, Value, json};

use super::{ANY, Lark, literal, schema};
use crate::error::{Error, Result};
use crate::text::ToolChoice;
use crate::turn::{Body, Format, Offer};

/// The tools that a turn may call, of which there is at least one.
pub struct Tools<'a> {
    functions: Vec<Function<'a>>,
    choice: &'a ToolChoice,
    format: &'static Format,
}

struct Function<'a> {
    /// In the request's list.
    index: usize,
    name: &'a str,
    parameters: &'a Value,
    strict: bool,
}

impl<'a> Tools<'a> {
    /// Checks `tools`, which are in OpenAI's shape. None if none may be called.
    pub fn new(
        tools: &'a [Map<String, Value>],
        choice: &'a ToolChoice,
        format: &'static Format,
    ) -> Result<Option<Self>> {
        let function = |(index, tool): (usize, &'a Map<String, Value>)| {
            let function = tool.get("function").unwrap_or(&Value::Null);
            let name = function["name"].as_str().filter(|name| !name.is_empty());
            let field = || format!("tools[{index}].function.name");
            let name = name.ok_or_else(|| Error::invalid(field(), "must name a function"))?;
            let (parameters, strict) = (&function["parameters"], function["strict"] == true);
            Ok(Function { index, name, parameters, strict })
        };
        let mut functions = tools.iter().enumerate().map(function).collect::<Result<Vec<_>>>()?;
        if let ToolChoice::Named(name) = choice {
            functions.retain(|function| function.name == name);
        }
        let tools = Self { functions, choice, format };
        if tools.functions.is_empty() && tools.must_call() {
            return Err(Error::invalid("tool_choice", "needs a tool that `tools` does not have"));
        }
        Ok(Some(tools).filter(|tools| !tools.functions.is_empty() && *choice != ToolChoice::None))
    }

    pub fn must_call(&self) -> bool {
        matches!(self.choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    pub fn any_strict(&self) -> bool {
        self.functions.iter().any(|function| function.strict)
    }

    /// What to look for in the turn. Beside text that is `constrained`, a call needs its marker.
    pub fn offer(&self, single: bool, constrained: bool) -> Offer {
        let named = matches!(self.choice, ToolChoice::Named(_));
        let entry = |tool: &Function| (tool.name.into(), tool.parameters["properties"].clone());
        let tools = Map::from_iter(self.functions.iter().map(entry)).into();
        let (format, bare) = (self.format, self.format.bare && !constrained);
        Offer { format, tools, bare, single: named || single, named }
    }

    /// A run of calls.
    pub(super) fn calls(&self, lark: &mut Lark) -> Result<String> {
        Ok(format!("{} {}", lark.words(&self.format.first[..1]), self.after_opener(lark)?))
    }

    /// Free text, which once it opens a run of calls must complete them.
    pub(super) fn text_or_calls(&self, lark: &mut Lark) -> Result<String> {
        let calls = self.after_opener(lark)?;
        if self.format.bare {
            let opener = lark.words(&self.format.first[..1]);
            return Ok(format!(r"/\s*[^\s{{]{ANY}/ | {opener}? {calls}"));
        }
        let openers: Vec<_> = self.format.openers().map(|word| lark.up_to(None, word)).collect();
        Ok(format!("/{ANY}/ | ({}) {calls}", openers.join(" | ")))
    }

    fn after_opener(&self, lark: &mut Lark) -> Result<String> {
        let calls = self.functions.iter().map(|function| self.call(function, lark));
        let calls = calls.collect::<Result<Vec<_>>>()?;
        let call = lark.rule("", &calls.join(" | "));
        let Format { first, between, last, .. } = self.format;
        let [first, between, last] = [&first[1..], between, last].map(|words| lark.words(words));
        Ok(lark.rule("", &format!("{first} {call} ({between} {call})* {last}")))
    }

    fn call(&self, function: &Function, lark: &mut Lark) -> Result<String> {
        let &Function { index, name, parameters, strict } = function;
        let mut parameters = match parameters {
            Value::Null => json!({ "additionalProperties": false }),
            given => given.clone(),
        };
        if let Some(keywords) = parameters.as_object_mut() {
            keywords.entry("type").or_insert("object".into());
        }
        let arguments = schema::lark(parameters, strict)
            .map_err(|why| Error::invalid(format!("tools[{index}].function.parameters"), why))?;
        let arguments = lark.rule("", &arguments);
        Ok(match self.format.body {
            Body::Object(key) => {
                let head = literal(&format!(r#"{{"name": {}, "{key}": "#, literal(name)));
                format!(r#"{head} {arguments} "}}""#)
            }
            Body::Named(words) => format!("{} {} {arguments}", literal(name), lark.words(words)),
        })
    }
}
