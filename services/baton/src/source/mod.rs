//! From the MODEL that a user names to a folder of files. A hub model that is in the cache is used
//! as it is, with no network.

mod hub;

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use baton_model::{Config, Shard, read_json};
use hf_hub::Cache;

use hub::Revision;

const CONFIG: &str = "config.json";
/// Fetched after the optional files, so that a snapshot which has it has those too.
const TOKENIZER: &str = "tokenizer.json";
const INDEX: &str = "model.safetensors.index.json";
const OPTIONAL: [&str; 3] =
    ["generation_config.json", "tokenizer_config.json", "chat_template.jinja"];

/// How much of a checkpoint is needed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    /// The config alone.
    Config,
    /// The config, the tokenizer and the template.
    Text,
    /// Those and the weights.
    Weights,
}

/// Where a checkpoint comes from.
pub enum Source {
    /// An absolute path.
    Folder(String),
    Hub(String),
}

impl Source {
    /// A folder that exists wins over a hub name.
    pub fn parse(model: &str) -> Result<Self> {
        let path = Path::new(model);
        if path.is_dir() {
            return Ok(Self::Folder(std::path::absolute(path)?.display().to_string()));
        }
        ensure!(!path.exists(), "`{model}` is a file; name the folder that holds {CONFIG}");
        ensure!(is_hub_name(model), "there is no folder `{model}`");
        Ok(Self::Hub(model.into()))
    }

    /// What another process may parse to find the same checkpoint.
    pub fn name(&self) -> &str {
        let (Self::Folder(name) | Self::Hub(name)) = self;
        name
    }

    /// Gives the folder, downloading what it lacks. A model that cannot be served, or split
    /// into `shard`, is refused from its config before any other file is fetched.
    pub fn fetch(&self, part: Part, shard: Shard) -> Result<PathBuf> {
        let folder = match self {
            Self::Folder(path) => path.into(),
            Self::Hub(name) => match cached(name, part) {
                Some(folder) => folder,
                None => return download(name, part, shard),
            },
        };
        Config::read_shard(&folder, shard)?;
        Ok(folder)
    }
}

/// `name` or `owner/name`, in the characters that the hub allows.
fn is_hub_name(model: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let word = |word: &str| !word.is_empty() && !word.starts_with('.') && word.chars().all(allowed);
    model.splitn(2, '/').all(word)
}

fn cached(name: &str, part: Part) -> Option<PathBuf> {
    let last = if part == Part::Config { CONFIG } else { TOKENIZER };
    let last = Cache::from_env().model(name.into()).get(last)?;
    let folder = last.parent()?;
    let has = |file: &str| folder.join(file).exists();
    let complete =
        has(CONFIG) && (part != Part::Weights || shards(folder).ok()?.iter().all(|s| has(s)));
    complete.then(|| folder.into())
}

fn download(name: &str, part: Part, shard: Shard) -> Result<PathBuf> {
    let revision = Revision::latest(name)?;
    let folder = revision.folder();
    revision.download(CONFIG)?;
    Config::read_shard(&folder, shard).with_context(|| format!("cannot serve {name}"))?;
    if part == Part::Config {
        return Ok(folder);
    }
    for file in OPTIONAL.into_iter().filter(|file| revision.has(file)) {
        revision.download(file)?;
    }
    baton_gateway::Model::check_defaults(&folder)?;
    revision.download(TOKENIZER)?;
    if part == Part::Weights {
        if revision.has(INDEX) {
            revision.download(INDEX)?;
        }
        for file in shards(&folder)? {
            revision.download(&file)?;
        }
    }
    revision.remember()?;
    Ok(folder)
}

/// The weight files that the folder's index names, or the one file of a model that has no index.
fn shards(folder: &Path) -> Result<BTreeSet<String>> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }

    if !folder.join(INDEX).exists() {
        return Ok(["model.safetensors".into()].into());
    }
    Ok(read_json::<Index>(&folder.join(INDEX))?.weight_map.into_values().collect())
}
