//! The innermost product: a few weight rows by a few tokens, summed in registers.
//!
//! Each result is one vector summed along the channels and then across its lanes, in orders that
//! are the same in a tile of any size, so it cannot depend on its neighbours.

use pulp::Simd;

use super::format::Format;
use super::prefetch;

pub struct Tile<'a, const ROWS: usize, const TOKENS: usize> {
    /// Rows of one length.
    pub weights: [&'a [u8]; ROWS],
    /// The scales of their row of blocks.
    pub scales: &'a [f32],
    /// Interleaved and padded.
    pub inputs: [&'a [f32]; TOKENS],
    /// Where to fetch from, moving on by `pace` bytes for each vector of weights read.
    pub ahead: *const u8,
    pub pace: usize,
}

impl<const ROWS: usize, const TOKENS: usize> Tile<'_, ROWS, TOKENS> {
    /// For each token and row, their product.
    ///
    /// Bounds are checked once, before the loop: checks inside it push the sums out of registers.
    #[inline(always)]
    #[expect(unsafe_code)]
    pub fn products<S: Simd, F: Format>(mut self, simd: S) -> [[f32; ROWS]; TOKENS] {
        let (size, bytes) = (size_of::<S::u32s>(), self.weights[0].len());
        let (whole, steps) = (bytes / size, bytes.div_ceil(size));
        assert!(self.weights.iter().all(|row| row.len() == bytes));
        assert!(self.inputs.iter().all(|row| row.len() >= steps * F::PHASES * S::F32_LANES));

        let mut sums = [[simd.splat_f32s(0.0); ROWS]; TOKENS];
        let mut words = [simd.splat_u32s(0); ROWS];
        if whole < steps {
            let mut padded = words;
            for (words, row) in padded.iter_mut().zip(self.weights) {
                bytemuck::bytes_of_mut(words)[..bytes % size].copy_from_slice(&row[whole * size..]);
            }
            // SAFETY: `whole < steps`, for which the inputs were checked.
            unsafe { self.add::<S, F>(simd, &mut sums, padded, whole) };
        }
        for step in 0..whole {
            for (words, row) in words.iter_mut().zip(self.weights) {
                // SAFETY: each row holds `whole` vectors, and any bits are a valid vector.
                *words = unsafe { row.as_ptr().cast::<S::u32s>().add(step).read_unaligned() };
                prefetch(self.ahead, ROWS * TOKENS == 1);
                self.ahead = self.ahead.wrapping_add(self.pace);
            }
            // SAFETY: `step < steps`, for which the inputs were checked.
            unsafe { self.add::<S, F>(simd, &mut sums, words, step) };
        }
        let mut products = [[0.0; ROWS]; TOKENS];
        for (products, sums) in products.iter_mut().zip(&sums) {
            for row in 0..ROWS {
                products[row] = simd.reduce_sum_f32s(sums[row]);
            }
        }
        products
    }

    /// Adds the products of the `step`th vector of each row.
    ///
    /// # Safety
    ///
    /// Each input must hold `(step + 1) * F::PHASES` vectors.
    #[inline(always)]
    #[expect(unsafe_code)]
    unsafe fn add<S: Simd, F: Format>(
        &self,
        simd: S,
        sums: &mut [[S::f32s; ROWS]; TOKENS],
        words: [S::u32s; ROWS],
        step: usize,
    ) {
        let scale = F::scale(self.scales, step * F::PHASES * S::F32_LANES);
        for phase in 0..F::PHASES {
            let mut wide = [simd.splat_f32s(0.0); ROWS];
            for row in 0..ROWS {
                wide[row] = F::widen(simd, words[row], phase, scale);
            }
            for (sums, input) in sums.iter_mut().zip(self.inputs) {
                let vectors = input.as_ptr().cast::<S::f32s>();
                // SAFETY: the caller vouches for the length, and any bits are a valid vector.
                let input = unsafe { vectors.add(step * F::PHASES + phase).read_unaligned() };
                for row in 0..ROWS {
                    sums[row] = simd.mul_add_e_f32s(wide[row], input, sums[row]);
                }
            }
        }
    }
}
