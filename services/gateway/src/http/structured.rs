//! The three ways in which a body asks for constrained output: OpenAI's `response_format`, vLLM's
//! `structured_outputs`, and its older `guided_*` fields.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::body::Body;
use super::unsupported;
use crate::constraint::{Constraint, Shape};
use crate::error::{Error, Result};

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "an object with a `type`")]
pub enum ResponseFormat {
    Text,
    JsonObject,
    JsonSchema { json_schema: NamedSchema },
}

/// Its name and description are for people, and it is always strict.
#[derive(Deserialize)]
#[serde(expecting = "an object with a `schema`")]
pub struct NamedSchema {
    schema: Value,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
pub struct Structured {
    json: Option<Value>,
    json_object: Option<bool>,
    regex: Option<String>,
    choice: Option<Vec<String>>,
    grammar: Option<String>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl Body {
    pub fn constraint(&mut self) -> Result<Option<Constraint>> {
        let any_object = || Shape::Schema(json!({ "type": "object" }));
        let format = self.response_format.take().and_then(|format| match format {
            ResponseFormat::Text => None,
            ResponseFormat::JsonObject => Some(any_object()),
            ResponseFormat::JsonSchema { json_schema } => Some(Shape::Schema(json_schema.schema)),
        });
        let structured = self.structured_outputs.take().unwrap_or_default();
        unsupported::check("structured_outputs.", &structured.others)?;
        let shapes = [
            ("response_format", format),
            ("structured_outputs.json", structured.json.map(Shape::Schema)),
            (
                "structured_outputs.json_object",
                structured.json_object.and_then(|on| on.then(any_object)),
            ),
            ("structured_outputs.regex", structured.regex.map(Shape::Regex)),
            ("structured_outputs.choice", structured.choice.map(Shape::OneOf)),
            ("structured_outputs.grammar", structured.grammar.map(Shape::Grammar)),
            ("guided_json", self.guided_json.take().map(Shape::Schema)),
            ("guided_regex", self.guided_regex.take().map(Shape::Regex)),
            ("guided_choice", self.guided_choice.take().map(Shape::OneOf)),
            ("guided_grammar", self.guided_grammar.take().map(Shape::Grammar)),
        ];
        let mut given = shapes
            .into_iter()
            .filter_map(|(field, shape)| Some(Constraint { field, shape: shape? }));
        match (given.next(), given.next()) {
            (Some(first), Some(second)) => {
                Err(Error::invalid(second.field, format!("cannot be set with `{}`", first.field)))
            }
            (only, _) => Ok(only),
        }
    }
}
