//! Typed access to a checkpoint's tensors. Each is checked against the shape that the config
//! implies, and none is copied but the small ones: norms and scales.

use std::collections::{HashMap, HashSet};

use half::bf16;
use safetensors::Dtype as FileDtype;

use super::shards::Stored;
use crate::{Dtype, Error, Result, SCALE_BLOCK, Tensor, Weight};

/// Hands out the tensors of modules, and remembers which were asked for.
pub(crate) struct Reader<'a> {
    tensors: &'a HashMap<String, Stored>,
    used: HashSet<&'a str>,
}

impl<'a> Reader<'a> {
    pub(super) fn new(tensors: &'a HashMap<String, Stored>) -> Self {
        Self { tensors, used: HashSet::with_capacity(tensors.len()) }
    }

    pub fn has(&self, module: &str) -> bool {
        self.tensors.contains_key(&format!("{module}.weight"))
    }

    /// A norm's weight.
    pub fn vector(&mut self, module: &str, len: usize) -> Result<Vec<f32>> {
        self.floats(&format!("{module}.weight"), &[len])
    }

    /// A weight that is never quantised: an embedding, a head or a router.
    pub fn bf16(&mut self, module: &str, rows: usize, cols: usize) -> Result<Weight> {
        let mut stack = self.bf16_stack(module, &[rows, cols], rows)?;
        Ok(stack.remove(0))
    }

    /// One bf16 tensor, cut into matrices of `rows` rows each.
    pub fn bf16_stack(
        &mut self,
        module: &str,
        shape: &[usize],
        rows: usize,
    ) -> Result<Vec<Weight>> {
        let (dtype, cols) = (Dtype::Bf16, shape[shape.len() - 1]);
        let stored = self.stored(&format!("{module}.weight"), shape, &[FileDtype::BF16])?;
        let matrix = |part| {
            let values = Tensor { dtype, rows, cols, bytes: stored.bytes.slice_ref(part) };
            Weight { values, scales: Vec::new() }
        };
        Ok(stored.bytes.chunks(rows * cols * dtype.size()).map(matrix).collect())
    }

    /// A linear layer, in bf16 or in FP8 with its scales.
    pub fn linear(&mut self, module: &str, rows: usize, cols: usize) -> Result<Weight> {
        let name = format!("{module}.weight");
        let stored = self.stored(&name, &[rows, cols], &[FileDtype::BF16, FileDtype::F8_E4M3])?;
        let (dtype, scales) = if stored.dtype == FileDtype::BF16 {
            (Dtype::Bf16, Vec::new())
        } else {
            let blocks = [rows.div_ceil(SCALE_BLOCK), cols.div_ceil(SCALE_BLOCK)];
            (Dtype::Fp8, self.floats(&format!("{name}_scale_inv"), &blocks)?)
        };
        Ok(Weight { values: Tensor { dtype, rows, cols, bytes: stored.bytes.clone() }, scales })
    }

    /// Accounts for the tensors that nobody asked for. A bias among them is an error, because
    /// leaving it out would change the answer.
    pub fn finish(self) -> Result<()> {
        let unused = self.tensors.keys().filter(|name| !self.used.contains(name.as_str()));
        let known = |name: &&String| name.starts_with("mtp.") || name.ends_with(".inv_freq");
        let (known, unknown): (Vec<_>, Vec<_>) = unused.partition(known);
        if let Some(name) = unknown.iter().filter(|name| name.ends_with(".bias")).min() {
            return Err(Error::Checkpoint(format!("`{name}` is a bias, which is not supported")));
        }
        if !known.is_empty() {
            tracing::info!(count = known.len(), "skipped tensors that serving does not need");
        }
        if let Some(first) = unknown.iter().min() {
            tracing::warn!(count = unknown.len(), first, "the model does not use some tensors");
        }
        Ok(())
    }

    fn floats(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let Stored { dtype, bytes, .. } =
            self.stored(name, shape, &[FileDtype::BF16, FileDtype::F32])?;
        Ok(if *dtype == FileDtype::BF16 {
            bytes.as_chunks().0.iter().map(|&value| bf16::from_le_bytes(value).to_f32()).collect()
        } else {
            bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect()
        })
    }

    fn stored(&mut self, name: &str, shape: &[usize], dtypes: &[FileDtype]) -> Result<&'a Stored> {
        let refuse = |problem| Err(Error::Checkpoint(format!("tensor `{name}` {problem}")));
        let Some((key, stored)) = self.tensors.get_key_value(name) else {
            return refuse("is missing from the checkpoint".into());
        };
        if !dtypes.contains(&stored.dtype) {
            return refuse(format!("is {:?}, but must be one of {dtypes:?}", stored.dtype));
        }
        if stored.shape != shape {
            return refuse(format!("is {:?}, but config.json implies {shape:?}", stored.shape));
        }
        self.used.insert(key);
        Ok(stored)
    }
}
