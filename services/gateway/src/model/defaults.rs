//! What a publisher sets for requests that say nothing, in `generation_config.json`.

use std::num::NonZero;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::optional_json;
use crate::error::StartError;
use crate::request::{Draw, is_neutral};

/// Keys of `generation_config.json` that Baton cannot apply, each with the JSON of the value that
/// does nothing. Any other value would change every answer, so it is refused, as in a request.
const UNAPPLIED: &[(&str, &str)] = &[
    ("bad_words_ids", "[]"),
    ("begin_suppress_tokens", "[]"),
    ("epsilon_cutoff", "0"),
    ("eta_cutoff", "0"),
    ("min_length", "0"),
    ("min_new_tokens", "0"),
    ("no_repeat_ngram_size", "0"),
    ("num_beams", "1"),
    ("sequence_bias", "[]"),
    ("suppress_tokens", "[]"),
    ("typical_p", "1"),
];

/// The keys of `generation_config.json` that are not in a [`Draw`].
#[derive(Default, Deserialize)]
struct Generation {
    do_sample: Option<bool>,
    max_new_tokens: Option<NonZero<u32>>,
    eos_token_id: Option<Ids>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "must be an id or a list of ids")]
enum Ids {
    One(i64),
    Many(Vec<i64>),
}

pub struct Defaults {
    pub draw: Draw,
    pub max_tokens: Option<u32>,
    pub eos: Vec<u32>,
}

impl Defaults {
    /// If that file lists no end of sequence, `config.json` may.
    pub fn read(folder: &Path) -> Result<Self, StartError> {
        let path = folder.join("generation_config.json");
        let honoured = honour(&optional_json(&path)?);
        let (generation, draw) = honoured.map_err(|error| StartError::file(&path, error))?;
        let mut eos = listed(generation.eos_token_id);
        if eos.is_empty() {
            let path = folder.join("config.json");
            let config = keys::<Generation>(&optional_json(&path)?);
            eos = listed(config.map_err(|error| StartError::file(&path, error))?.eos_token_id);
        }
        Ok(Self { draw, max_tokens: generation.max_new_tokens.map(NonZero::get), eos })
    }
}

/// The publisher's defaults, or why they cannot be honoured.
fn honour(file: &Value) -> Result<(Generation, Draw), Box<dyn std::error::Error>> {
    for (key, neutral) in UNAPPLIED {
        let value = &file[key];
        if !is_neutral(value, neutral) {
            return Err(format!(
                "`{key}` is {value}, but only {neutral} is supported; to do without it, serve a \
                 copy of the model with the key removed"
            )
            .into());
        }
    }
    let (generation, mut draw): (Generation, Draw) = (keys(file)?, keys(file)?);
    if generation.do_sample == Some(false) {
        draw.temperature = Some(0.0);
    }
    draw.over(Draw::default())?;
    Ok((generation, draw))
}

/// Reads some of a file's keys. An error names the one at fault.
fn keys<T: DeserializeOwned + Default>(
    file: &Value,
) -> Result<T, serde_path_to_error::Error<serde_json::Error>> {
    serde_path_to_error::deserialize(file).map(Option::unwrap_or_default)
}

fn listed(ids: Option<Ids>) -> Vec<u32> {
    let ids = match ids {
        Some(Ids::One(id)) => vec![id],
        Some(Ids::Many(ids)) => ids,
        None => Vec::new(),
    };
    // Some files write -1 for none.
    ids.into_iter().filter_map(|id| id.try_into().ok()).collect()
}
