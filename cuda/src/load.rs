//! Reads the counts that `kernels/router.cuh` keeps, on a stream that no step waits for.

use std::sync::{Arc, Mutex};

use baton_model::{ExpertLoad, Result};

use crate::driver::{Buffer, Gpu, Pinned};
use crate::kernels::constants::COUNTER_BYTES;
use crate::program::Setting;
use crate::shapes::routed_experts;
use crate::workspace::Space;

pub struct Load {
    counters: Arc<Buffer>,
    experts: usize,
    staging: Mutex<Pinned>,
}

impl Load {
    /// Absent if the model has no experts.
    pub fn open(gpu: &Gpu, setting: &Setting) -> Result<Option<Arc<dyn ExpertLoad>>> {
        let (counters, experts) =
            (setting.workspace.get(Space::Load).clone(), routed_experts(&setting.config));
        if counters.bytes() == 0 {
            return Ok(None);
        }
        counters.fill(0)?;
        gpu.wait()?;
        let staging = Mutex::new(Pinned::new(&gpu.aside()?, counters.bytes())?);
        Ok(Some(Arc::new(Self { counters, experts, staging })))
    }
}

impl ExpertLoad for Load {
    fn read(&self) -> Result<Vec<Vec<u32>>> {
        const STRIDE: usize = COUNTER_BYTES / 4;
        let mut staging = self.staging.lock().expect("no holder panics");
        staging.fetch(&self.counters)?;
        let layers = staging.as_slice::<u32>().chunks(self.experts * STRIDE);
        Ok(layers.map(|layer| layer.iter().step_by(STRIDE).copied().collect()).collect())
    }
}
