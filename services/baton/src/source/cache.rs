//! The cache of hub models, where and as Hugging Face's own clients keep it.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

/// An environment variable, unless it is empty.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Holds the saved token and, by default, the cache.
pub fn home() -> PathBuf {
    let user = || std::env::home_dir().unwrap_or_default().join(".cache");
    let caches = || variable("XDG_CACHE_HOME").map_or_else(user, PathBuf::from);
    variable("HF_HOME").map_or_else(|| caches().join("huggingface"), PathBuf::from)
}

/// One model's part of the cache.
pub struct Cache(PathBuf);

impl Cache {
    pub fn of(name: &str) -> Self {
        let root = variable("HF_HUB_CACHE").map_or_else(|| home().join("hub"), PathBuf::from);
        Self(root.join(format!("models--{}", name.replace('/', "--"))))
    }

    /// The commit that a revision stood for when it was fetched, or else the revision itself.
    pub fn resolve(&self, revision: &str) -> String {
        let commit = fs::read_to_string(self.0.join("refs").join(revision));
        commit.as_deref().unwrap_or(revision).trim().into()
    }

    /// Makes a branch or a tag stand for this commit from now on.
    pub fn point(&self, revision: &str, commit: &str) -> Result<()> {
        if self.resolve(revision) == commit {
            return Ok(());
        }
        write(self.0.join("refs").join(revision), commit).context("cannot write to the hub cache")
    }

    /// Where a commit's files are kept.
    pub fn folder(&self, commit: &str) -> PathBuf {
        self.0.join("snapshots").join(commit)
    }

    /// Whether it has a file, or knows that the commit has none.
    pub fn knows(&self, commit: &str, file: &str) -> bool {
        self.folder(commit).join(file).exists() || self.absence(commit, file).exists()
    }

    /// In a cache that is read-only, the hub is only asked again.
    pub fn note_absence(&self, commit: &str, file: &str) {
        drop(write(self.absence(commit, file), ""));
    }

    fn absence(&self, commit: &str, file: &str) -> PathBuf {
        self.0.join(".no_exist").join(commit).join(file)
    }
}

fn write(path: PathBuf, text: &str) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(path, text)
}
