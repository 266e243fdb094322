//! A block of a weight's rows times some rows of activations.
//!
//! The work is cut into tiles that live in registers. Whatever the tile, each result is one vector
//! summed along the channels and then across its lanes, so it cannot depend on its neighbours.

use std::marker::PhantomData;

use baton_model::{Dtype, SCALE_BLOCK, Weight};
use pulp::{Simd, WithSimd};

use super::format::{Bf16, Format, Fp8};
use super::prefetch;

/// Weight rows in a block: few enough to stay in the second-level cache while tokens pass over.
pub const BLOCK_ROWS: usize = 64;
/// Weight rows in a tile.
const TILE_ROWS: usize = 4;
/// How far ahead weights are fetched when each is used only once.
const STREAM_LEAD: usize = 4096;

/// Rows `first..first + BLOCK_ROWS` of a weight, or as many as there are.
#[derive(Clone, Copy)]
pub struct Block<'a> {
    pub weight: &'a Weight,
    pub first: usize,
}

impl<'a> Block<'a> {
    #[inline(always)]
    fn row_bytes(&self) -> usize {
        self.weight.values.cols * self.weight.values.dtype.size()
    }

    #[inline(always)]
    fn rows(&self) -> usize {
        BLOCK_ROWS.min(self.weight.values.rows - self.first)
    }

    #[inline(always)]
    fn bytes(&self) -> &'a [u8] {
        &self.weight.values.bytes[self.first * self.row_bytes()..][..self.rows() * self.row_bytes()]
    }

    #[inline(always)]
    fn scales(&self) -> &'a [f32] {
        let wide = self.weight.values.cols.div_ceil(SCALE_BLOCK);
        self.weight.scales.get(self.first / SCALE_BLOCK * wide..).unwrap_or_default()
    }
}

pub struct Multiply<'a> {
    pub block: Block<'a>,
    /// The block that this thread will probably do next, which is fetched meanwhile.
    pub next: Block<'a>,
    /// Interleaved rows of `stride` floats.
    pub inputs: &'a [f32],
    pub stride: usize,
    /// Which of those rows to multiply.
    pub picked: &'a [u32],
    /// [`BLOCK_ROWS`] results for each.
    pub out: &'a mut [f32],
}

impl WithSimd for Multiply<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        match self.block.weight.values.dtype {
            Dtype::Fp8 => self.run::<S, Fp8>(simd),
            _ => self.run::<S, Bf16>(simd),
        }
    }
}

impl Multiply<'_> {
    /// Passes over the block once for each few tokens.
    #[inline(always)]
    fn run<S: Simd, F: Format>(mut self, simd: S) {
        let tokens = self.picked.len();
        let passes = tokens.div_ceil(if S::REGISTER_COUNT >= 32 { 6 } else { 2 });
        for pass in 0..passes {
            let first = tokens * pass / passes;
            match tokens * (pass + 1) / passes - first {
                1 => self.pass::<S, F, 1>(simd, first, pass, passes),
                2 => self.pass::<S, F, 2>(simd, first, pass, passes),
                3 if S::REGISTER_COUNT >= 32 => self.pass::<S, F, 3>(simd, first, pass, passes),
                4 if S::REGISTER_COUNT >= 32 => self.pass::<S, F, 4>(simd, first, pass, passes),
                5 if S::REGISTER_COUNT >= 32 => self.pass::<S, F, 5>(simd, first, pass, passes),
                6 if S::REGISTER_COUNT >= 32 => self.pass::<S, F, 6>(simd, first, pass, passes),
                _ => unreachable!("a pass fits the registers"),
            }
        }
    }

    #[inline(always)]
    fn pass<S: Simd, F: Format, const TOKENS: usize>(
        &mut self,
        simd: S,
        first: usize,
        pass: usize,
        passes: usize,
    ) {
        let (bytes, rows, row_bytes) =
            (self.block.bytes(), self.block.rows(), self.block.row_bytes());
        let mut inputs: [&[S::f32s]; TOKENS] = [&[]; TOKENS];
        for (input, &row) in inputs.iter_mut().zip(&self.picked[first..]) {
            *input =
                bytemuck::cast_slice(&self.inputs[row as usize * self.stride..][..self.stride]);
        }
        // Fetching runs at an even pace through all the passes, so memory and arithmetic overlap.
        let lead =
            if passes == 1 { STREAM_LEAD } else { bytes.len() + pass * bytes.len() / passes };
        let (row_pace, pace) = (row_bytes / passes, size_of::<S::u32s>() / passes);
        let (scales, next) = (self.block.scales(), self.next.bytes().as_ptr());
        for row in (0..rows).step_by(TILE_ROWS) {
            let mut weights: [&[u8]; TILE_ROWS] = [&[]; TILE_ROWS];
            for (offset, weight) in weights.iter_mut().enumerate() {
                *weight = &bytes[(row + offset).min(rows - 1) * row_bytes..][..row_bytes];
            }
            let ahead = match (lead + row * row_pace).checked_sub(bytes.len()) {
                Some(beyond) => next.wrapping_add(beyond),
                None => bytes.as_ptr().wrapping_add(lead + row * row_pace),
            };
            let mut tile = Tile::<S, F, TOKENS>::new(simd);
            tile.sum(weights, scales, inputs, ahead, pace);
            for (token, sums) in tile.sums.iter().enumerate() {
                let out = &mut self.out[(first + token) * BLOCK_ROWS + row..][..TILE_ROWS];
                for offset in 0..TILE_ROWS {
                    out[offset] = simd.reduce_sum_f32s(sums[offset]);
                }
            }
        }
    }
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, packed)]
struct Unaligned<T>(T);

struct Tile<S: Simd, F, const TOKENS: usize> {
    simd: S,
    sums: [[S::f32s; TILE_ROWS]; TOKENS],
    format: PhantomData<F>,
}

impl<S: Simd, F: Format, const TOKENS: usize> Tile<S, F, TOKENS> {
    #[inline(always)]
    fn new(simd: S) -> Self {
        Self { simd, sums: [[simd.splat_f32s(0.0); TILE_ROWS]; TOKENS], format: PhantomData }
    }

    #[inline(always)]
    fn sum(
        &mut self,
        weights: [&[u8]; TILE_ROWS],
        scales: &[f32],
        inputs: [&[S::f32s]; TOKENS],
        mut ahead: *const u8,
        pace: usize,
    ) {
        let size = size_of::<S::u32s>();
        let steps = weights[0].len() / size;
        let mut whole: [&[Unaligned<S::u32s>]; TILE_ROWS] = [&[]; TILE_ROWS];
        for row in 0..TILE_ROWS {
            whole[row] = &bytemuck::cast_slice(&weights[row][..steps * size])[..steps];
        }
        let mut words = [self.simd.splat_u32s(0); TILE_ROWS];
        for step in 0..steps {
            for row in 0..TILE_ROWS {
                words[row] = whole[row][step].0;
                prefetch(ahead);
                ahead = ahead.wrapping_add(pace);
            }
            self.step(words, scales, inputs, step);
        }
        if steps * size < weights[0].len() {
            for row in 0..TILE_ROWS {
                let (rest, mut padded) = (&weights[row][steps * size..], self.simd.splat_u32s(0));
                bytemuck::bytes_of_mut(&mut padded)[..rest.len()].copy_from_slice(rest);
                words[row] = padded;
            }
            self.step(words, scales, inputs, steps);
        }
    }

    #[inline(always)]
    fn step(
        &mut self,
        words: [S::u32s; TILE_ROWS],
        scales: &[f32],
        inputs: [&[S::f32s]; TOKENS],
        step: usize,
    ) {
        let simd = self.simd;
        let scale = F::scale(scales, step * F::PHASES * S::F32_LANES);
        for phase in 0..F::PHASES {
            let mut wide = [simd.splat_f32s(0.0); TILE_ROWS];
            for row in 0..TILE_ROWS {
                wide[row] = F::widen(simd, words[row], phase, scale);
            }
            for (sums, input) in self.sums.iter_mut().zip(inputs) {
                let input = input[step * F::PHASES + phase];
                for row in 0..TILE_ROWS {
                    sums[row] = simd.mul_add_e_f32s(wide[row], input, sums[row]);
                }
            }
        }
    }
}
