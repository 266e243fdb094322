//! Finds calls to tools in a turn's text. A call is announced as soon as its name is whole, and its
//! arguments follow as they come. What looked like a call and never got a name is given back as text.

use std::mem::take;
use std::sync::Arc;

use serde_json::{Map, Value};

use super::object::{End, Object};
use super::tags::{FUNCTION, Tags};
use super::{Body, Call, Format, Said, Watch};

/// The calls that a turn may make.
#[derive(Clone, Debug)]
pub struct Offer {
    pub format: &'static Format,
    /// From each tool's name to the `properties` of its schema.
    pub tools: Arc<Map<String, Value>>,
    /// Whether a call may come with no marker. Its name then tells it from other JSON.
    pub bare: bool,
    /// Whether the turn ends with its first call.
    pub single: bool,
    /// Whether the request named the tool.
    pub named: bool,
}

pub struct Calls {
    pub offer: Offer,
    /// Announced so far.
    pub count: u32,
    place: Place,
    watch: Watch,
    /// What is text unless a call follows: white space, markers, and a call without its name.
    held: String,
    /// Whether there has been text, a marker or a call.
    begun: bool,
}

enum Place {
    Text,
    /// Among the words round calls.
    Between,
    /// In a name that stands before its arguments. Has all that has come of it and after it.
    Name(String),
    /// In a call that is yet to be announced.
    Unnamed(Object),
    Call(Object),
    /// In the name of a call that is written as tags.
    TagName(String),
    Tags(Tags),
}

impl Calls {
    pub fn new(offer: Offer) -> Self {
        let (place, watch, held) = (Place::Text, Watch::default(), String::new());
        Self { offer, count: 0, place, watch, held, begun: false }
    }

    pub fn is_complete(&self) -> bool {
        self.offer.single
            && self.count > 0
            && !matches!(self.place, Place::Call(_) | Place::Tags(_))
    }

    pub fn push(&mut self, letter: char, said: &mut Said) {
        if self.is_complete() {
            return;
        }
        match std::mem::replace(&mut self.place, Place::Text) {
            Place::Text => self.text(letter, said),
            Place::Between => self.between(letter, said),
            Place::Name(head) if letter == '{' => {
                let name = head.trim_start().split(['\n', '<']).next().unwrap_or_default();
                self.unnamed(Object::named(name.trim_end().into()), letter, said);
            }
            Place::Name(head) => {
                self.held.push(letter);
                self.place = Place::Name(head + letter.encode_utf8(&mut [0; 4]));
            }
            Place::Unnamed(object) => self.unnamed(object, letter, said),
            Place::Call(mut object) => {
                let end = object.push(letter);
                self.pass_on(object, end, letter, said);
            }
            Place::TagName(name) if letter == '>' && !name.is_empty() => {
                let properties = self.offer.tools.get(&name).cloned().unwrap_or_default();
                self.place = Place::Tags(Tags::new(properties));
                self.announce(name, said);
            }
            Place::TagName(name) => {
                self.held.push(letter);
                self.place = Place::TagName(name + letter.encode_utf8(&mut [0; 4]));
            }
            Place::Tags(mut tags) => {
                let mut arguments = String::new();
                let closed = tags.push(letter, &mut arguments);
                self.place = if closed { Place::Between } else { Place::Tags(tags) };
                self.extend(arguments, said);
            }
        }
    }

    pub fn finish(&mut self, said: &mut Said) {
        match self.place {
            Place::Between if self.count > 0 => {}
            Place::Text => {
                self.watch.release(&mut self.held);
                self.give_back(said);
            }
            _ => self.give_back(said),
        }
    }

    fn text(&mut self, letter: char, said: &mut Said) {
        if self.watch.is_empty() {
            if letter.is_whitespace() {
                return self.held.push(letter);
            }
            if letter == '{' && !self.begun && self.offer.bare {
                return self.unnamed(Object::default(), letter, said);
            }
        }
        let blanks = self.held.len();
        let opener = self.watch.push(letter, self.offer.format.openers(), &mut self.held);
        if self.held.len() > blanks {
            self.give_back(said);
        }
        if let Some(opener) = opener {
            self.held.push_str(opener);
            (self.place, self.begun) = (Place::Between, true);
        }
    }

    fn between(&mut self, letter: char, said: &mut Said) {
        let format = self.offer.format;
        let named = matches!(format.body, Body::Named(_));
        if self.watch.is_empty() && letter == '{' && !named {
            return self.unnamed(Object::default(), letter, said);
        }
        self.held.push(letter);
        self.place = Place::Between;
        if self.watch.is_empty() && letter.is_whitespace() {
            return;
        }
        let mut stray = String::new();
        match self.watch.push(letter, format.words(), &mut stray) {
            _ if !stray.is_empty() => {
                (self.place, self.watch) = (Place::Text, Watch::default());
                self.give_back(said);
            }
            Some(FUNCTION) => self.place = Place::TagName(String::new()),
            Some(word) if named && format.first.ends_with(&[word]) => {
                self.place = Place::Name(String::new());
            }
            Some(word) if self.count > 0 && format.last.contains(&word) => self.held.clear(),
            _ => {}
        }
    }

    fn unnamed(&mut self, mut object: Object, letter: char, said: &mut Said) {
        self.held.push(letter);
        let end = object.push(letter);
        match object.name.take() {
            None if end.is_none() => self.place = Place::Unnamed(object),
            Some(name)
                if !name.is_empty() && (self.begun || self.offer.tools.contains_key(&name)) =>
            {
                self.announce(name, said);
                self.pass_on(object, end, letter, said);
            }
            _ => self.give_back(said),
        }
    }

    fn announce(&mut self, name: String, said: &mut Said) {
        let id = Some(format!("call_{:032x}", fastrand::u128(..)));
        said.add(Call { index: self.count, id, name: Some(name), ..Call::default() });
        (self.count, self.begun) = (self.count + 1, true);
        self.held.clear();
    }

    /// Sends more of the arguments of the call that was last announced.
    fn extend(&self, arguments: String, said: &mut Said) {
        if !arguments.is_empty() {
            said.add(Call { index: self.count - 1, arguments, ..Call::default() });
        }
    }

    /// Sends what `letter` has added to `object`.
    fn pass_on(&mut self, mut object: Object, end: Option<End>, letter: char, said: &mut Said) {
        self.extend(take(&mut object.arguments), said);
        self.place = if end.is_some() { Place::Between } else { Place::Call(object) };
        if end == Some(End::Broken) {
            self.push(letter, said);
        }
    }

    fn give_back(&mut self, said: &mut Said) {
        said.text.push_str(&self.held);
        self.held.clear();
        self.begun = true;
    }
}
