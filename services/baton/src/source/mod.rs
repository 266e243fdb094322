//! From the MODEL that a user names to a folder of files. A hub model that is wholly in the cache is
//! used as it is, with no network.

mod cache;
mod hub;

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use baton_model::{Config, QUANTIZATION_FILE, Shard, read_json};

use cache::{Cache, variable};
use hub::Commit;

use crate::logging;

const MAIN: &str = "main";
const CONFIG: &str = "config.json";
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
    Hub {
        name: String,
        revision: String,
    },
}

impl Source {
    /// A folder that exists wins over a hub name.
    pub fn new(model: &str, revision: Option<&str>) -> Result<Self> {
        let path = Path::new(model);
        if path.is_dir() {
            ensure!(revision.is_none(), "`{model}` is a folder, so it has no --revision");
            return Ok(Self::Folder(std::path::absolute(path)?.display().to_string()));
        }
        ensure!(!path.exists(), "`{model}` is a file; name the folder that holds {CONFIG}");
        ensure!(model.splitn(2, '/').all(is_word), "there is no folder `{model}`");
        let revision = revision.unwrap_or(MAIN);
        ensure!(revision.split('/').all(is_word), "`{revision}` is no branch, tag or commit");
        Ok(Self::Hub { name: model.into(), revision: revision.into() })
    }

    /// What another process may [parse](Self::parse) to find the same checkpoint.
    pub fn name(&self) -> String {
        match self {
            Self::Hub { name, revision } if revision != MAIN => format!("{name}@{revision}"),
            Self::Folder(name) | Self::Hub { name, .. } => name.clone(),
        }
    }

    pub fn parse(name: &str) -> Result<Self> {
        match name.split_once('@').filter(|_| Path::new(name).is_relative()) {
            Some((name, revision)) => Self::new(name, Some(revision)),
            None => Self::new(name, None),
        }
    }

    /// Gives the folder, downloading what it lacks. A model that cannot be served, or split
    /// into `shard`, is refused from its config before any other file is fetched.
    pub fn fetch(&self, part: Part, shard: Shard) -> Result<PathBuf> {
        let folder = match self {
            Self::Folder(path) => path.into(),
            Self::Hub { name, revision } => {
                let cache = Cache::of(name);
                if let Some(commit) = wanted(&cache, name, revision, part)? {
                    download(&cache, &commit, part, shard)
                        .with_context(|| format!("cannot serve {name}"))?;
                    cache.point(revision, &commit.id)?;
                }
                cache.folder(&cache.resolve(revision))
            }
        };
        Config::read_shard(&folder, shard)?;
        Ok(folder)
    }
}

/// A part of a hub name or a revision, in the characters that the hub allows.
fn is_word(word: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    !word.is_empty() && !word.starts_with('.') && word.chars().all(allowed)
}

fn is_offline() -> bool {
    variable("HF_HUB_OFFLINE")
        .is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

/// The commit from which to download, unless the cache will do.
fn wanted(cache: &Cache, name: &str, revision: &str, part: Part) -> Result<Option<Commit>> {
    let held = cache.resolve(revision);
    if let Some(file) = lacking(&cache.folder(&held), part) {
        ensure!(
            !is_offline(),
            "HF_HUB_OFFLINE is set, and the cache has no {file} of `{name}` at `{revision}`"
        );
        return Commit::find(name, revision).map(Some);
    }
    // Another client may have fetched the tokenizer and not the publisher's defaults.
    if part == Part::Config || is_offline() || OPTIONAL.iter().all(|file| cache.knows(&held, file))
    {
        return Ok(None);
    }
    let asked = Commit::find(name, &held);
    if asked.is_err() {
        logging::say(format_args!("using {name} as it is cached, as the hub did not list it"));
    }
    Ok(asked.ok())
}

/// The first file that `part` cannot do without, and the folder has not.
fn lacking(folder: &Path, part: Part) -> Option<String> {
    let mut needed = vec![CONFIG.to_owned()];
    needed.extend((part != Part::Config).then(|| TOKENIZER.into()));
    if part == Part::Weights {
        // A damaged index is named when the weights are opened.
        needed.extend(shards(folder).unwrap_or_default());
    }
    needed.into_iter().find(|file| !folder.join(file).exists())
}

fn download(cache: &Cache, commit: &Commit, part: Part, shard: Shard) -> Result<()> {
    let folder = cache.folder(&commit.id);
    let download = |file: &str| commit.download(file, &folder);
    let download_any = |file| {
        if commit.has(file) {
            return download(file);
        }
        cache.note_absence(&commit.id, file);
        Ok(())
    };
    download_any(QUANTIZATION_FILE)?;
    download(CONFIG)?;
    Config::read_shard(&folder, shard)?;
    if part == Part::Config {
        return Ok(());
    }
    OPTIONAL.into_iter().try_for_each(download_any)?;
    baton_gateway::Model::check_defaults(&folder)?;
    download(TOKENIZER)?;
    if part == Part::Weights {
        download_any(INDEX)?;
        shards(&folder)?.iter().try_for_each(|file| download(file))?;
    }
    Ok(())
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
