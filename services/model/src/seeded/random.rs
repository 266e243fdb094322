//! Random weights that depend only on their name. Only exact arithmetic is used, so every machine
//! draws the same bytes.

use half::bf16;

use crate::sampling::mix;
use crate::{Dtype, SCALE_BLOCK, Tensor, Weight};

/// A linear layer, FP8 or else bf16, whose outputs are about `gain` times the size of its inputs.
/// FP8 blocks differ in scale, so a misplaced scale changes the result.
pub fn weight(name: &str, dtype: Dtype, rows: usize, cols: usize, gain: f32) -> Weight {
    /// The deviation of the stored FP8 values, which keeps the largest under 448.
    const SPREAD: f32 = 96.0;
    let (deviation, draws) = (gain / (cols as f32).sqrt(), bell(name).take(rows * cols));
    let (bytes, scales): (Vec<u8>, _) = if dtype == Dtype::Fp8 {
        let blocks = rows.div_ceil(SCALE_BLOCK) * cols.div_ceil(SCALE_BLOCK);
        let scales = vector(&format!("{name}.scales"), blocks, deviation / SPREAD);
        (draws.map(|x| e4m3(x * SPREAD)).collect(), scales)
    } else {
        (draws.flat_map(|x| bf16::from_f32(x * deviation).to_le_bytes()).collect(), Vec::new())
    };
    Weight { values: Tensor { dtype, rows, cols, bytes: bytes.into() }, scales }
}

/// Values scattered round `mean`, all of its sign, and each exact in bf16.
pub fn vector(name: &str, len: usize, mean: f32) -> Vec<f32> {
    bell(name).take(len).map(|x| bf16::from_f32(mean * (1.0 + 0.2 * x)).to_f32()).collect()
}

/// Sums of four uniform numbers: mean 0, deviation 1, and always within 3.5.
pub(super) fn bell(name: &str) -> impl Iterator<Item = f32> + use<> {
    let seed = name.bytes().fold(0, |seed, byte| mix(seed ^ u64::from(byte)));
    (0..).map(move |index| {
        let bits = mix(seed.wrapping_add(index));
        let sum: u64 = [0, 16, 32, 48].iter().map(|shift| (bits >> shift) & 0xffff).sum();
        (sum as f32 / 65_536.0 - 2.0) * 3f32.sqrt()
    })
}

/// Rounds to FP8 by moving the exponent to e4m3's bias and keeping three bits of the fraction.
fn e4m3(x: f32) -> u8 {
    let magnitude = ((x.abs() / (1u128 << 120) as f32).to_bits() + (1 << 19)) >> 20;
    u8::from(x < 0.0) << 7 | magnitude as u8
}
