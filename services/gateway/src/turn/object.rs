//! Follows the JSON of one call as it is written, far enough to find its name and its arguments.
//! The arguments pass on as the model spelled them.

use std::mem::take;

#[derive(Default)]
pub struct Object {
    /// Once it is whole. The reader takes it.
    pub name: Option<String>,
    /// What the reader has yet to take of them.
    pub arguments: String,
    has_arguments: bool,
    /// Whether the arguments stand alone, with no object round them.
    alone: bool,
    member: Member,
    /// The text of the key or value that is being read.
    part: String,
    depth: usize,
    quoted: bool,
    escaped: bool,
}

/// Whose value is being read.
#[derive(Default, PartialEq)]
enum Member {
    Name,
    Arguments,
    #[default]
    Other,
}

/// How an object ended.
#[derive(PartialEq)]
pub enum End {
    Closed,
    /// At what must start a marker, as JSON cannot have it.
    Broken,
}

impl Object {
    /// For a call whose name has been given, so that what follows is its arguments.
    pub fn named(name: String) -> Self {
        let member = Member::Arguments;
        Self { name: Some(name), alone: true, member, depth: 1, ..Self::default() }
    }

    /// The first letter must be `{`.
    pub fn push(&mut self, letter: char) -> Option<End> {
        let (before, structural) = (self.depth, self.nest(letter));
        match letter {
            '<' | '`' if structural => return Some(End::Broken),
            _ if before.max(self.depth) > 1 && self.member == Member::Arguments => {
                self.arguments.push(letter);
                self.has_arguments = true;
                return (self.alone && self.depth == 1).then_some(End::Closed);
            }
            _ if before == 0 => {}
            _ if self.depth == 0 => {
                self.end_member();
                self.arguments.push_str(if self.has_arguments { "" } else { "{}" });
                return Some(End::Closed);
            }
            ',' if structural && self.depth == 1 => self.end_member(),
            ':' if structural && self.depth == 1 => {
                self.member = match self.string().as_deref() {
                    Some("name") => Member::Name,
                    Some("arguments" | "parameters") if !self.has_arguments => Member::Arguments,
                    _ => Member::Other,
                }
            }
            _ => self.part.push(letter),
        }
        None
    }

    /// Tracks the depth, and says whether `letter` is outside every string.
    fn nest(&mut self, letter: char) -> bool {
        if self.quoted {
            self.quoted = self.escaped || letter != '"';
            self.escaped = !self.escaped && letter == '\\';
            return false;
        }
        match letter {
            '"' => self.quoted = true,
            '{' | '[' => self.depth += 1,
            '}' | ']' => self.depth -= 1,
            _ => {}
        }
        !self.quoted
    }

    fn string(&mut self) -> Option<String> {
        serde_json::from_str(&take(&mut self.part)).ok()
    }

    fn end_member(&mut self) {
        match (take(&mut self.member), self.string()) {
            (Member::Name, name) => self.name = name,
            // Some models write them as OpenAI does, as JSON in a string.
            (Member::Arguments, Some(json)) => (self.arguments, self.has_arguments) = (json, true),
            _ => {}
        }
    }
}
