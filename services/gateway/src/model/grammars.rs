//! The check of a request's grammar, before any worker sees it.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::Path;
use std::sync::LazyLock;

use baton_grammar::Grammars;
use dashmap::DashSet;

use crate::error::{Error, Result};

/// Grammars that are remembered to have passed.
const REMEMBERED: usize = 1 << 16;

/// Says why a grammar is too costly to compile in this process, if it is. It may block.
pub type Trial = fn(&str) -> io::Result<Option<String>>;

type Lazy<T> = LazyLock<T, Box<dyn FnOnce() -> T + Send>>;

pub struct Checker {
    /// Loaded by the first request that needs them, which blocks for up to a second.
    pub grammars: Lazy<Result<Grammars, String>>,
    trial: Trial,
    /// Hashes under `key`, which no client knows.
    passed: DashSet<u64>,
    key: RandomState,
}

impl Checker {
    pub fn new(folder: &Path, vocab: usize, trial: Trial) -> Self {
        let folder = folder.to_owned();
        let grammars = Lazy::new(Box::new(move || Grammars::load(&folder, vocab)));
        Self { grammars, trial, passed: DashSet::new(), key: RandomState::new() }
    }

    /// Compiles a new grammar as a worker will, if its trial allows. Blocks.
    pub fn check(&self, field: &str, lark: &str) -> Result<()> {
        let hash = self.key.hash_one(lark);
        if self.passed.contains(&hash) {
            return Ok(());
        }
        let grammars = self.grammars.as_ref().map_err(|cause| Error::invalid(field, cause))?;
        let untried = |why| Error::Internal(format!("the grammar could not be tried: {why}"));
        if let Some(cause) = (self.trial)(lark).map_err(untried)? {
            return Err(Error::invalid(field, cause));
        }
        grammars.check(lark).map_err(|cause| Error::invalid(field, unquoted(&cause)))?;
        if self.passed.len() >= REMEMBERED {
            self.passed.clear();
        }
        self.passed.insert(hash);
        Ok(())
    }
}

/// Without the numbered lines at its end, which quote Lark that the client did not write.
fn unquoted(cause: &str) -> String {
    let quoted = |line: &&str| {
        line.trim_start().split_once(" | ").is_some_and(|(number, _)| number.parse::<u32>().is_ok())
    };
    cause.lines().take_while(|line| !quoted(line)).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::checkpoint::model;

    #[test]
    fn a_grammar_is_tried_until_it_has_passed() {
        let mut checker = model().checker;
        let [good, bad] = ["start: /a/", "start: nothing"];
        assert!(checker.check("f", good).is_ok() && checker.check("f", bad).is_err());
        checker.trial = |_| Ok(Some("tried".into()));
        assert_eq!(checker.check("f", good), Ok(()));
        assert_eq!(checker.check("f", bad), Err(Error::invalid("f", "tried")));
    }
}
