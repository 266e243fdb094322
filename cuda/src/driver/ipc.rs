//! Another process's GPU memory, and the stream operations by which processes wait for each other.

use baton_model::{Error, Result};
use cudarc::driver::result;
use cudarc::driver::sys::{self, CUstreamBatchMemOpType::*};

use super::{Buffer, Doing, Gpu};

/// Differs between hosts, and is the same in every container of one.
fn host() -> Result<Vec<u8>> {
    const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
    std::fs::read(BOOT_ID).map_err(|error| Error::Device(format!("{BOOT_ID}: {error}")))
}

impl Buffer {
    /// What another process on this host needs to map the buffer.
    pub fn export(&self) -> Result<Vec<u8>> {
        self.gpu.raw_stream()?;
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: the address is the start of a live allocation.
        unsafe { sys::cuIpcGetMemHandle(&mut handle, self.address()) }
            .result()
            .doing("sharing memory")?;
        Ok([&host()?, bytemuck::cast_slice(&handle.reserved)].concat())
    }
}

/// A peer's buffer. The peer must not free it while this lives, though it may die.
pub struct Mapped {
    gpu: Gpu,
    pub address: u64,
}

impl Mapped {
    pub fn open(gpu: &Gpu, exported: &[u8]) -> Result<Self> {
        let elsewhere = || Error::Device("the peer is on another host".into());
        let reserved =
            bytemuck::cast_slice(exported.strip_prefix(&host()?[..]).ok_or_else(elsewhere)?)
                .try_into();
        let handle = sys::CUipcMemHandle {
            reserved: reserved
                .map_err(|_| Error::Device("a peer sent a bad memory handle".into()))?,
        };
        let (mut address, flags) =
            (0, sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32);
        gpu.raw_stream()?;
        // SAFETY: the driver validates the handle.
        unsafe { sys::cuIpcOpenMemHandle_v2(&mut address, handle, flags) }
            .result()
            .doing("mapping a peer's memory")?;
        Ok(Self { gpu: gpu.clone(), address })
    }

    /// The word at `offset`, which the peer's buffer is trusted to hold.
    pub fn read(&self, offset: usize) -> Result<u32> {
        let mut word = [0];
        // SAFETY: the copy is awaited while `word` lives, and the driver checks the source.
        unsafe {
            result::memcpy_dtoh_async(
                &mut word,
                self.address + offset as u64,
                self.gpu.raw_stream()?,
            )
        }
        .and_then(|()| self.gpu.stream.synchronize())
        .doing("reading a peer's memory")?;
        Ok(word[0])
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        if self.gpu.stream.synchronize().is_ok() {
            // SAFETY: no queued work is left to use the mapping.
            unsafe { sys::cuIpcCloseMemHandle(self.address) };
        }
    }
}

/// Something that a stream does without taking a multiprocessor.
#[derive(Clone, Copy)]
pub enum Signal {
    /// Writes a word to an address, after all earlier writes are visible.
    Write(u64, u32),
    /// Holds the stream while both words at an address are zero.
    Wait(u64),
}

impl Gpu {
    /// Queues signals. Their addresses are trusted to lie in live buffers.
    pub fn signal(&self, signals: impl Iterator<Item = Signal>) -> Result<()> {
        let describe = |signal| {
            let mut operation = sys::CUstreamBatchMemOpParams { pad: [0; 6] };
            match signal {
                Signal::Write(address, value) => {
                    operation.writeValue.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
                    operation.writeValue.address = address;
                    operation.writeValue.__bindgen_anon_1.value = value;
                }
                // With no flags, it waits for at least the value.
                Signal::Wait(address) => {
                    operation.waitValue.operation = CU_STREAM_MEM_OP_WAIT_VALUE_64;
                    operation.waitValue.address = address;
                    operation.waitValue.__bindgen_anon_1.value64 = 1;
                }
            }
            operation
        };
        let mut all: Vec<_> = signals.map(describe).collect();
        // SAFETY: the array is whole, and is copied at once.
        unsafe {
            sys::cuStreamBatchMemOp_v2(self.raw_stream()?, all.len() as u32, all.as_mut_ptr(), 0)
        }
        .result()
        .doing("signalling a peer")
    }
}
