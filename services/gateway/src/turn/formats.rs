//! How each family of models writes calls to tools. One row serves both to read a model's calls and
//! to make the grammar that forces them.

use super::tags::FUNCTION;

/// A run of calls is `first`, then bodies with `between` between them, then `last`. Each of these
/// is a list of words: markers, punctuation or white space.
#[derive(Debug)]
pub struct Format {
    /// A chat template that has all of these is written for this format.
    signs: &'static [&'static str],
    /// Its first word opens the calls.
    pub first: &'static [&'static str],
    pub between: &'static [&'static str],
    pub last: &'static [&'static str],
    pub body: Body,
    /// Another spelling of the word that opens the calls.
    alias: Option<&'static str>,
    /// Whether a turn may start with a body and no marker.
    pub bare: bool,
    /// Whether the model, left to itself, writes tags in place of a body.
    tagged: bool,
}

/// How one call is written.
#[derive(Debug)]
pub enum Body {
    /// A JSON object with a `name`, and the arguments under this key.
    Object(&'static str),
    /// The name, these words, and the arguments.
    Named(&'static [&'static str]),
}

const QWEN: Format = Format {
    signs: &[],
    first: &["<tool_call>", "\n"],
    between: &["\n", "</tool_call>", "\n", "<tool_call>", "\n"],
    last: &["\n", "</tool_call>"],
    body: Body::Object("arguments"),
    alias: None,
    bare: false,
    tagged: false,
};

const QWEN_CODER: Format = Format { signs: &[FUNCTION], tagged: true, ..QWEN };

const GRANITE_3: Format = Format {
    signs: &["<|tool_call|>"],
    first: &["<|tool_call|>", "["],
    between: &[",", " "],
    last: &["]"],
    alias: Some("<tool_call>"),
    ..QWEN
};

const LLAMA_3: Format = Format {
    signs: &["<|start_header_id|>"],
    first: &["<|python_tag|>"],
    between: &[";", " "],
    last: &[],
    body: Body::Object("parameters"),
    bare: true,
    ..QWEN
};

const CALLS: [&str; 2] = ["<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"];
const CALL: [&str; 2] = ["<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"];
const SEPARATOR: &str = "<｜tool▁sep｜>";

const DEEPSEEK_V3: Format = Format {
    signs: &[SEPARATOR, "```json"],
    first: &[CALLS[0], CALL[0], "function", SEPARATOR],
    between: &["\n", "```", CALL[1], "\n", CALL[0], "function", SEPARATOR],
    last: &["\n", "```", CALL[1], CALLS[1]],
    body: Body::Named(&["\n```json\n"]),
    ..QWEN
};

const DEEPSEEK_V3_1: Format = Format {
    signs: &[SEPARATOR],
    first: &[CALLS[0], CALL[0]],
    between: &[CALL[1], CALL[0]],
    last: &[CALL[1], CALLS[1]],
    body: Body::Named(&[SEPARATOR]),
    ..QWEN
};

impl Format {
    /// The format that a chat template is written for. Qwen's is also the commonest elsewhere.
    pub fn of(template: &str) -> &'static Self {
        let mut known =
            [&DEEPSEEK_V3, &DEEPSEEK_V3_1, &GRANITE_3, &LLAMA_3, &QWEN_CODER].into_iter();
        known.find(|known| known.signs.iter().all(|sign| template.contains(sign))).unwrap_or(&QWEN)
    }

    pub fn openers(&self) -> impl Iterator<Item = &'static str> + Clone + use<> {
        [self.first[0]].into_iter().chain(self.alias)
    }

    /// Every word that may stand round a call or within it.
    pub fn words(&self) -> impl Iterator<Item = &'static str> + Clone + use<> {
        let within = if let Body::Named(words) = self.body { words } else { &[] };
        let lists = [self.first, self.between, self.last, within];
        lists
            .into_iter()
            .flatten()
            .copied()
            .chain(self.alias)
            .chain(self.tagged.then_some(FUNCTION))
    }
}
