//! Weights as a checkpoint stores them. Cloning one shares its bytes.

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
