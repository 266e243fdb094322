//! The block of latent attention. Its expansion of keys is turned round, so that it applies to the
//! queries and the cache is attended to as it is stored.

use std::ops::Range;

use super::Blocks;
use crate::network::{Attention, MappedAttention, Mixer};
use crate::{Config, Latent, LatentWeights, Result, Weight};

impl Blocks<'_, '_> {
    /// The rank's heads, and all of the compressed keys and values.
    pub fn latent_attention(&mut self) -> Result<MappedAttention> {
        let Config { hidden, heads, head_dim, latent, .. } = self.split.whole;
        let Latent { query_rank, rank, plain, value, .. } = latent.expect("the family sets it");
        let own = self.split.queries.start / head_dim..self.split.queries.end / head_dim;
        let channels = |width: usize| own.start * width..own.end * width;

        let width = plain + head_dim - rank;
        let (first, query) = if query_rank == 0 {
            (self.rows("self_attn.q_proj", heads * width, &channels(width))?, None)
        } else {
            let norm = self.norm("self_attn.q_a_layernorm", query_rank)?;
            let up = self.expansion("q_b_proj", [heads * width, query_rank], channels(width))?;
            (self.rows("self_attn.q_a_proj", query_rank, &(0..query_rank))?, Some((norm, vec![up])))
        };
        let qkv = vec![first, self.rows("self_attn.kv_a_proj_with_mqa", head_dim, &(0..head_dim))?];
        self.one_type("self_attn", &qkv)?;

        let (mut keys, mut values, shape) = (vec![], vec![], [heads * (plain + value), rank]);
        for start in channels(plain + value).step_by(plain + value) {
            let middle = start + plain;
            keys.push(self.expansion("kv_b_proj", shape, start..middle)?.transposed());
            values.push(self.expansion("kv_b_proj", shape, middle..middle + value)?);
        }
        let norm = self.norm("self_attn.kv_a_layernorm", rank)?;
        Ok(Attention {
            norm: self.norm("input_layernorm", hidden)?,
            mixer: Mixer::Latent { qkv, weights: LatentWeights { query, norm, keys, values } },
            output: vec![self.columns("self_attn.o_proj", heads * value, &channels(value))?],
        })
    }

    /// Some rows of a linear layer that reads a compressed vector.
    fn expansion(&mut self, name: &str, shape: [usize; 2], rows: Range<usize>) -> Result<Weight> {
        self.reader.linear(&self.path(&format!("self_attn.{name}")), shape, [&rows, &(0..shape[1])])
    }
}
