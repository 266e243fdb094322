//! What the gateway knows of the served model: its name, its text and its publisher's defaults.

use std::io::ErrorKind;
use std::path::Path;

use baton_model::{Config, Sampling, read_json};
use serde::Deserialize;
use serde_json::Value;

use crate::error::{Error, Result, StartError};
use crate::request::Draw;
use crate::text::{Template, Tokenizer, special_token};

/// A checkpoint without its weights.
pub struct Model {
    pub(crate) name: String,
    /// The model's own size, which may be more than its tokenizer's.
    pub(crate) vocab: u32,
    pub(crate) tokenizer: Tokenizer,
    pub(crate) template: Option<Template>,
    pub(crate) eos: Vec<u32>,
    /// For requests that set none. Its seed is not used.
    pub(crate) sampling: Sampling,
}

impl Model {
    /// Reads the tokenizer, chat template and generation defaults in `folder`. Requests call the
    /// model `name`. Blocks for as long as the tokenizer takes to build, a fraction of a second.
    pub fn load(folder: &Path, name: impl Into<String>) -> Result<Self, StartError> {
        let vocab = Config::read(folder)?.vocab as u32;
        let path = folder.join("tokenizer.json");
        let json =
            std::fs::read_to_string(&path).map_err(|error| StartError::file(&path, error))?;
        let tokenizer = Tokenizer::parse(&json).map_err(|error| StartError::file(&path, error))?;
        let settings = optional_json(&folder.join("tokenizer_config.json"))?;
        let template = template(folder, &settings)?;

        let path = folder.join("generation_config.json");
        let generation = optional_json(&path)?;
        let neutral = Sampling { temperature: 1.0, ..Sampling::GREEDY };
        let sampling = Option::<Draw>::deserialize(&generation)
            .map_err(|error| StartError::file(&path, error))?
            .unwrap_or_default()
            .over(neutral)
            .map_err(|error| StartError::file(&path, error))?;
        if generation["repetition_penalty"].as_f64().is_some_and(|penalty| penalty != 1.0) {
            tracing::warn!("{} sets a repetition_penalty, which is not applied", path.display());
        }

        let mut eos = listed_eos(&generation);
        if eos.is_empty() {
            eos = listed_eos(&optional_json(&folder.join("config.json"))?);
        }
        eos.extend(special_token(&settings, "eos_token").and_then(|token| tokenizer.id(token)));
        eos.retain(|&id| id < vocab);
        eos.sort_unstable();
        eos.dedup();
        Ok(Self { name: name.into(), vocab, tokenizer, template, eos, sampling })
    }

    /// Accepts this model's name, or none.
    pub(crate) fn check_name(&self, asked: &str) -> Result<()> {
        if asked.is_empty() || asked == self.name {
            return Ok(());
        }
        Err(Error::UnknownModel { asked: asked.into(), served: self.name.clone() })
    }
}

/// Null if there is no such file.
fn optional_json(path: &Path) -> Result<Value, StartError> {
    Ok(if path.exists() { read_json(path)? } else { Value::Null })
}

/// `eos_token_id` is one id or a list.
fn listed_eos(config: &Value) -> Vec<u32> {
    let listed = &config["eos_token_id"];
    let ids = listed.as_array().map_or(std::slice::from_ref(listed), Vec::as_slice);
    ids.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
}

fn template(folder: &Path, settings: &Value) -> Result<Option<Template>, StartError> {
    let path = folder.join("chat_template.jinja");
    let (file, source) = match std::fs::read_to_string(&path) {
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
