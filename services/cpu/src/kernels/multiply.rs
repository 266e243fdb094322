//! A block of a weight's rows times some rows of activations, cut into [`Tile`]s, with the weights
//! fetched from memory ahead of their use.

use baton_model::{Dtype, SCALE_BLOCK, Weight};
use pulp::{Simd, WithSimd};

use super::format::{Bf16, Format, Fp8};
use super::tile::Tile;

/// Weight rows in a block: few enough to stay in the second-level cache while tokens pass over.
pub const BLOCK_ROWS: usize = 64;
/// How far ahead weights are fetched when each is used only once.
const STREAM_LEAD: usize = 6144;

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
    #[inline(always)]
    fn run<S: Simd, F: Format>(mut self, simd: S) {
        // Memory is fastest read in one straight line, so with little arithmetic a tile is one row.
        // That needs wide vectors, or its single chain of additions is slower than the memory.
        let straight = size_of::<S::u32s>() / F::PHASES >= 32;
        match self.picked.len() {
            1 if straight => self.pass::<S, F, 1, 1>(simd, 0, 0, 1),
            2 if straight => self.pass::<S, F, 1, 2>(simd, 0, 0, 1),
            3 if straight => self.pass::<S, F, 1, 3>(simd, 0, 0, 1),
            4 if straight => self.pass::<S, F, 1, 4>(simd, 0, 0, 1),
            _ => self.passes::<S, F>(simd),
        }
    }

    /// Passes over the block once for each few tokens: the most whose sums stay in registers
    /// beside four rows' weights.
    #[inline(always)]
    fn passes<S: Simd, F: Format>(&mut self, simd: S) {
        let (tokens, roomy) = (self.picked.len(), S::REGISTER_COUNT >= 32);
        let passes = tokens.div_ceil(if roomy { 5 } else { 2 });
        for pass in 0..passes {
            let first = tokens * pass / passes;
            match tokens * (pass + 1) / passes - first {
                1 => self.pass::<S, F, 4, 1>(simd, first, pass, passes),
                2 => self.pass::<S, F, 4, 2>(simd, first, pass, passes),
                3 if roomy => self.pass::<S, F, 4, 3>(simd, first, pass, passes),
                4 if roomy => self.pass::<S, F, 4, 4>(simd, first, pass, passes),
                5 if roomy => self.pass::<S, F, 4, 5>(simd, first, pass, passes),
                _ => unreachable!("a pass fits the registers"),
            }
        }
    }

    #[inline(always)]
    fn pass<S: Simd, F: Format, const ROWS: usize, const TOKENS: usize>(
        &mut self,
        simd: S,
        first: usize,
        pass: usize,
        passes: usize,
    ) {
        let (bytes, rows, row_bytes) =
            (self.block.bytes(), self.block.rows(), self.block.row_bytes());
        let mut inputs: [&[f32]; TOKENS] = [&[]; TOKENS];
        for (input, &row) in inputs.iter_mut().zip(&self.picked[first..]) {
            *input = &self.inputs[row as usize * self.stride..][..self.stride];
        }
        // Fetching runs at an even pace through all the passes, so memory and arithmetic overlap.
        let lead = if passes == 1 {
            STREAM_LEAD + (ROWS - 1) * row_bytes
        } else {
            bytes.len() + pass * bytes.len() / passes
        };
        let (row_pace, pace) = (row_bytes / passes, size_of::<S::u32s>() / passes);
        let (scales, next) = (self.block.scales(), self.next.bytes().as_ptr());
        for row in (0..rows).step_by(ROWS) {
            let mut weights: [&[u8]; ROWS] = [&[]; ROWS];
            for (offset, weight) in weights.iter_mut().enumerate() {
                *weight = &bytes[(row + offset).min(rows - 1) * row_bytes..][..row_bytes];
            }
            let ahead = match (lead + row * row_pace).checked_sub(bytes.len()) {
                Some(beyond) => next.wrapping_add(beyond),
                None => bytes.as_ptr().wrapping_add(lead + row * row_pace),
            };
            let products = Tile { weights, scales, inputs, ahead, pace }.products::<S, F>(simd);
            for (token, products) in products.iter().enumerate() {
                self.out[(first + token) * BLOCK_ROWS + row..][..ROWS].copy_from_slice(products);
            }
        }
    }
}
