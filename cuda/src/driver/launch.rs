//! Loading kernels, launching them so that each overlaps the one before, and keeping launches as
//! graphs.

use std::ffi::CString;
use std::ptr::null_mut;

use baton_model::{Error, Result};
use cudarc::driver::sys::CUfunction_attribute::*;
use cudarc::driver::{CudaGraph, result, sys};

use super::{Doing, Gpu};

/// The most shared memory that each of two equal blocks on a multiprocessor can have.
pub const HALF_SHARED: usize = 113 << 10;

/// A kernel's one parameter: a C struct, written field by field.
#[derive(Clone, Copy)]
pub struct Arguments<const WORDS: usize = 40> {
    words: [u32; WORDS],
    used: usize,
}

impl<const WORDS: usize> Arguments<WORDS> {
    pub fn new() -> Self {
        Self { words: [0; WORDS], used: 0 }
    }

    pub fn int(mut self, value: usize) -> Self {
        self.words[self.used] = value as u32;
        self.used += 1;
        self
    }

    /// Device addresses, zero for null, or 64-bit counts.
    pub fn wide(mut self, values: impl IntoIterator<Item = u64>) -> Self {
        self.used = self.used.next_multiple_of(2);
        values
            .into_iter()
            .fold(self, |all, value| all.int(value as usize).int((value >> 32) as usize))
    }

    /// An array of `length`, of which the rest is zero.
    pub fn array(mut self, length: usize, values: impl Iterator<Item = u32>) -> Self {
        self.words[self.used..][..length]
            .iter_mut()
            .zip(values)
            .for_each(|(word, value)| *word = value);
        self.used += length;
        self
    }

    /// Replaces the last of the addresses.
    pub fn amend<const N: usize>(&mut self, values: [u64; N]) {
        self.used -= 2 * N;
        *self = self.wide(values);
    }

    fn bytes(&self) -> usize {
        self.used.next_multiple_of(2) * 4
    }
}

/// The size of a launch.
#[derive(Clone, Copy)]
pub struct Grid {
    pub blocks: usize,
    pub threads: usize,
    /// Dynamic shared memory for each block.
    pub shared_bytes: usize,
    /// Whether to claim just over half of a multiprocessor's shared memory, so that no two blocks
    /// share one. Blocks go wherever room comes free first, and two together take twice as long.
    pub spread: bool,
}

/// A kernel on the GPU.
pub struct Function {
    gpu: Gpu,
    module: sys::CUmodule,
    function: sys::CUfunction,
    argument_bytes: usize,
    static_shared_bytes: usize,
}

// SAFETY: the handles belong to a context, which any thread may make current.
unsafe impl Send for Function {}

impl Function {
    pub fn load(gpu: &Gpu, cubin: &[u8], entry: &str) -> Result<Self> {
        gpu.raw_stream()?;
        let (what, name) =
            (format!("loading kernel {entry}"), CString::new(entry).expect("an identifier"));
        let limit = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
        // SAFETY: the context is current, the image is a whole cubin from NVRTC, and the handles
        // passed back to the driver came from it.
        let load = || unsafe {
            let module = result::module::load_data(cubin.as_ptr().cast())?;
            let mut loaded = Self {
                gpu: gpu.clone(),
                module,
                function: null_mut(),
                argument_bytes: 0,
                static_shared_bytes: 0,
            };
            loaded.function = result::module::get_function(module, name)?;
            let function = loaded.function;
            let fixed = result::function::get_function_attribute(
                function,
                CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
            )?;
            loaded.static_shared_bytes = fixed as usize;
            let set = |attribute, value| {
                result::function::set_function_attribute(function, attribute, value)
            };
            set(
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                gpu.context().attribute(limit)? - fixed,
            )?;
            // Kernels can share a multiprocessor only if they split its memory alike.
            set(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)?;
            sys::cuFuncGetParamInfo(function, 0, &mut 0, &mut loaded.argument_bytes).result()?;
            Ok(loaded)
        };
        load().doing(&what)
    }

    /// Queues the kernel. If `early`, it may start while the kernel before it runs.
    ///
    /// The kernel is trusted to stay within the buffers that `arguments` point to.
    pub fn launch<const WORDS: usize>(
        &self,
        grid: Grid,
        mut arguments: Arguments<WORDS>,
        early: bool,
    ) -> Result<()> {
        if arguments.bytes() != self.argument_bytes {
            let (given, taken) = (arguments.bytes(), self.argument_bytes);
            return Err(Error::Step(format!(
                "a kernel takes {taken} bytes of arguments, not {given}"
            )));
        }
        let mut attribute = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let least = if grid.spread {
            HALF_SHARED.saturating_sub(self.static_shared_bytes) + 128
        } else {
            0
        };
        let config = sys::CUlaunchConfig {
            gridDimX: grid.blocks as u32,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: grid.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: grid.shared_bytes.max(least) as u32,
            hStream: self.gpu.raw_stream()?,
            attrs: &mut attribute,
            numAttrs: early.into(),
        };
        let mut parameters = [arguments.words.as_mut_ptr().cast()];
        // SAFETY: the one parameter has the size that the kernel declares, and is copied at once.
        unsafe {
            sys::cuLaunchKernelEx(&config, self.function, parameters.as_mut_ptr(), null_mut())
        }
        .result()
        .doing("launching a kernel")
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        if self.gpu.stream.synchronize().is_ok() {
            // SAFETY: no queued work is left to use the module.
            let _ = unsafe { result::module::unload(self.module) };
        }
    }
}

/// Launches, recorded.
pub struct Graph(CudaGraph);

// SAFETY: a graph may move between threads; only its concurrent use is barred, and it is not `Sync`.
unsafe impl Send for Graph {}

impl Graph {
    /// Records what `queue` launches, without running it.
    pub fn record(gpu: &Gpu, queue: impl FnOnce() -> Result<()>) -> Result<Self> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        gpu.stream.begin_capture(mode).doing("starting a graph")?;
        let queued = queue();
        let graph = gpu.stream.end_capture(sys::CUgraphInstantiate_flags(0));
        queued?;
        let graph = graph.doing("making a graph")?;
        graph.map(Self).ok_or_else(|| Error::Device("CUDA recorded no graph".into()))
    }

    pub fn launch(&self) -> Result<()> {
        self.0.launch().doing("launching a graph")
    }
}
