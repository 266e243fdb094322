//! Typed access to a checkpoint's tensors. Each is checked against the shape that the config
//! implies, and none is copied but norms, scales and those of which a rank takes some columns.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use half::bf16;
use safetensors::Dtype as FileDtype;

use super::shards::Stored;
use crate::{Dtype, Error, Result, SCALE_BLOCK, Tensor, Weight};

const FLOATS: &[FileDtype] = &[FileDtype::BF16, FileDtype::F32];

/// Hands out the tensors of modules, and remembers which were asked for.
pub(crate) struct Reader<'a> {
    tensors: &'a HashMap<String, Stored>,
    used: HashSet<&'a str>,
}

impl<'a> Reader<'a> {
    pub(super) fn new(tensors: &'a HashMap<String, Stored>) -> Self {
        Self { tensors, used: HashSet::with_capacity(tensors.len()) }
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// A norm's weight.
    pub fn vector(&mut self, module: &str, len: usize) -> Result<Vec<f32>> {
        self.stored(&format!("{module}.weight"), &[len], FLOATS).map(floats)
    }

    /// A weight that is never quantised: an embedding, a head or a router.
    pub fn bf16(&mut self, module: &str, rows: usize, cols: usize) -> Result<Weight> {
        let mut stack = self.bf16_stack(&format!("{module}.weight"), &[rows, cols], rows)?;
        Ok(stack.remove(0))
    }

    /// One bf16 tensor, cut into matrices of `rows` rows each.
    pub fn bf16_stack(&mut self, name: &str, shape: &[usize], rows: usize) -> Result<Vec<Weight>> {
        let (dtype, cols) = (Dtype::Bf16, shape[shape.len() - 1]);
        let stored = self.stored(name, shape, &[FileDtype::BF16])?;
        let matrix = |part| {
            let values = Tensor { dtype, rows, cols, bytes: stored.bytes.slice_ref(part) };
            Weight { values, scales: Vec::new() }
        };
        Ok(stored.bytes.chunks(rows * cols * dtype.size()).map(matrix).collect())
    }

    /// Some rows and columns of a linear layer, in bf16 or in FP8 with its scales.
    pub fn linear(
        &mut self,
        module: &str,
        [rows, cols]: [usize; 2],
        [own_rows, own_cols]: [&Range<usize>; 2],
    ) -> Result<Weight> {
        let (values, scales) = self.check_linear(module, rows, cols)?;
        let dtype = if scales.is_some() { Dtype::Fp8 } else { Dtype::Bf16 };
        let values = Tensor { dtype, rows, cols, bytes: values.bytes.clone() };
        let whole = Weight { values, scales: scales.map(floats).unwrap_or_default() };
        whole.cut(own_rows, own_cols).ok_or_else(|| {
            Error::Checkpoint(format!("this split would cut an FP8 block of `{module}.weight`"))
        })
    }

    /// Finds a linear layer and its scales without reading either.
    pub fn check_linear(
        &mut self,
        module: &str,
        rows: usize,
        cols: usize,
    ) -> Result<(&'a Stored, Option<&'a Stored>)> {
        let name = format!("{module}.weight");
        let values = self.stored(&name, &[rows, cols], &[FileDtype::BF16, FileDtype::F8_E4M3])?;
        let blocks = [rows.div_ceil(SCALE_BLOCK), cols.div_ceil(SCALE_BLOCK)];
        let scales = (values.dtype == FileDtype::F8_E4M3)
            .then(|| self.stored(&format!("{name}_scale_inv"), &blocks, FLOATS));
        Ok((values, scales.transpose()?))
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

fn floats(Stored { dtype, bytes, .. }: &Stored) -> Vec<f32> {
    if *dtype == FileDtype::BF16 {
        bytes.as_chunks().0.iter().map(|&value| bf16::from_le_bytes(value).to_f32()).collect()
    } else {
        bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect()
    }
}
