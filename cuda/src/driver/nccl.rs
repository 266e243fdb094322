//! NCCL's raw layer, used so that no call can block for good: the communicator is non-blocking, and
//! every wait for it ends when the epoch does.
//!
//! cudarc gives the types. Its loader never tries `libnccl.so.2`, the name that NVIDIA ships.

use std::ffi::{CStr, c_char};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::sync::{Arc, LazyLock};

use baton_model::{Error, Result};
use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys::{
    ncclComm, ncclComm_t, ncclConfig_t, ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId,
};

use super::{Gpu, Mark};

/// 2.27.0, whose configuration cudarc describes.
const OLDEST: u32 = 22_700;
const BYTES: ncclDataType_t = ncclDataType_t::ncclUint8;
const BF16: ncclDataType_t = ncclDataType_t::ncclBfloat16;
const SUM: ncclRedOp_t = ncclRedOp_t::ncclSum;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[expect(non_snake_case)]
        struct Functions {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        /// # Safety
        /// The library found under NCCL's name must be NCCL.
        unsafe fn load() -> std::result::Result<Functions, libloading::Error> {
            // SAFETY: the signatures are those of nccl.h, and the library is never unloaded.
            unsafe {
                let library = Box::leak(Box::new(libloading::Library::new("libnccl.so.2")?));
                Ok(Functions { $($name: *library.get(stringify!($name))?,)* })
            }
        }
    };
}

functions! {
    ncclGetVersion(*mut u32) -> u32;
    ncclGetErrorString(u32) -> *const c_char;
    ncclGetUniqueId(*mut ncclUniqueId) -> u32;
    ncclCommInitRankConfig(*mut ncclComm_t, u32, ncclUniqueId, u32, *mut ncclConfig_t) -> u32;
    ncclCommGetAsyncError(ncclComm_t, *mut u32) -> u32;
    ncclCommAbort(ncclComm_t) -> u32;
    ncclGroupStart() -> u32;
    ncclGroupEnd() -> u32;
    ncclSend(u64, usize, ncclDataType_t, u32, ncclComm_t, CUstream) -> u32;
    ncclRecv(u64, usize, ncclDataType_t, u32, ncclComm_t, CUstream) -> u32;
    ncclAllGather(u64, u64, usize, ncclDataType_t, ncclComm_t, CUstream) -> u32;
    ncclReduceScatter(u64, u64, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, CUstream) -> u32;
    ncclAllReduce(u64, u64, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, CUstream) -> u32;
}

fn nccl() -> Result<&'static Functions> {
    static LOADED: LazyLock<Option<Functions>> = LazyLock::new(|| {
        let mut version = 0;
        // SAFETY: the name is NCCL's, and the pointer is to a live integer.
        unsafe {
            load().ok().filter(|nccl| (nccl.ncclGetVersion)(&mut version) == 0 && version >= OLDEST)
        }
    });
    let missing =
        "NCCL 2.27 or later was not found: put the folder of libnccl.so.2 on LD_LIBRARY_PATH";
    LOADED.as_ref().ok_or_else(|| Error::Device(missing.into()))
}

/// Whether the call is still in progress.
fn check(code: u32) -> Result<bool> {
    if code == ncclResult_t::ncclSuccess as u32 || code == ncclResult_t::ncclInProgress as u32 {
        return Ok(code != 0);
    }
    // SAFETY: NCCL answers any code with a static string.
    let cause = unsafe { CStr::from_ptr((nccl()?.ncclGetErrorString)(code)) };
    Err(Error::Device(format!("NCCL failed: {}", cause.to_string_lossy())))
}

/// How each rank's `bytes` reach the others.
#[derive(Clone, Copy)]
pub enum Collective {
    /// Rank r gets the bytes from `stride * r`, and keeps each rank's in turn.
    SendRecv {
        stride: usize,
    },
    AllGather,
    /// Rank r gets the sum of every rank's r-th run of bf16.
    ReduceScatter,
    AllReduce,
    /// To one rank, or from one.
    Send(u32),
    Receive(u32),
}

pub struct Communicator {
    gpu: Gpu,
    handle: AtomicPtr<ncclComm>,
    ranks: u32,
    ended: Arc<AtomicBool>,
}

impl Communicator {
    /// What one rank makes and gives to all, so that they find each other.
    pub fn invitation() -> Result<Vec<u8>> {
        let mut id = ncclUniqueId { internal: [0; 128] };
        // SAFETY: the pointer is to a live id.
        check(unsafe { (nccl()?.ncclGetUniqueId)(&mut id) })?;
        Ok(bytemuck::cast_slice(&id.internal).to_vec())
    }

    /// Whether NCCL is there to be used.
    pub fn available() -> Result<()> {
        nccl().map(drop)
    }

    pub fn join(
        gpu: &Gpu,
        invitation: &[u8],
        rank: u32,
        ranks: u32,
        ended: Arc<AtomicBool>,
    ) -> Result<Self> {
        const UNSET: i32 = i32::MIN;
        let internal = bytemuck::cast_slice(invitation).try_into();
        let id = ncclUniqueId {
            internal: internal.map_err(|_| Error::Device("a peer sent a bad NCCL id".into()))?,
        };
        let mut config = ncclConfig_t {
            size: size_of::<ncclConfig_t>(),
            magic: 0xcafe_beef,
            version: OLDEST,
            blocking: 0,
            cgaClusterSize: UNSET,
            minCTAs: UNSET,
            maxCTAs: UNSET,
            netName: null(),
            splitShare: UNSET,
            trafficClass: UNSET,
            commName: null(),
            collnetEnable: UNSET,
            CTAPolicy: UNSET,
            shrinkShare: UNSET,
            nvlsCTAs: UNSET,
        };
        gpu.raw_stream()?;
        let mut handle = null_mut();
        // SAFETY: the context is current, and the configuration is whole for its version.
        let code =
            unsafe { (nccl()?.ncclCommInitRankConfig)(&mut handle, ranks, id, rank, &mut config) };
        let joined = Self { gpu: gpu.clone(), handle: AtomicPtr::new(handle), ranks, ended };
        check(code)?;
        joined.settle()?;
        Ok(joined)
    }

    fn state(&self) -> Result<u32> {
        let mut state = 0;
        // SAFETY: NCCL refuses a null communicator, and any other is live.
        check(unsafe {
            (nccl()?.ncclCommGetAsyncError)(self.handle.load(Ordering::Relaxed), &mut state)
        })?;
        Ok(state)
    }

    /// Whether it has failed as it does when a peer or the network goes away.
    pub fn lost_a_peer(&self) -> bool {
        let remote = [ncclResult_t::ncclRemoteError, ncclResult_t::ncclSystemError];
        self.state().is_ok_and(|state| remote.map(|code| code as u32).contains(&state))
    }

    /// Waits until the last call is on the stream, and reports any failure since.
    fn settle(&self) -> Result<()> {
        while check(self.state()?)? {
            if self.ended.load(Ordering::Relaxed) {
                return Err(Error::Aborted);
            }
            std::thread::yield_now();
        }
        Ok(())
    }

    /// Waits for the stream to reach `mark`, unless the epoch ends or a peer fails first.
    pub fn wait(&self, mark: &Mark) -> Result<()> {
        mark.wait_unless(&self.ended, || self.settle())
    }

    /// Queues a collective. The addresses are trusted to hold what it reads and writes.
    pub fn run(&self, collective: Collective, from: u64, to: u64, bytes: usize) -> Result<()> {
        let (nccl, handle, stream) =
            (nccl()?, self.handle.load(Ordering::Relaxed), self.gpu.raw_stream()?);
        // SAFETY: NCCL refuses a null communicator, and any other is live.
        check(unsafe {
            match collective {
                Collective::SendRecv { stride } => {
                    // The group's end reports what failed within it.
                    (nccl.ncclGroupStart)();
                    for rank in 0..self.ranks {
                        (nccl.ncclSend)(
                            from + (rank as usize * stride) as u64,
                            bytes,
                            BYTES,
                            rank,
                            handle,
                            stream,
                        );
                        (nccl.ncclRecv)(
                            to + (rank as usize * bytes) as u64,
                            bytes,
                            BYTES,
                            rank,
                            handle,
                            stream,
                        );
                    }
                    (nccl.ncclGroupEnd)()
                }
                Collective::Send(rank) => (nccl.ncclSend)(from, bytes, BYTES, rank, handle, stream),
                Collective::Receive(rank) => {
                    (nccl.ncclRecv)(to, bytes, BYTES, rank, handle, stream)
                }
                Collective::AllGather => {
                    (nccl.ncclAllGather)(from, to, bytes, BYTES, handle, stream)
                }
                Collective::ReduceScatter => {
                    (nccl.ncclReduceScatter)(from, to, bytes / 2, BF16, SUM, handle, stream)
                }
                Collective::AllReduce => {
                    (nccl.ncclAllReduce)(from, to, bytes / 2, BF16, SUM, handle, stream)
                }
            }
        })?;
        self.settle()
    }

    /// Ends the kernels that wait for peers, and frees everything. No graph may still hold it.
    pub fn abort(&self) {
        let handle = self.handle.swap(null_mut(), Ordering::Relaxed);
        if let (Ok(nccl), Ok(_), false) = (nccl(), self.gpu.raw_stream(), handle.is_null()) {
            // SAFETY: the communicator is live, and the swap keeps it from any later use.
            unsafe { (nccl.ncclCommAbort)(handle) };
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.abort();
    }
}
