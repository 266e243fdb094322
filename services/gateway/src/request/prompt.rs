//! From a prompt in any of its forms to ids.

use crate::error::{Error, Result};
use crate::model::Model;
use crate::text::Conversation;

/// What the model is asked to continue.
#[derive(Clone, Debug)]
pub enum Prompt {
    Text(String),
    Chat(Conversation),
    Ids(Vec<u32>),
}

/// A prompt in ids, all inside the vocabulary.
#[derive(Clone, Debug)]
pub struct Tokenized {
    pub ids: Vec<u32>,
    /// What they were made from, unless they came as ids.
    pub text: Option<String>,
}

impl Prompt {
    pub fn chat(&self) -> Option<&Conversation> {
        if let Self::Chat(chat) = self { Some(chat) } else { None }
    }

    /// By default only plain text gains the tokenizer's special tokens: a template writes its own.
    pub fn tokenize(&self, model: &Model, add_special_tokens: Option<bool>) -> Result<Tokenized> {
        let encode = |text: String, by_default| {
            let ids = model.tokenizer.encode(&text, add_special_tokens.unwrap_or(by_default));
            ids.map(|ids| Tokenized { ids, text: Some(text) })
                .map_err(|error| Error::invalid("prompt", format!("cannot be tokenized: {error}")))
        };
        let prompt = match self {
            Self::Ids(ids) => Tokenized { ids: ids.clone(), text: None },
            Self::Text(text) => encode(text.clone(), true)?,
            Self::Chat(chat) => encode(model.template()?.render(chat)?, false)?,
        };
        model.check_ids("prompt", &prompt.ids)?;
        Ok(prompt)
    }
}
