//! What the gateway knows of the served model: its name, its text and its publisher's defaults.

mod defaults;
mod grammars;

use std::io::ErrorKind;
use std::path::Path;

use baton_model::{Config, read_json};
use serde_json::Value;

use crate::error::{Error, Result, StartError};
use crate::request::Draw;
use crate::text::{Template, Tokenizer, special_token};
use defaults::Defaults;
use grammars::Checker;
pub use grammars::Trial;

/// For ids that are turned into text, of which one may be hundreds of bytes.
const MAX_TEXT_BYTES: usize = 16 << 20;

/// A checkpoint without its weights.
pub struct Model {
    pub(crate) name: String,
    /// The model's own size, which may be more than its tokenizer's.
    pub(crate) vocab: u32,
    pub(crate) tokenizer: Tokenizer,
    pub(crate) template: Option<Template>,
    pub(crate) eos: Vec<u32>,
    pub(crate) checker: Checker,
    /// For requests that set none, as is `max_tokens`.
    pub(crate) defaults: Draw,
    pub(crate) max_tokens: Option<u32>,
}

impl Model {
    /// Reads the tokenizer, chat template and generation defaults in `folder`. Requests call the
    /// model `name`. Blocks for as long as the tokenizer takes to build, a fraction of a second.
    pub fn load(folder: &Path, name: impl Into<String>, trial: Trial) -> Result<Self, StartError> {
        let vocab = Config::read(folder)?.vocab as u32;
        let path = folder.join("tokenizer.json");
        let json = read_text(&path).map_err(|error| StartError::file(&path, error))?;
        let tokenizer = Tokenizer::parse(&json).map_err(|error| StartError::file(&path, error))?;
        let checker = Checker::new(folder, vocab as usize, trial);
        let settings = optional_json(&folder.join("tokenizer_config.json"))?;
        let template = template(folder, &settings)?;

        let Defaults { draw: defaults, max_tokens, mut eos } = Defaults::read(folder)?;
        eos.extend(special_token(&settings, "eos_token").and_then(|token| tokenizer.id(token)));
        eos.retain(|&id| id < vocab);
        eos.sort_unstable();
        eos.dedup();
        Ok(Self {
            name: name.into(),
            vocab,
            tokenizer,
            template,
            eos,
            checker,
            defaults,
            max_tokens,
        })
    }

    /// Refuses generation defaults that [`Self::load`] would, and needs no other file.
    pub fn check_defaults(folder: &Path) -> Result<(), StartError> {
        Defaults::read(folder).map(drop)
    }

    /// Accepts this model's name, or none.
    pub(crate) fn check_name(&self, asked: &str) -> Result<()> {
        if asked.is_empty() || asked == self.name {
            return Ok(());
        }
        Err(Error::UnknownModel { asked: asked.into(), served: self.name.clone() })
    }

    /// Refuses `field` if it has an id that the model does not.
    pub(crate) fn check_ids<'a>(
        &self,
        field: &str,
        ids: impl IntoIterator<Item = &'a u32>,
    ) -> Result<()> {
        let Some(id) = ids.into_iter().find(|&&id| id >= self.vocab) else { return Ok(()) };
        let cause = format!("the id {id} is outside the vocabulary of {} tokens", self.vocab);
        Err(Error::invalid(field, cause))
    }

    pub(crate) fn template(&self) -> Result<&Template> {
        let cause = "the model has no chat template; send a plain prompt instead";
        self.template.as_ref().ok_or_else(|| Error::invalid("messages", cause))
    }

    /// The text of the ids in `field`, special tokens included.
    pub(crate) fn detokenize(&self, field: &str, ids: &[u32]) -> Result<String> {
        self.check_ids(field, ids)?;
        if ids.iter().map(|&id| self.tokenizer.bytes(id).len()).sum::<usize>() > MAX_TEXT_BYTES {
            let cause = format!("stand for over the limit of {} MiB of text", MAX_TEXT_BYTES >> 20);
            return Err(Error::invalid(field, cause));
        }
        self.tokenizer.decode(ids).map_err(|error| Error::invalid(field, error))
    }
}

/// Without the byte order mark that an editor may have added.
fn read_text(path: &Path) -> std::io::Result<String> {
    Ok(std::fs::read_to_string(path)?.trim_start_matches('\u{feff}').into())
}

/// Null if there is no such file.
fn optional_json(path: &Path) -> Result<Value, StartError> {
    Ok(if path.exists() { read_json(path)? } else { Value::Null })
}

fn template(folder: &Path, settings: &Value) -> Result<Option<Template>, StartError> {
    let path = folder.join("chat_template.jinja");
    let (file, source) = match read_text(&path) {
        Ok(text) => (Some(text), path),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            (None, folder.join("tokenizer_config.json"))
        }
        Err(error) => return Err(StartError::file(&path, error)),
    };
    let template = Template::compile(file.as_deref(), settings)
        .map_err(|error| StartError::file(&source, format!("bad chat template: {error}")))?;
    if template.is_none() {
        tracing::warn!(
            "{} has no chat template, so chat requests will be refused",
            folder.display()
        );
    }
    Ok(template)
}
