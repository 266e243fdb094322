//! Weights as a checkpoint stores them. Cloning one shares its bytes.

use std::ops::Range;

use bytes::Bytes;

/// Rows and columns of an FP8 weight that share a scale, and channels of an activation that do.
pub const SCALE_BLOCK: usize = 128;

/// An element type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dtype {
    /// IEEE single precision.
    F32,
    /// Brain float 16.
    Bf16,
    /// FP8 e4m3.
    Fp8,
}

impl Dtype {
    /// Bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 => 2,
            Self::Fp8 => 1,
        }
    }
}

/// A row-major, little-endian matrix. The bytes are usually a mapped file, and may be unaligned.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// The element type.
    pub dtype: Dtype,
    /// Output channels.
    pub rows: usize,
    /// Input channels.
    pub cols: usize,
    /// Exactly `rows * cols` elements.
    pub bytes: Bytes,
}

/// The weight of a linear layer.
#[derive(Clone, Debug)]
pub struct Weight {
    /// [`Dtype::Bf16`] or [`Dtype::Fp8`].
    pub values: Tensor,
    /// For FP8, one multiplier a block, row-major, edge blocks included. Otherwise empty.
    pub scales: Vec<f32>,
}

impl Weight {
    /// A block of the matrix, unless it starts inside a block of scales. Whole rows are not copied.
    pub(crate) fn cut(self, rows: &Range<usize>, cols: &Range<usize>) -> Option<Self> {
        let Self { values: Tensor { dtype, cols: width, bytes, .. }, mut scales } = self;
        if dtype == Dtype::Fp8 {
            if [rows, cols].iter().any(|range| range.start % SCALE_BLOCK != 0) {
                return None;
            }
            let blocks = |of: &Range<usize>| of.start / SCALE_BLOCK..of.end.div_ceil(SCALE_BLOCK);
            scales = columns(&scales, width.div_ceil(SCALE_BLOCK), blocks(rows), blocks(cols));
        }
        let (size, line) = (dtype.size(), width * dtype.size());
        let bytes = if cols.len() == width {
            bytes.slice(rows.start * line..rows.end * line)
        } else {
            columns(&bytes, line, rows.clone(), cols.start * size..cols.end * size).into()
        };
        Some(Self { values: Tensor { dtype, rows: rows.len(), cols: cols.len(), bytes }, scales })
    }

    /// A copy with rows and columns exchanged.
    pub(crate) fn transposed(&self) -> Self {
        let Tensor { dtype, rows, cols, ref bytes } = self.values;
        let bytes = transpose(bytes, cols, dtype.size()).into();
        let scales = transpose(&self.scales, cols.div_ceil(SCALE_BLOCK), 1);
        Self { values: Tensor { dtype, rows: cols, cols: rows, bytes }, scales }
    }
}

/// Turns a matrix of `cols` columns round. Its elements are `size` long.
fn transpose<T: Copy>(all: &[T], cols: usize, size: usize) -> Vec<T> {
    (0..cols).flat_map(|col| all.chunks(size).skip(col).step_by(cols)).flatten().copied().collect()
}

fn columns<T: Copy>(all: &[T], width: usize, rows: Range<usize>, cols: Range<usize>) -> Vec<T> {
    rows.map(|row| &all[row * width..][cols.clone()]).collect::<Vec<_>>().concat()
}

/// One gated MLP: `down(silu(gate(x)) * up(x))`.
#[derive(Clone, Debug)]
pub struct MlpWeights {
    /// Inner by hidden.
    pub gate: Weight,
    /// Inner by hidden.
    pub up: Weight,
    /// Hidden by inner.
    pub down: Weight,
}

impl MlpWeights {
    /// Gate, up and down.
    pub fn weights(&self) -> [&Weight; 3] {
        [&self.gate, &self.up, &self.down]
    }
}
