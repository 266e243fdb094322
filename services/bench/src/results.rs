//! Runs, and the files that hold them.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::figures::Figures;
use crate::options::{Limits, Outputs};
use crate::report;

/// One load on one server.
#[derive(Serialize, Deserialize)]
pub struct Run {
    pub label: String,
    pub load: String,
    pub workload: String,
    pub url: String,
    pub model: String,
    pub started: String,
    pub limits: Limits,
    #[serde(flatten)]
    pub figures: Figures,
}

#[derive(Serialize, Deserialize)]
struct Results<Runs> {
    runs: Runs,
}

pub fn load(files: &[PathBuf]) -> Result<Vec<Run>> {
    let mut runs = Vec::new();
    for file in files {
        let name = file.display();
        let json = fs::read(file).with_context(|| format!("cannot read {name}"))?;
        let results: Results<Vec<Run>> = serde_json::from_slice(&json)
            .with_context(|| format!("{name} was not written by baton bench --json"))?;
        runs.extend(results.runs);
    }
    Ok(runs)
}

pub fn save(runs: &[Run], outputs: &Outputs) -> Result<()> {
    let write = |path: &PathBuf, text: String| {
        fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
    };
    if let Some(path) = &outputs.json {
        write(path, serde_json::to_string_pretty(&Results { runs })? + "\n")?;
    }
    if let Some(path) = &outputs.html {
        write(path, report::page(runs))?;
    }
    Ok(())
}
