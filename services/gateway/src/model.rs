//! What the gateway knows of the served model: its name, its text and its publisher's defaults.

use std::io::ErrorKind;
use std::path::Path;

use baton_model::{Config, Sampling, read_json};
use serde::Deserialize;
use serde_json::Value;

use crate::error::{Error, Result, StartError};
use crate::request::{Draw, is_neutral};
use crate::text::{Template, Tokenizer, special_token};

/// Keys of `generation_config.json` that Baton cannot apply, each with the JSON of the value that
/// does nothing. Any other value would change every answer, so it is refused, as in a request.
const UNAPPLIED: &[(&str, &str)] = &[
    ("bad_words_ids", "[]"),
    ("begin_suppress_tokens", "[]"),
    ("epsilon_cutoff", "0"),
    ("eta_cutoff", "0"),
    ("frequency_penalty", "0"),
    ("min_length", "0"),
    ("min_new_tokens", "0"),
    ("min_p", "0"),
    ("no_repeat_ngram_size", "0"),
    ("num_beams", "1"),
    ("presence_penalty", "0"),
    ("repetition_penalty", "1"),
    ("sequence_bias", "[]"),
    ("suppress_tokens", "[]"),
    ("typical_p", "1"),
];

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
        let json = read_text(&path).map_err(|error| StartError::file(&path, error))?;
        let tokenizer = Tokenizer::parse(&json).map_err(|error| StartError::file(&path, error))?;
        let settings = optional_json(&folder.join("tokenizer_config.json"))?;
        let template = template(folder, &settings)?;

        let (generation, sampling) = defaults(folder)?;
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

    /// Refuses generation defaults that [`Self::load`] would, and needs no other file.
    pub fn check_defaults(folder: &Path) -> Result<(), StartError> {
        defaults(folder).map(drop)
    }

    /// Accepts this model's name, or none.
    pub(crate) fn check_name(&self, asked: &str) -> Result<()> {
        if asked.is_empty() || asked == self.name {
            return Ok(());
        }
        Err(Error::UnknownModel { asked: asked.into(), served: self.name.clone() })
    }
}

fn defaults(folder: &Path) -> Result<(Value, Sampling), StartError> {
    let path = folder.join("generation_config.json");
    let generation = optional_json(&path)?;
    let sampling = sampling(&generation).map_err(|error| StartError::file(&path, error))?;
    Ok((generation, sampling))
}

/// The defaults that `generation_config.json` gives, or why they cannot be honoured.
fn sampling(generation: &Value) -> Result<Sampling, Box<dyn std::error::Error>> {
    for (key, neutral) in UNAPPLIED {
        let value = &generation[key];
        if !is_neutral(value, neutral) {
            return Err(format!(
                "`{key}` is {value}, but only {neutral} is supported; to do without it, serve a \
                 copy of the model with the key removed"
            )
            .into());
        }
    }
    let mut draw = Option::<Draw>::deserialize(generation)?.unwrap_or_default();
    if generation["do_sample"] == false {
        draw.temperature = Some(0.0);
    }
    Ok(draw.over(Sampling { temperature: 1.0, ..Sampling::GREEDY })?)
}

/// Without the byte order mark that an editor may have added.
fn read_text(path: &Path) -> std::io::Result<String> {
    Ok(std::fs::read_to_string(path)?.trim_start_matches('\u{feff}').into())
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
