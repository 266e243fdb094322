//! Typed access to a checkpoint's tensors. Each is checked against the shape that the config
//! implies, and none is copied but norms, scales, those of which a rank takes some columns, and
//! those in f16 or f32, which are rounded to bf16.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use half::{bf16, f16};
use safetensors::Dtype as FileDtype;

use super::shards::Stored;
use crate::{Dtype, Error, Result, SCALE_BLOCK, Tensor, Weight};

const FLOATS: &[FileDtype] = &[FileDtype::BF16, FileDtype::F16, FileDtype::F32];
const LINEAR: &[FileDtype] = &[FileDtype::BF16, FileDtype::F16, FileDtype::F32, FileDtype::F8_E4M3];

/// Hands out the tensors of modules, and remembers which were asked for.
pub(crate) struct Reader<'a> {
    tensors: &'a HashMap<String, Stored>,
    used: HashSet<&'a str>,
    /// Whether a norm scales by one more than it stores.
    pub zero_centred: bool,
}

impl<'a> Reader<'a> {
    pub(super) fn new(tensors: &'a HashMap<String, Stored>) -> Self {
        Self { tensors, used: HashSet::with_capacity(tensors.len()), zero_centred: false }
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// A norm's weight.
    pub fn norm(&mut self, module: &str, len: usize) -> Result<Vec<f32>> {
        let stored = self.floats(&format!("{module}.weight"), &[len])?;
        Ok(stored.into_iter().map(|x| x + f32::from(self.zero_centred)).collect())
    }

    /// A small tensor, flattened.
    pub fn floats(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.stored(name, shape, FLOATS).map(all_floats)
    }

    /// A weight that is never quantised: an embedding, a head or a router.
    pub fn bf16(&mut self, module: &str, rows: usize, cols: usize) -> Result<Weight> {
        Ok(self.bf16_stack(&format!("{module}.weight"), &[rows, cols], rows)?(0))
    }

    /// One unquantised tensor as matrices of `rows` rows each, which are read by their index.
    pub fn bf16_stack(
        &mut self,
        name: &str,
        shape: &[usize],
        rows: usize,
    ) -> Result<impl Fn(usize) -> Weight + use<'a>> {
        let stored = self.stored(name, shape, FLOATS)?;
        let (dtype, cols) = (as_wide_as(stored.dtype), shape[shape.len() - 1]);
        let size = rows * cols * dtype.size();
        Ok(move |index: usize| {
            let bytes = stored.bytes.slice(index * size..(index + 1) * size);
            let values = Tensor { dtype, rows, cols, bytes };
            rounded(Weight { values, scales: Vec::new() }, stored.dtype)
        })
    }

    /// Some rows and columns of a linear layer, in bf16 or in FP8 with its scales.
    pub fn linear(
        &mut self,
        module: &str,
        [rows, cols]: [usize; 2],
        [own_rows, own_cols]: [&Range<usize>; 2],
    ) -> Result<Weight> {
        let (values, scales) = self.check_linear(module, rows, cols)?;
        let stored = values.dtype;
        let values = Tensor { dtype: as_wide_as(stored), rows, cols, bytes: values.bytes.clone() };
        let whole = Weight { values, scales: scales.map(all_floats).unwrap_or_default() };
        whole.cut(own_rows, own_cols).map(|own| rounded(own, stored)).ok_or_else(|| {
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
        let values = self.stored(&name, &[rows, cols], LINEAR)?;
        let blocks = [rows.div_ceil(SCALE_BLOCK), cols.div_ceil(SCALE_BLOCK)];
        let scales = (values.dtype == FileDtype::F8_E4M3)
            .then(|| self.stored(&format!("{name}_scale_inv"), &blocks, FLOATS));
        Ok((values, scales.transpose()?))
    }

    /// Accounts for the tensors that nobody asked for. A bias among them is an error, because
    /// leaving it out would change the answer. Layers in `predicting` only guess further tokens.
    pub fn finish(self, predicting: Range<usize>) -> Result<()> {
        let unused = self.tensors.keys().filter(|name| !self.used.contains(name.as_str()));
        let layer =
            |name: &str| name.strip_prefix("model.layers.")?.split('.').next()?.parse().ok();
        let known = |name: &&String| {
            name.starts_with("mtp.")
                || name.ends_with(".inv_freq")
                || layer(name).is_some_and(|index| predicting.contains(&index))
        };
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

/// The type under which a matrix is cut, before it is [`rounded`].
fn as_wide_as(stored: FileDtype) -> Dtype {
    match stored {
        FileDtype::F8_E4M3 => Dtype::Fp8,
        FileDtype::F32 => Dtype::F32,
        _ => Dtype::Bf16,
    }
}

/// A weight in a type that the back ends multiply.
fn rounded(mut weight: Weight, stored: FileDtype) -> Weight {
    if matches!(stored, FileDtype::F16 | FileDtype::F32) {
        let pairs = floats(stored, &weight.values.bytes, |x| bf16::from_f32(x).to_le_bytes());
        (weight.values.dtype, weight.values.bytes) = (Dtype::Bf16, pairs.into_flattened().into());
    }
    weight
}

fn all_floats(Stored { dtype, bytes, .. }: &Stored) -> Vec<f32> {
    floats(*dtype, bytes, |value| value)
}

fn floats<T>(dtype: FileDtype, bytes: &[u8], map: impl Fn(f32) -> T) -> Vec<T> {
    let halves = bytes.as_chunks().0.iter();
    match dtype {
        FileDtype::BF16 => halves.map(|&value| map(bf16::from_le_bytes(value).into())).collect(),
        FileDtype::F16 => halves.map(|&value| map(f16::from_le_bytes(value).into())).collect(),
        _ => bytes.as_chunks().0.iter().map(|&value| map(f32::from_le_bytes(value))).collect(),
    }
}
