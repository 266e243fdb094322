//! The kernels that are on the GPU, and the disk cache of their cubins.
//!
//! A cached file is named by the hash of all that went into it and starts with the hash of its
//! cubin, so a stale or damaged one is never loaded. It is written aside and renamed, so workers
//! may race.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::path::{Path, PathBuf};

use baton_model::{Config, Result};
use rayon::prelude::*;
use sha2::{Digest, Sha256};

use super::{Kernel, Module};
use crate::driver::{self, Function, Gpu};

pub struct Library {
    gpu: Gpu,
    config: Config,
    loaded: HashMap<Module, Vec<Function>>,
}

impl Library {
    pub fn new(gpu: &Gpu, config: &Config) -> Self {
        Self { gpu: gpu.clone(), config: config.clone(), loaded: HashMap::new() }
    }

    /// Loads the modules that are not there yet, compiling them in parallel.
    pub fn require(&mut self, modules: impl Iterator<Item = Module>) -> Result<()> {
        let missing: HashSet<_> =
            modules.filter(|module| !self.loaded.contains_key(module)).collect();
        let config = &self.config;
        let cubins: Vec<_> =
            missing.into_par_iter().map(|module| (module, cubin(module, config))).collect();
        for (module, cubin) in cubins {
            let cubin = cubin?;
            let functions =
                module.entries().iter().map(|entry| Function::load(&self.gpu, &cubin, entry));
            self.loaded.insert(module, functions.collect::<Result<_>>()?);
        }
        Ok(())
    }

    /// A kernel whose module has been required.
    pub fn get(&self, (module, entry): Kernel) -> &Function {
        &self.loaded[&module][entry]
    }
}

fn cubin(module: Module, config: &Config) -> Result<Vec<u8>> {
    let source = module.source(config);
    let sources = super::sources();
    let key = Sha256::digest(format!("{:?}{source}{sources:?}", driver::compiler_version()?));
    let name: String = key.iter().map(|byte| format!("{byte:02x}")).collect();
    let path = cache_folder().join(name);
    if let Some(cubin) = read_cached(&path) {
        return Ok(cubin);
    }
    let cubin = driver::compile(module.file(), &source, &sources)?;
    if let Err(error) = write_cached(&path, &cubin) {
        tracing::warn!("a kernel could not be cached as {}: {error}", path.display());
    }
    Ok(cubin)
}

fn cache_folder() -> PathBuf {
    dirs::cache_dir().unwrap_or_default().join("baton/kernels")
}

fn read_cached(path: &Path) -> Option<Vec<u8>> {
    let file = std::fs::read(path).ok()?;
    let (hash, cubin) = file.split_at_checked(Sha256::output_size())?;
    (Sha256::digest(cubin)[..] == *hash).then(|| cubin.to_vec())
}

fn write_cached(path: &Path, cubin: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().expect("the path is in the cache folder");
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[&Sha256::digest(cubin)[..], cubin].concat())?;
    file.persist(path).map(drop).map_err(|error| error.error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_cubin_is_not_read_back() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("kernels/one");
        write_cached(&path, b"machine code").unwrap();
        assert_eq!(read_cached(&path).unwrap(), b"machine code");

        let whole = std::fs::read(&path).unwrap();
        for kept in [0, 10, whole.len() - 1] {
            std::fs::write(&path, &whole[..kept]).unwrap();
            assert_eq!(read_cached(&path), None);
        }
    }
}
