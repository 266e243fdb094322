//! The kernels that are on the GPU.

use std::collections::{HashMap, HashSet};

use baton_model::{Config, Result};
use rayon::prelude::*;

use super::source::SOURCES;
use super::{Kernel, Module};
use crate::disk;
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
    let key = super::fingerprint()? + &source;
    disk::cached("kernels", &key, || driver::compile(module.file(), &source, SOURCES))
}
