//! The `prompt` field: a string, a list of ids, or a batch of one of either. The first value seen
//! decides which, so the ids are read once and nothing is buffered.

use std::fmt;

use serde::Deserialize;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{Deserializer, Error, IgnoredAny, SeqAccess, Visitor};

use crate::request::Prompt;

/// A prompt of text or ids.
pub struct PromptField(pub Prompt);

/// The first item of a list: an id, or a whole prompt.
enum First {
    Id(u32),
    Prompt(Prompt),
}

struct FieldVisitor;
struct FirstVisitor;

impl<'de> Deserialize<'de> for PromptField {
    fn deserialize<D: Deserializer<'de>>(reader: D) -> Result<Self, D::Error> {
        reader.deserialize_any(FieldVisitor).map(Self)
    }
}

impl<'de> Deserialize<'de> for First {
    fn deserialize<D: Deserializer<'de>>(reader: D) -> Result<Self, D::Error> {
        reader.deserialize_any(FirstVisitor)
    }
}

impl<'de> Visitor<'de> for FieldVisitor {
    type Value = Prompt;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a string or a list of token ids")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Prompt, E> {
        Ok(Prompt::Text(text.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Prompt, A::Error> {
        match items.next_element()? {
            None => Ok(Prompt::Ids(Vec::new())),
            Some(First::Id(first)) => {
                let mut ids = vec![first];
                while let Some(id) = items.next_element()? {
                    ids.push(id);
                }
                Ok(Prompt::Ids(ids))
            }
            Some(First::Prompt(prompt)) => match items.next_element::<IgnoredAny>()? {
                None => Ok(prompt),
                Some(_) => Err(Error::custom("several prompts in one request are not supported")),
            },
        }
    }
}

impl<'de> Visitor<'de> for FirstVisitor {
    type Value = First;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a token id, a string or a list of token ids")
    }

    fn visit_u64<E: Error>(self, id: u64) -> Result<First, E> {
        let outside = |_| E::custom(format!("the id {id} is outside the vocabulary"));
        id.try_into().map(First::Id).map_err(outside)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<First, E> {
        FieldVisitor.visit_str(text).map(First::Prompt)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, ids: A) -> Result<First, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(ids)).map(Prompt::Ids).map(First::Prompt)
    }
}
