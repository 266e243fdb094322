//! Grammars in GBNF, as vLLM's clients write them, respelled as Lark.

use llguidance::regex_to_lark;

/// A grammar whose first rule is not written with `::=` is taken to be Lark already.
pub fn lark(grammar: String) -> Result<String, String> {
    let mut lines = grammar.lines().map(str::trim_start);
    let first = lines.find(|line| !line.is_empty() && !line.starts_with('#')).unwrap_or_default();
    if !defines(first.trim_start_matches(is_in_name)) {
        return Ok(grammar);
    }
    let (mut rest, mut lark) = (grammar.trim_start(), String::new());
    while let Some(first) = rest.chars().next() {
        let length = match first {
            '"' => closed(rest, '"')?,
            '[' => closed(rest, ']')?,
            '{' => closed(rest, '}')?,
            '#' => rest.find('\n').unwrap_or(rest.len()),
            ':' if defines(rest) => "::=".len(),
            _ if is_in_name(first) => rest.find(|letter| !is_in_name(letter)).unwrap_or(rest.len()),
            _ => first.len_utf8(),
        };
        let (word, after) = rest.split_at(length);
        rest = after.trim_start();
        match first {
            '#' => {}
            ':' => lark.push_str(": "),
            '[' | '.' => {
                // Repeated as one lexeme, which is far cheaper than one for each character.
                let times = if rest.starts_with(['*', '+']) { &rest[..1] } else { "" };
                rest = &rest[times.len()..];
                let class = word[1..].replace(r"\[", "[").replace('[', r"\[");
                lark += &format!("/{first}{}{times}/s ", regex_to_lark(&class, ""));
            }
            _ if is_in_name(first) => {
                lark.push_str(if defines(rest) { "\n" } else { "" });
                lark += &format!("{} ", name(word));
            }
            _ => lark += &format!("{word} "),
        }
    }
    Ok(lark)
}

fn is_in_name(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || matches!(letter, '_' | '-')
}

fn defines(after_name: &str) -> bool {
    after_name.trim_start().starts_with("::=")
}

/// The length of what `text` starts with, to the first `close` that is not escaped.
fn closed(text: &str, close: char) -> Result<usize, String> {
    let mut letters = text.char_indices().skip(1);
    while let Some((at, letter)) = letters.next() {
        match letter {
            '\\' => drop(letters.next()),
            _ if letter == close => return Ok(at + 1),
            _ => {}
        }
    }
    Err(format!("the grammar lacks a closing `{close}`"))
}

/// Lark starts at `start`, and takes a name with capitals for a terminal.
fn name(name: &str) -> String {
    if name == "root" {
        return "start".into();
    }
    let letters = name.chars().map(|letter| match letter {
        'A'..='Z' => format!("--{}", letter.to_ascii_lowercase()),
        _ => letter.into(),
    });
    format!("rule-{}", letters.collect::<String>())
}
