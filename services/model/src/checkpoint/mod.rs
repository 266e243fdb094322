//! A Hugging Face folder: `config.json` and safetensors files. Everything that can be wrong with
//! one is found when it is opened, before a device sees a byte.

mod json;
mod reader;
pub(crate) mod settings;
mod shards;

use std::path::{Path, PathBuf};

pub use json::read_json;
pub(crate) use reader::Reader;
pub use settings::QUANTIZATION_FILE;
use settings::Settings;

use crate::architectures::Architecture;
use crate::network::Mapped;
use crate::split::Split;
use crate::{Config, Error, Result, Shard};

/// One rank's part of a checked model, whose weights are mapped but not yet read.
pub struct Checkpoint {
    config: Config,
    pub(crate) folder: PathBuf,
    pub(crate) network: Mapped,
    /// `config.json`, and samples of the tensors, which stand for the rest.
    pub(crate) identity: Vec<u8>,
}

impl Checkpoint {
    /// Opens the folder, and checks that every tensor is there with the right type and shape.
    pub fn open(dir: &Path, shard: Shard) -> Result<Self> {
        let (settings, architecture, split) = describe(dir, shard)?;
        let tensors = shards::open(dir)?;
        let network = architecture.gather(&settings, &split, Reader::new(&tensors))?;
        let path = dir.join("config.json");
        let mut identity = std::fs::read(&path).map_err(|cause| Error::unreadable(&path, cause))?;
        identity.extend(shards::samples(&tensors));
        Ok(Self { config: split.config(), folder: dir.into(), network, identity })
    }

    /// The rank's shapes and constants.
    pub fn config(&self) -> &Config {
        &self.config
    }
}

impl Config {
    /// Reads the folder's `config.json` alone, and refuses a model that cannot be served.
    pub fn read(dir: &Path) -> Result<Self> {
        Self::read_shard(dir, Shard::ALONE)
    }

    /// The same as one rank sees it. Also refuses a split that cannot be made.
    pub fn read_shard(dir: &Path, shard: Shard) -> Result<Self> {
        describe(dir, shard).map(|(.., split)| split.config())
    }
}

/// The bytes of one rank's matrices and their scales, from `config.json` alone.
pub fn weight_bytes(dir: &Path, shard: Shard) -> Result<u64> {
    let (settings, architecture, split) = describe(dir, shard)?;
    architecture.weight_bytes(&settings, &split)
}

fn describe(dir: &Path, shard: Shard) -> Result<(Settings, Architecture, Split)> {
    let settings = Settings::read(dir)?;
    let architecture = Architecture::of(&settings)?;
    let split = architecture.split(&settings, shard)?;
    Ok((settings, architecture, split))
}
