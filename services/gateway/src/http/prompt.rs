//! The `prompt` field: a string, a list of ids, or a batch of either. The first value seen
//! decides which, so the ids are read once and nothing is buffered.

use std::fmt;

use serde::Deserialize;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{Deserializer, Error, SeqAccess, Visitor};

use crate::request::{MAX_CHOICES, Prompt};

/// Prompts of text or ids.
pub struct Prompts(pub Vec<Prompt>);

/// An item of the list: an id, or a whole prompt.
enum Item {
    Id(u32),
    Prompt(Prompt),
}

struct FieldVisitor;
struct ItemVisitor;

impl<'de> Deserialize<'de> for Prompts {
    fn deserialize<D: Deserializer<'de>>(reader: D) -> Result<Self, D::Error> {
        reader.deserialize_any(FieldVisitor).map(Self)
    }
}

impl<'de> Deserialize<'de> for Item {
    fn deserialize<D: Deserializer<'de>>(reader: D) -> Result<Self, D::Error> {
        reader.deserialize_any(ItemVisitor)
    }
}

impl<'de> Visitor<'de> for FieldVisitor {
    type Value = Vec<Prompt>;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a string, a list of token ids, or a list of either")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Vec<Prompt>, E> {
        Ok(vec![Prompt::Text(text.into())])
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Vec<Prompt>, A::Error> {
        match items.next_element()? {
            None => Ok(vec![Prompt::Ids(Vec::new())]),
            Some(Item::Id(first)) => {
                let mut ids = vec![first];
                while let Some(id) = items.next_element()? {
                    ids.push(id);
                }
                Ok(vec![Prompt::Ids(ids)])
            }
            Some(Item::Prompt(first)) => {
                let mut prompts = vec![first];
                while let Some(item) = items.next_element()? {
                    let Item::Prompt(prompt) = item else {
                        return Err(Error::custom("a batch of prompts holds a lone id"));
                    };
                    // One more than the limit is enough to be refused for it.
                    prompts.extend((prompts.len() <= MAX_CHOICES).then_some(prompt));
                }
                Ok(prompts)
            }
        }
    }
}

impl<'de> Visitor<'de> for ItemVisitor {
    type Value = Item;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a token id, a string or a list of token ids")
    }

    fn visit_u64<E: Error>(self, id: u64) -> Result<Item, E> {
        let outside = |_| E::custom(format!("the id {id} is outside the vocabulary"));
        id.try_into().map(Item::Id).map_err(outside)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Item, E> {
        Ok(Item::Prompt(Prompt::Text(text.into())))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, ids: A) -> Result<Item, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(ids)).map(Prompt::Ids).map(Item::Prompt)
    }
}
