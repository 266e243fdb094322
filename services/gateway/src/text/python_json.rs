//! The `tojson` filter of chat templates. Models were trained on what Python's `json.dumps` writes,
//! so its spacing, key order, escapes and numbers are kept to the byte.

use std::fmt::Write;

use minijinja::value::{Kwargs, Serde};
use minijinja::{Error, ErrorKind};
use serde_json::Value;

struct Style {
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<usize>,
    comma: String,
    colon: String,
}

/// Takes the keywords `ensure_ascii`, `indent`, `separators` and `sort_keys`.
pub fn tojson(value: minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let separators: Option<Serde<(String, String)>> = options.get("separators")?;
    let default_comma = if indent.is_some() { "," } else { ", " };
    let (comma, colon) = separators.map_or((default_comma.into(), ": ".into()), |pair| pair.0);
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let (ensure_ascii, sort_keys) = (flag("ensure_ascii")?, flag("sort_keys")?);
    options.assert_all_used()?;
    let value = serde_json::to_value(value)
        .map_err(|error| Error::new(ErrorKind::BadSerialization, error.to_string()))?;
    let mut out = String::new();
    Style { ensure_ascii, sort_keys, indent, comma, colon }.value(&value, 0, &mut out);
    Ok(out)
}

impl Style {
    fn value(&self, value: &Value, depth: usize, out: &mut String) {
        match value {
            Value::Array(items) => {
                let items = items.iter().map(|item| (None, item)).collect();
                self.container(['[', ']'], items, depth, out);
            }
            Value::Object(fields) => {
                let mut fields: Vec<_> =
                    fields.iter().map(|(k, v)| (Some(k.as_str()), v)).collect();
                if self.sort_keys {
                    fields.sort_by_key(|(key, _)| *key);
                }
                self.container(['{', '}'], fields, depth, out);
            }
            Value::String(text) => self.string(text, out),
            Value::Number(number) => match number.as_f64().filter(|_| number.is_f64()) {
                Some(real) => out.push_str(&float(real)),
                None => out.push_str(&number.to_string()),
            },
            Value::Null | Value::Bool(_) => out.push_str(&value.to_string()),
        }
    }

    fn container(
        &self,
        [open, close]: [char; 2],
        entries: Vec<(Option<&str>, &Value)>,
        depth: usize,
        out: &mut String,
    ) {
        out.push(open);
        for (index, (key, value)) in entries.iter().enumerate() {
            if index > 0 {
                out.push_str(&self.comma);
            }
            self.new_line(depth + 1, out);
            if let Some(key) = key {
                self.string(key, out);
                out.push_str(&self.colon);
            }
            self.value(value, depth + 1, out);
        }
        if !entries.is_empty() {
            self.new_line(depth, out);
        }
        out.push(close);
    }

    fn new_line(&self, depth: usize, out: &mut String) {
        if let Some(indent) = self.indent {
            out.push('\n');
            out.extend(std::iter::repeat_n(' ', indent * depth));
        }
    }

    fn string(&self, text: &str, out: &mut String) {
        for letter in Value::from(text).to_string().chars() {
            if self.ensure_ascii && letter > '~' {
                for unit in letter.encode_utf16(&mut [0; 2]) {
                    write!(out, "\\u{unit:04x}").expect("a string takes any text");
                }
            } else {
                out.push(letter);
            }
        }
    }
}

/// Rust and Python turn to an exponent at the same sizes, but Python signs and pads it.
fn float(real: f64) -> String {
    let text = format!("{real:?}");
    match text.split_once('e').map(|(digits, power)| (digits, power.parse::<i32>())) {
        Some((digits, Ok(power))) => format!("{digits}e{power:+03}"),
        _ => text,
    }
}
