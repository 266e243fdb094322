//! How stored weights become f32 without shuffles.
//!
//! A vector of stored bytes is read as 32-bit words, each holding the weights of several adjacent
//! channels. Shifts and masks widen one *phase* at a time: the first weight of every word, then
//! the second. Activations are put in that same order beforehand, by [`Interleave`].

use baton_model::{Dtype, SCALE_BLOCK};
use pulp::{Simd, WithSimd};

/// The most channels that one vector of weights holds. Rows of activations are padded to it.
pub const MAX_STRIDE: usize = 64;

pub trait Format {
    /// Weights in a word.
    const PHASES: usize;

    /// The multiplier for `channel`, from the scales of its row of blocks.
    fn scale(scales: &[f32], channel: usize) -> f32;

    fn widen<S: Simd>(simd: S, words: S::u32s, phase: usize, scale: f32) -> S::f32s;
}

pub struct Bf16;

impl Format for Bf16 {
    const PHASES: usize = 2;

    #[inline(always)]
    fn scale(_: &[f32], _: usize) -> f32 {
        1.0
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, words: S::u32s, phase: usize, _: f32) -> S::f32s {
        simd.transmute_f32s_u32s(match phase {
            0 => simd.wrapping_dyn_shl_u32s(words, simd.splat_u32s(16)),
            _ => simd.and_u32s(words, simd.splat_u32s(0xffff_0000)),
        })
    }
}

pub struct Fp8;

impl Format for Fp8 {
    const PHASES: usize = 4;

    #[inline(always)]
    fn scale(scales: &[f32], channel: usize) -> f32 {
        scales[channel / SCALE_BLOCK]
    }

    /// With its bits moved to an f32's places, an e4m3 number, subnormal or not, is too small by
    /// the difference of the two exponent biases.
    #[inline(always)]
    fn widen<S: Simd>(simd: S, words: S::u32s, phase: usize, scale: f32) -> S::f32s {
        const REBIAS: f32 = (1u128 << (127 - 7)) as f32;
        let top = simd.wrapping_dyn_shl_u32s(words, simd.splat_u32s(24 - 8 * phase as u32));
        let sign = simd.and_u32s(top, simd.splat_u32s(0x8000_0000));
        let magnitude = simd.wrapping_dyn_shr_u32s(top, simd.splat_u32s(4));
        let magnitude = simd.and_u32s(magnitude, simd.splat_u32s(0x07f0_0000));
        let tiny = simd.transmute_f32s_u32s(simd.or_u32s(sign, magnitude));
        simd.mul_f32s(simd.mul_f32s(tiny, simd.splat_f32s(REBIAS)), simd.splat_f32s(scale))
    }
}

/// Reorders a padded row of activations to meet weights of `dtype`.
pub struct Interleave<'a> {
    pub row: &'a mut [f32],
    pub dtype: Dtype,
}

impl WithSimd for Interleave<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        match self.dtype {
            Dtype::Fp8 => interleave::<S, Fp8>(self.row),
            _ => interleave::<S, Bf16>(self.row),
        }
    }
}

#[inline(always)]
fn interleave<S: Simd, F: Format>(row: &mut [f32]) {
    let stride = S::F32_LANES * F::PHASES;
    let mut plain = [0.0; MAX_STRIDE];
    for channels in row.chunks_exact_mut(stride) {
        plain[..stride].copy_from_slice(channels);
        for phase in 0..F::PHASES {
            for lane in 0..S::F32_LANES {
                channels[phase * S::F32_LANES + lane] = plain[lane * F::PHASES + phase];
            }
        }
    }
}
