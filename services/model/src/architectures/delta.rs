//! The block of Gated DeltaNet. A rank holds a run of key heads with their value heads.

use super::Blocks;
use crate::network::{Attention, MappedAttention, Mixer};
use crate::{DeltaWeights, Recurrent, Result};

impl Blocks<'_, '_> {
    /// The rank's heads of a recurrent layer.
    pub fn delta_net(&mut self) -> Result<MappedAttention> {
        let (hidden, own) = (self.split.whole.hidden, &self.split.key_heads);
        let whole = self.split.whole.recurrent.expect("the family sets it");
        let Recurrent { key_heads, value_heads, key_dim, value_dim, taps, .. } = whole;
        // The rank's part of something that has `width` numbers for each key head.
        let part = |width: usize| own.start * width..own.end * width;
        let (group, width) = (whole.group(), whole.group_width());
        let mut floats = |name: &str, shape: &[usize]| {
            let tensor = self.path(&format!("linear_attn.{name}"));
            self.reader.floats(&tensor, shape)
        };

        let (keys, values) = (key_heads * key_dim, value_heads * value_dim);
        let all = floats("conv1d.weight", &[2 * keys + values, 1, taps])?;
        let convolution = [(0, key_dim), (keys, key_dim), (2 * keys, group * value_dim)]
            .map(|(first, channels)| &all[first * taps..][part(channels * taps)])
            .concat();
        let decay =
            floats("A_log", &[value_heads])?[part(group)].iter().map(|a| -a.exp()).collect();
        let bias = floats("dt_bias", &[value_heads])?[part(group)].to_vec();
        let norm = floats("norm.weight", &[value_dim])?;

        let gates =
            self.reader.bf16(&self.path("linear_attn.in_proj_ba"), 2 * value_heads, hidden)?;
        let gates = vec![gates.cut(&part(2 * group), &(0..hidden)).expect("bf16 has no blocks")];
        let projection =
            vec![self.rows("linear_attn.in_proj_qkvz", key_heads * width, &part(width))?];
        Ok(Attention {
            norm: self.norm("input_layernorm", hidden)?,
            mixer: Mixer::Delta(DeltaWeights { projection, gates, convolution, decay, bias, norm }),
            output: vec![self.columns("linear_attn.out_proj", values, &part(group * value_dim))?],
        })
    }
}
