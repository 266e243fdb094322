//! The blocks of grouped-query attention.

use super::Blocks;
use crate::network::{Attention, MappedAttention, Mixer};
use crate::split::Split;
use crate::{Config, HeadNorms, Result, Weight};

impl Blocks<'_, '_> {
    /// With nothing between projection and rotation.
    pub fn attention(&mut self) -> Result<MappedAttention> {
        self.heads(None, None)
    }

    /// With a bias on queries, keys and values.
    pub fn biased_attention(&mut self) -> Result<MappedAttention> {
        let Split { whole, queries, keys, .. } = self.split;
        let mut bias = Vec::new();
        for (name, heads, own) in
            [("q", whole.heads, queries), ("k", whole.kv_heads, keys), ("v", whole.kv_heads, keys)]
        {
            let tensor = self.path(&format!("self_attn.{name}_proj.bias"));
            bias.extend(&self.reader.floats(&tensor, &[heads * whole.head_dim])?[own.clone()]);
        }
        self.heads(Some(bias), None)
    }

    /// With a norm on each query and key head, after which their rotary channels gain by `gain`.
    pub fn normed_attention(&mut self, gain: f32) -> Result<MappedAttention> {
        let Config { head_dim, rotary_frequencies, .. } = &self.split.whole;
        let mut norm = |module| {
            let mut weight = self.norm(module, *head_dim)?;
            weight[..2 * rotary_frequencies.len()].iter_mut().for_each(|x| *x *= gain);
            Result::Ok(weight)
        };
        let norms = HeadNorms { query: norm("self_attn.q_norm")?, key: norm("self_attn.k_norm")? };
        self.heads(None, Some(norms))
    }

    fn heads(
        &mut self,
        bias: Option<Vec<f32>>,
        norms: Option<HeadNorms<Vec<f32>>>,
    ) -> Result<MappedAttention> {
        let Split { whole, queries, keys, .. } = self.split;
        let &Config { hidden, heads, kv_heads, head_dim, .. } = whole;
        let (mut qkv, gates) = self.queries_and_gates()?;
        qkv.push(self.rows("self_attn.k_proj", kv_heads * head_dim, keys)?);
        qkv.push(self.rows("self_attn.v_proj", kv_heads * head_dim, keys)?);
        qkv.extend(gates);
        self.one_type("self_attn", &qkv)?;
        let output = vec![self.columns("self_attn.o_proj", heads * head_dim, queries)?];
        let norm = self.norm("input_layernorm", hidden)?;
        Ok(Attention { norm, mixer: Mixer::Heads { qkv, bias, norms }, output })
    }

    /// A gated model stores each head's gate rows after its query rows.
    fn queries_and_gates(&mut self) -> Result<(Vec<Weight>, Vec<Weight>)> {
        let Split { whole, queries, .. } = self.split;
        let (module, size, rows) =
            ("self_attn.q_proj", whole.head_dim, whole.heads * whole.head_dim);
        if !whole.gated {
            return Ok((vec![self.rows(module, rows, queries)?], Vec::new()));
        }
        let mut head = |first: usize| self.rows(module, 2 * rows, &(first..first + size));
        queries.clone().step_by(size).map(|at| Ok((head(2 * at)?, head(2 * at + size)?))).collect()
    }
}
