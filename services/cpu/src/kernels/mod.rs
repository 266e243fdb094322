//! The inner loops, each on one thread. They are written once over `pulp`, which compiles them
//! for AVX-512, AVX2, NEON and plain scalars and picks at run time.
//!
//! Whatever a kernel calls must be inlined into it, or it is compiled without those instructions.

pub mod attend;
pub mod delta;
pub mod format;
pub mod math;
pub mod multiply;
mod tile;

/// Asks for the cache line at `address`, which need not be valid. A line that is wanted only
/// `once` is kept from pushing the activations out of the caches.
#[inline(always)]
#[cfg_attr(target_arch = "x86_64", expect(unsafe_code))]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
fn prefetch<T>(address: *const T, once: bool) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, and it neither reads nor faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_NTA, _MM_HINT_T0, _mm_prefetch};
        if once {
            _mm_prefetch::<_MM_HINT_NTA>(address.cast())
        } else {
            _mm_prefetch::<_MM_HINT_T0>(address.cast())
        }
    }
}
