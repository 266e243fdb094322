//! Device memory, and host memory that the device can reach.

use baton_model::{Error, Result};
use bytemuck::Pod;
use cudarc::driver::{result, sys};

use super::{Doing, Gpu};

/// One allocation on the GPU. It starts as NaN, so that nothing can lean on what it held.
pub struct Buffer {
    pub(super) gpu: Gpu,
    address: u64,
    bytes: usize,
}

impl Buffer {
    pub fn new(gpu: &Gpu, bytes: usize) -> Result<Self> {
        let stream = gpu.raw_stream()?;
        // SAFETY: the context is current, and the memory is reached only through this buffer.
        let address = unsafe { result::malloc_sync(bytes.max(1)) };
        let address = address.doing(&format!("allocating {bytes} bytes"))?;
        let buffer = Self { gpu: gpu.clone(), address, bytes };
        // SAFETY: the range is the allocation.
        unsafe { result::memset_d8_async(address, 0xff, bytes, stream) }.doing("filling memory")?;
        Ok(buffer)
    }

    /// A buffer that peers may [map](super::Mapped). The driver maps it for them in large pages only
    /// if it is made of whole ones, and they read small pages at two thirds of the rate.
    pub fn to_share(gpu: &Gpu, bytes: usize) -> Result<Self> {
        const LARGE_PAGE: usize = 2 << 20;
        let mut buffer = Self::new(gpu, bytes.next_multiple_of(LARGE_PAGE))?;
        buffer.bytes = bytes;
        Ok(buffer)
    }

    pub fn from_slice<T: Pod>(gpu: &Gpu, values: &[T]) -> Result<Self> {
        let buffer = Self::new(gpu, size_of_val(values))?;
        buffer.put(0, values)?;
        Ok(buffer)
    }

    /// Queues a copy of `values` to `offset`.
    pub fn put<T: Pod>(&self, offset: usize, values: &[T]) -> Result<()> {
        let to = self.holding(offset + size_of_val(values))? + offset as u64;
        // SAFETY: the range is checked, and the driver stages pageable memory before it returns.
        unsafe { result::memcpy_htod_async(to, values, self.gpu.raw_stream()?) }.doing("uploading")
    }

    /// Queues the filling of the whole buffer with a word.
    pub fn fill(&self, word: u32) -> Result<()> {
        // SAFETY: the range is within the allocation.
        unsafe { sys::cuMemsetD32Async(self.address, word, self.bytes / 4, self.gpu.raw_stream()?) }
            .result()
            .doing("filling memory")
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The address, for a kernel that will touch the first `bytes`.
    pub fn holding(&self, bytes: usize) -> Result<u64> {
        if bytes > self.bytes {
            return Err(Error::Step(format!(
                "it needs {bytes} bytes of a buffer of {}",
                self.bytes
            )));
        }
        Ok(self.address)
    }

    /// Queues a copy of the first `bytes` of `from`, which is not to change until that has run.
    pub fn write(&self, offset: usize, from: &Pinned, bytes: usize) -> Result<()> {
        let (to, stream) = (self.holding(offset + bytes)? + offset as u64, self.gpu.raw_stream()?);
        // SAFETY: both ranges are checked, and freeing either side waits for the stream.
        unsafe { result::memcpy_htod_async(to, &from.as_slice::<u8>()[..bytes], stream) }
            .doing("uploading")
    }

    /// `count` values from `offset`, after all queued work.
    pub fn read<T: Pod>(&self, offset: usize, count: usize) -> Result<Vec<T>> {
        let (mut values, from) = (
            vec![T::zeroed(); count],
            self.holding(offset + count * size_of::<T>())? + offset as u64,
        );
        // SAFETY: the range is checked, and the copy is awaited while `values` lives.
        unsafe { result::memcpy_dtoh_async(&mut values, from, self.gpu.raw_stream()?) }
            .and_then(|()| self.gpu.stream.synchronize())
            .doing("downloading")?;
        Ok(values)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.gpu.stream.synchronize().is_ok() {
            // SAFETY: no queued work is left to use the allocation.
            let _ = unsafe { result::free_sync(self.address) };
        }
    }
}

/// Page-locked host memory, at the same address for the host and the GPU. Its owner waits for a
/// [`Mark`](super::Mark) between the GPU's use of it and its own.
pub struct Pinned {
    gpu: Gpu,
    address: usize,
    bytes: usize,
}

impl Pinned {
    pub fn new(gpu: &Gpu, bytes: usize) -> Result<Self> {
        gpu.raw_stream()?;
        // SAFETY: the context is current, and the memory is initialised before it is lent.
        let address = unsafe {
            let start = result::malloc_host(bytes.max(1), sys::CU_MEMHOSTALLOC_DEVICEMAP);
            let start = start.doing(&format!("pinning {bytes} bytes of host memory"))?.cast::<u8>();
            start.write_bytes(0, bytes);
            start as usize
        };
        Ok(Self { gpu: gpu.clone(), address, bytes })
    }

    pub fn address(&self) -> u64 {
        self.address as u64
    }

    pub fn as_slice<T: Pod>(&self) -> &[T] {
        // SAFETY: the allocation is initialised and lives as long as `self`.
        bytemuck::cast_slice(unsafe {
            std::slice::from_raw_parts(self.address as *const u8, self.bytes)
        })
    }

    pub fn as_mut_bytes(&mut self) -> &mut [u8] {
        // SAFETY: as above, and `self` is borrowed uniquely.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.bytes) }
    }

    /// Fills it with the start of `from`, on its own stream, and waits for that.
    pub fn fetch(&mut self, from: &Buffer) -> Result<()> {
        let (from, stream) = (from.holding(self.bytes)?, self.gpu.raw_stream()?);
        // SAFETY: the range is checked, and the copy is awaited while both sides are borrowed.
        unsafe { result::memcpy_dtoh_async(self.as_mut_bytes(), from, stream) }
            .and_then(|()| self.gpu.stream.synchronize())
            .doing("downloading")
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if self.gpu.stream.synchronize().is_ok() {
            // SAFETY: no queued work is left to use the allocation.
            let _ = unsafe { result::free_host(self.address as *mut _) };
        }
    }
}
