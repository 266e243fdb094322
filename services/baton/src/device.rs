//! Which device each of a machine's workers takes, and the engine that runs on it.

use std::panic::resume_unwind;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use baton_cpu::Cpu;
use baton_cuda::Cuda;
use baton_model::{Backend, Checkpoint, Config, Engine, Error, Shard};
use clap::ValueEnum;

/// What the user asks for.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Choice {
    /// Hopper GPUs if there are any, else the CPU
    Auto,
    /// The CPU
    Cpu,
    /// Hopper GPUs, or an error
    Cuda,
}

impl Choice {
    /// How many GPUs there are to use. Zero means the CPU. If that is in spite of a GPU,
    /// `passed_over` is told why.
    pub fn gpus(self, passed_over: impl FnOnce(Error)) -> Result<u32> {
        if self == Self::Cpu {
            return Ok(0);
        }
        match baton_cuda::devices() {
            Ok(count) => Ok(count as u32),
            Err(reason) if self == Self::Cuda => Err(reason).context("--device cuda"),
            Err(reason) => {
                if baton_cuda::has_gpu() {
                    passed_over(reason);
                }
                Ok(0)
            }
        }
    }
}

/// The type of the KV cache's elements.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum KvCache {
    /// 16 bits on a GPU; the CPU keeps f32
    Bf16,
    /// 8 bits, on a GPU only
    Fp8,
}

impl KvCache {
    /// Refuses what the CPU lacks, if there are no `gpus`.
    pub fn check(self, gpus: u32) -> Result<()> {
        ensure!(self == Self::Bf16 || gpus > 0, "--kv-cache fp8 needs a GPU, and this is the CPU");
        Ok(())
    }
}

/// One worker's device.
#[derive(Debug, PartialEq, Eq)]
pub struct Seat {
    /// The CPU if unset.
    gpu: Option<usize>,
    /// Workers on the device, this one included.
    sharers: usize,
}

impl Seat {
    /// Deals `workers` out over the GPUs in turn, and gives the place of the one at `index`.
    pub fn of(index: u32, workers: u32, gpus: u32) -> Self {
        let gpu_of = |index: u32| index.checked_rem(gpus).map(|gpu| gpu as usize);
        let gpu = gpu_of(index);
        Self { gpu, sharers: (0..workers).filter(|&other| gpu_of(other) == gpu).count() }
    }

    /// Puts a shard of the checkpoint in `folder` on the device.
    pub fn load(
        &self,
        folder: &Path,
        shard: Shard,
        kv_cache: KvCache,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Box<dyn Engine>> {
        let config = Config::read_shard(folder, shard)?;
        match self.gpu {
            Some(gpu) => {
                let fp8 = kv_cache == KvCache::Fp8;
                let start = || Cuda::new(&config, gpu, self.sharers)?.with_fp8_cache(fp8);
                load(folder, shard, start, progress)
            }
            None => load(folder, shard, || Cpu::new(&config, self.sharers), progress),
        }
    }
}

/// Reads the shards' headers while the back end starts, as both can take a good part of a second.
fn load<B: Backend + 'static>(
    folder: &Path,
    shard: Shard,
    start: impl FnOnce() -> baton_model::Result<B>,
    progress: &mut dyn FnMut(u64, u64),
) -> Result<Box<dyn Engine>> {
    let (backend, checkpoint) = std::thread::scope(|scope| {
        let opening = scope.spawn(|| Checkpoint::open(folder, shard));
        (start(), opening.join().unwrap_or_else(|panic| resume_unwind(panic)))
    });
    Ok(baton_model::load(&checkpoint?, backend?, progress)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn workers_are_dealt_over_the_gpus_or_all_share_the_cpu() {
        let seat = |gpu, sharers| Seat { gpu, sharers };
        let three_on = |gpus| [0, 1, 2].map(|index| Seat::of(index, 3, gpus));
        assert_eq!(three_on(0), [seat(None, 3), seat(None, 3), seat(None, 3)]);
        assert_eq!(three_on(2), [seat(Some(0), 2), seat(Some(1), 1), seat(Some(0), 2)]);
        assert_eq!(three_on(8), [seat(Some(0), 1), seat(Some(1), 1), seat(Some(2), 1)]);
    }
}
