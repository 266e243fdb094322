//! Everything that a request demands of a reply's form, as one grammar in llguidance's Lark syntax:
//! any reasoning, left free, and then the text or the calls to tools.

mod gbnf;
mod schema;
mod tools;

use std::fmt::Write;

use llguidance::regex_to_lark;
use serde_json::Value;

use crate::error::{Error, Result};
use crate::text::Tokenizer;
use crate::turn::{END_THINK, THINK, Thinking};
pub use tools::Tools;

const MAX_GRAMMAR_BYTES: usize = 512 << 10;
/// For regexes and for grammars as clients write them, which are the slowest to compile.
const MAX_PATTERN_BYTES: usize = 32 << 10;
/// Any text.
const ANY: &str = "(?s:.*)";

/// What a reply's text must match.
#[derive(Clone, Debug)]
pub struct Constraint {
    /// The field that gave it.
    pub field: &'static str,
    pub shape: Shape,
}

#[derive(Clone, Debug)]
pub enum Shape {
    /// An object, or the JSON of one in a string.
    Schema(Value),
    Regex(String),
    /// Lark or GBNF.
    Grammar(String),
    OneOf(Vec<String>),
}

/// A grammar that is yet to be compiled.
#[derive(Debug)]
pub struct Draft {
    /// The field to blame if it does not.
    pub field: &'static str,
    pub lark: String,
}

/// None if the reply is free.
pub fn draft(
    text: Option<Constraint>,
    tools: Option<&Tools>,
    thinking: Thinking,
    tokenizer: &Tokenizer,
) -> Result<Option<Draft>> {
    let mut lark = Lark { rules: String::new(), count: 0, tokenizer };
    let (field, answer) = match (text, tools) {
        (_, Some(tools)) if tools.must_call() => ("tools", tools.calls(&mut lark)?),
        (Some(Constraint { field, shape }), _) => {
            let text = lark.shape(shape).map_err(|cause| Error::invalid(field, cause))?;
            let calls = tools.map(|tools| tools.calls(&mut lark)).transpose()?;
            (field, calls.map(|calls| format!("{text} | {calls}")).unwrap_or(text))
        }
        (None, Some(tools)) if tools.any_strict() => ("tools", tools.text_or_calls(&mut lark)?),
        _ => return Ok(None),
    };
    let thought = match thinking {
        Thinking::No => String::new(),
        Thinking::Maybe => format!(r"({} /\n\n?/?)?", lark.up_to(Some(THINK), END_THINK)),
        Thinking::Begun => format!(r"{} /\n\n?/?", lark.up_to(None, END_THINK)),
    };
    let lark = format!("{}start: {thought} ({answer})\n", lark.rules);
    within(lark.len(), MAX_GRAMMAR_BYTES).map_err(|cause| Error::invalid(field, cause))?;
    Ok(Some(Draft { field, lark }))
}

fn within(bytes: usize, limit: usize) -> Result<(), String> {
    let cause = || format!("is larger than the limit of {} KiB", limit >> 10);
    if bytes <= limit { Ok(()) } else { Err(cause()) }
}

/// Rules in the making. Each method gives an expression to use in another.
struct Lark<'a> {
    rules: String,
    count: usize,
    tokenizer: &'a Tokenizer,
}

impl Lark<'_> {
    fn rule(&mut self, options: &str, body: &str) -> String {
        self.count += 1;
        let name = format!("part{}", self.count);
        writeln!(self.rules, "{name}{options}: {body}").expect("a string takes any text");
        name
    }

    /// A special token has no bytes that a grammar could spell, so it goes by its id.
    fn words(&self, words: &[&str]) -> String {
        let word = |word: &&str| match self.tokenizer.special(word) {
            Some(id) => format!("<[{id}]>"),
            None => literal(word),
        };
        words.iter().map(word).collect::<Vec<_>>().join(" ")
    }

    /// `open`, and then any text as far as the first `close`. Both are markers.
    fn up_to(&mut self, open: Option<&str>, close: &str) -> String {
        let open = self.words(open.as_slice());
        if self.tokenizer.special(close).is_some() {
            return format!("{open} /{ANY}/ {}", self.words(&[close]));
        }
        format!("{open} {}", self.rule("[lazy]", &format!("/{ANY}/ {}", literal(close))))
    }

    fn shape(&mut self, shape: Shape) -> Result<String, String> {
        if let Shape::Regex(text) | Shape::Grammar(text) = &shape {
            within(text.len(), MAX_PATTERN_BYTES)?;
        }
        let body = match shape {
            Shape::Schema(json) => schema::lark(json, true)?,
            Shape::Regex(regex) if regex.is_empty() => literal(""),
            // As in JSON schemas, `\d` and `\w` are ASCII.
            Shape::Regex(regex) => format!("/{}/", regex_to_lark(&regex, "dw")),
            Shape::Grammar(grammar) => format!("%lark {{ {}\n}}", gbnf::lark(grammar)?),
            Shape::OneOf(texts) if texts.is_empty() => return Err("must not be empty".into()),
            Shape::OneOf(texts) => {
                // As one terminal, since a rule can have only a few thousand alternatives.
                let texts: Vec<_> = texts.iter().map(|text| literal(text)).collect();
                format!("CHOICE\nCHOICE: {}", texts.join(" | "))
            }
        };
        Ok(self.rule("", &body))
    }
}

fn literal(text: &str) -> String {
    Value::from(text).to_string()
}
