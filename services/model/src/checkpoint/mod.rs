//! A Hugging Face folder: `config.json` and safetensors files. Everything that can be wrong with
//! one is found when it is opened, before a device sees a byte.

mod json;
mod reader;
pub(crate) mod settings;
mod shards;

use std::path::Path;

pub use json::read_json;
pub(crate) use reader::Reader;
use settings::Settings;

use crate::architectures::Architecture;
use crate::network::Mapped;
use crate::{Config, Result};

/// A checked model whose weights are mapped but not yet read.
pub struct Checkpoint {
    config: Config,
    pub(crate) network: Mapped,
}

impl Checkpoint {
    /// Opens the folder, and checks that every tensor is there with the right type and shape.
    pub fn open(dir: &Path) -> Result<Self> {
        let settings = Settings::read(dir)?;
        let architecture = Architecture::of(&settings)?;
        let config = (architecture.config)(&settings)?;
        let tensors = shards::open(dir)?;
        let network = architecture.gather(&settings, &config, Reader::new(&tensors))?;
        Ok(Self { config, network })
    }

    /// The model's shapes and constants.
    pub fn config(&self) -> &Config {
        &self.config
    }
}

impl Config {
    /// Reads the folder's `config.json` alone, and refuses a model that cannot be served.
    pub fn read(dir: &Path) -> Result<Self> {
        let settings = Settings::read(dir)?;
        (Architecture::of(&settings)?.config)(&settings)
    }
}
