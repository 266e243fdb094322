//! Safe handles over the CUDA driver, NVRTC and NCCL. All of this crate's `unsafe` is in this folder.
#![expect(unsafe_code)]

mod ipc;
mod launch;
mod memory;
mod nccl;
mod nvrtc;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use baton_model::{Error, Result};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError, sys};

pub use ipc::{Mapped, Signal};
pub use launch::{Arguments, Function, Graph, Grid, HALF_SHARED};
pub use memory::{Buffer, Pinned};
pub use nccl::{Collective, Communicator};
pub use nvrtc::{COMPILER_OPTIONS, compile, compiler_version};

/// CUDA 13.0, as the driver numbers it.
const OLDEST_DRIVER: i32 = 13_000;

/// Names what was being done when the driver failed.
pub trait Doing<T> {
    fn doing(self, what: &str) -> Result<T>;
}

impl<T> Doing<T> for std::result::Result<T, DriverError> {
    fn doing(self, what: &str) -> Result<T> {
        self.map_err(|error| match error.0 {
            sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                Error::OutOfMemory(format!("{what} on the GPU"))
            }
            code => Error::Device(format!("CUDA failed while {what}: {code:?}")),
        })
    }
}

fn count_gpus() -> Result<usize> {
    // SAFETY: loading NVIDIA's driver library runs only its own initialisers.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::Device("no NVIDIA driver: libcuda.so.1 was not found".into()));
    }
    match CudaContext::device_count().doing("looking for GPUs")? {
        0 => Err(Error::Device("the NVIDIA driver reports no GPU".into())),
        count => Ok(count as usize),
    }
}

/// Whether a driver reports some GPU, usable or not.
pub fn has_gpu() -> bool {
    count_gpus().is_ok()
}

/// How many GPUs there are, if Baton can use them all.
pub fn devices() -> Result<usize> {
    use cudarc::driver::result::device;
    use sys::CUdevice_attribute::*;

    let count = count_gpus()?;
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result().doing("reading its version")?;
    for ordinal in 0..count {
        let describe = || {
            let gpu = device::get(ordinal as i32)?;
            // SAFETY: `gpu` came from the driver.
            let read = |attribute| unsafe { device::get_attribute(gpu, attribute) };
            let major = read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
            let minor = read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            Ok((device::get_name(gpu)?, (major, minor)))
        };
        let (name, capability) = describe().doing("describing a GPU")?;
        check_support(ordinal, &name, capability, version)?;
    }
    compiler_version()?;
    Ok(count)
}

fn check_support(ordinal: usize, name: &str, capability: (i32, i32), driver: i32) -> Result<()> {
    let (major, minor) = capability;
    if capability != (9, 0) {
        return Err(Error::Device(format!(
            "GPU {ordinal} ({name}) has compute capability {major}.{minor}, but Baton needs Hopper \
             (9.0); choose GPUs with CUDA_VISIBLE_DEVICES"
        )));
    }
    if driver < OLDEST_DRIVER {
        let (major, minor) = (driver / 1000, driver % 1000 / 10);
        return Err(Error::Device(format!(
            "the NVIDIA driver supports CUDA {major}.{minor}, but Baton needs 13.0 (driver 580 or later)"
        )));
    }
    Ok(())
}

/// One GPU and the stream on which its work is queued.
#[derive(Clone)]
pub struct Gpu {
    stream: Arc<CudaStream>,
    pub name: String,
    pub multiprocessors: usize,
}

impl Gpu {
    pub fn open(ordinal: usize) -> Result<Self> {
        devices()?;
        let open = || {
            let context = CudaContext::new(ordinal)?;
            let count = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
            let multiprocessors = context.attribute(count)? as usize;
            Ok(Self { stream: context.new_stream()?, name: context.name()?, multiprocessors })
        };
        open().doing(&format!("opening GPU {ordinal}"))
    }

    /// The same GPU through a more urgent stream, which runs while the first is busy or held up.
    pub fn aside(&self) -> Result<Self> {
        Ok(Self {
            stream: self.context().new_stream_with_priority(-1).doing("opening a stream")?,
            ..self.clone()
        })
    }

    fn context(&self) -> &Arc<CudaContext> {
        self.stream.context()
    }

    /// The stream, once this thread may use it.
    fn raw_stream(&self) -> Result<sys::CUstream> {
        self.context().bind_to_thread().doing("binding a thread")?;
        Ok(self.stream.cu_stream())
    }

    /// Free and total bytes.
    pub fn memory(&self) -> Result<(usize, usize)> {
        self.context().mem_get_info().doing("measuring memory")
    }

    /// Marks the work queued so far.
    pub fn mark(&self) -> Result<Mark> {
        self.stream.record_event(None).map(Mark).doing("recording an event")
    }

    /// Blocks until the work queued so far is done.
    pub fn wait(&self) -> Result<()> {
        self.stream.synchronize().doing("running its queue")
    }

    /// Milliseconds that the GPU takes over what `queue` launches.
    pub fn time(&self, queue: impl FnOnce() -> Result<()>) -> Result<f32> {
        let timed = Some(sys::CUevent_flags::CU_EVENT_DEFAULT);
        let start = self.stream.record_event(timed).doing("starting a timer")?;
        queue()?;
        self.stream
            .record_event(timed)
            .and_then(|end| start.elapsed_ms(&end))
            .doing("timing a kernel")
    }
}

/// A point in the stream.
pub struct Mark(CudaEvent);

impl Mark {
    /// Blocks until the work before it is done.
    pub fn wait(&self) -> Result<()> {
        self.0.synchronize().doing("running its queue")
    }

    /// The same for work that waits on a peer. It polls, and gives up once `ended` is set or
    /// `check` fails.
    pub fn wait_unless(&self, ended: &AtomicBool, check: impl Fn() -> Result<()>) -> Result<()> {
        while !self.0.try_is_complete().doing("running its queue")? {
            if ended.load(Ordering::Relaxed) {
                return Err(Error::Aborted);
            }
            check()?;
            std::thread::yield_now();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_hopper_with_a_recent_driver_is_supported() {
        let refusal = |capability, driver| {
            check_support(1, "card", capability, driver).err().map(|error| error.to_string())
        };
        assert_eq!(refusal((9, 0), 13_000), None);
        assert!(
            refusal((8, 0), 13_000).unwrap().contains("GPU 1 (card) has compute capability 8.0")
        );
        assert!(refusal((10, 0), 13_000).unwrap().contains("needs Hopper"));
        assert!(refusal((9, 0), 12_080).unwrap().contains("supports CUDA 12.8"));
    }
}
