//! Parts an assistant's turn into its reasoning, its text and its calls to tools.
//!
//! Everything is read a character at a time, so the result cannot depend on how the text arrives.

mod calls;
mod formats;
mod object;
mod tags;
mod watch;

use std::mem::take;

use calls::Calls;
pub use calls::Offer;
pub use formats::{Body, Format};
use watch::Watch;

/// What opens reasoning, at the start of a turn.
pub const THINK: &str = "<think>";
pub const END_THINK: &str = "</think>";

/// A turn, or a piece of one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Said {
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<Call>,
}

/// A call to a tool, or a piece of one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Call {
    /// Its place among the turn's calls.
    pub index: u32,
    /// In its first piece only, like its name.
    pub id: Option<String>,
    pub name: Option<String>,
    pub arguments: String,
}

impl Said {
    pub fn is_empty(&self) -> bool {
        self.text.is_empty() && self.reasoning.is_empty() && self.calls.is_empty()
    }

    /// Adds the piece that follows this one.
    pub fn append(&mut self, next: Self) {
        self.reasoning.push_str(&next.reasoning);
        self.text.push_str(&next.text);
        next.calls.into_iter().for_each(|call| self.add(call));
    }

    fn add(&mut self, call: Call) {
        match self.calls.last_mut().filter(|last| last.index == call.index) {
            Some(last) => last.arguments.push_str(&call.arguments),
            None => self.calls.push(call),
        }
    }
}

/// Whether a turn starts with reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Thinking {
    #[default]
    No,
    /// If the model opens it.
    Maybe,
    /// The prompt has opened it.
    Begun,
}

impl Thinking {
    /// For a model that can reason.
    pub fn after(prompt: &str) -> Self {
        match prompt.trim_end() {
            prompt if prompt.ends_with(THINK) => Self::Begun,
            prompt if prompt.ends_with(END_THINK) => Self::No,
            _ => Self::Maybe,
        }
    }
}

/// Reads one turn. With no thinking and no offer, all of it is text.
pub struct Reader {
    thinking: Thinking,
    watch: Watch,
    /// What came before it was known whether reasoning opens.
    opening: String,
    /// Line breaks that follow a marker of reasoning are part of it.
    after_marker: bool,
    calls: Option<Calls>,
}

impl Reader {
    pub fn new(thinking: Thinking, offer: Option<Offer>) -> Self {
        let (watch, opening, calls) = (Watch::default(), String::new(), offer.map(Calls::new));
        Self { thinking, watch, opening, after_marker: thinking == Thinking::Begun, calls }
    }

    /// Whether this special token must be pushed, though it is not to be shown.
    pub fn needs(&self, token: &[u8]) -> bool {
        let of_thinking = [THINK, END_THINK].into_iter().filter(|_| self.thinking != Thinking::No);
        let of_calls = self.calls.iter().flat_map(|calls| calls.offer.format.words());
        of_thinking.chain(of_calls).any(|word| word.as_bytes() == token)
    }

    /// Whether the model has made a call of its own choosing.
    pub fn chose_to_call(&self) -> bool {
        self.calls.as_ref().is_some_and(|calls| calls.count > 0 && !calls.offer.named)
    }

    /// Whether the turn has all the calls that it may have, and so is over.
    pub fn is_complete(&self) -> bool {
        self.calls.as_ref().is_some_and(Calls::is_complete)
    }

    /// Takes in `text`, and adds to `said` what is now certain.
    pub fn push(&mut self, text: &str, said: &mut Said) {
        text.chars().for_each(|letter| self.letter(letter, said));
    }

    /// Ends the turn, and releases what was held.
    pub fn finish(&mut self, said: &mut Said) {
        match self.thinking {
            Thinking::Maybe => self.answer_without_thinking(said),
            Thinking::Begun => self.watch.release(&mut said.reasoning),
            Thinking::No => {}
        }
        self.calls.iter_mut().for_each(|calls| calls.finish(said));
    }

    fn letter(&mut self, letter: char, said: &mut Said) {
        self.after_marker &= letter == '\n';
        match (self.thinking, &mut self.calls) {
            _ if self.after_marker => {}
            (Thinking::No, None) => said.text.push(letter),
            (Thinking::No, Some(calls)) => calls.push(letter, said),
            (Thinking::Begun, _) => {
                if self.watch.push(letter, [END_THINK], &mut said.reasoning).is_some() {
                    (self.thinking, self.after_marker) = (Thinking::No, true);
                }
            }
            _ if letter.is_whitespace() && self.watch.is_empty() => self.opening.push(letter),
            (Thinking::Maybe, _) => {
                let blanks = self.opening.len();
                if self.watch.push(letter, [THINK], &mut self.opening).is_some() {
                    (self.thinking, self.after_marker) = (Thinking::Begun, true);
                } else if self.opening.len() > blanks {
                    self.answer_without_thinking(said);
                }
            }
        }
    }

    fn answer_without_thinking(&mut self, said: &mut Said) {
        let mut text = take(&mut self.opening);
        self.watch.release(&mut text);
        self.thinking = Thinking::No;
        self.push(&text, said);
    }
}
