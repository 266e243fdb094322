//! The parts of which layers are made, each of which finds its own tensors.

use crate::checkpoint::Reader;
use crate::checkpoint::settings::Settings;
use crate::network::{Attention, FeedForward};
use crate::{Config, Error, HeadNorms, MlpWeights, Result, Weight};

type MappedFeedForward = FeedForward<Vec<f32>, Vec<Weight>, Vec<MlpWeights>>;

/// Builds the blocks of one layer. Modules are named from `model.layers.N`.
pub(super) struct Blocks<'a, 'c> {
    pub settings: &'a Settings,
    pub config: &'a Config,
    pub index: usize,
    pub reader: &'a mut Reader<'c>,
}

impl Blocks<'_, '_> {
    /// Grouped-query attention.
    pub fn attention(&mut self) -> Result<Attention<Vec<f32>, Vec<Weight>>> {
        let &Config { hidden, heads, kv_heads, head_dim, .. } = self.config;
        let qkv = vec![
            self.linear("self_attn.q_proj", heads * head_dim, hidden)?,
            self.linear("self_attn.k_proj", kv_heads * head_dim, hidden)?,
            self.linear("self_attn.v_proj", kv_heads * head_dim, hidden)?,
        ];
        self.one_type("self_attn", &qkv)?;
        let output = vec![self.linear("self_attn.o_proj", hidden, heads * head_dim)?];
        Ok(Attention { norm: self.vector("input_layernorm", hidden)?, qkv, heads: None, output })
    }

    /// Attention that norms each query and key head.
    pub fn normed_attention(&mut self) -> Result<Attention<Vec<f32>, Vec<Weight>>> {
        let query = self.vector("self_attn.q_norm", self.config.head_dim)?;
        let key = self.vector("self_attn.k_norm", self.config.head_dim)?;
        Ok(Attention { heads: Some(HeadNorms { query, key }), ..self.attention()? })
    }

    /// One MLP for every token.
    pub fn dense(&mut self) -> Result<MappedFeedForward> {
        let mlp = self.mlp("mlp", self.settings.size("intermediate_size")?)?;
        self.feed_forward(None, vec![mlp])
    }

    /// Experts stored as three tensors each, at `module.0`, `module.1` and so on.
    pub fn experts(
        &mut self,
        router: &str,
        module: &str,
        inner: usize,
    ) -> Result<MappedFeedForward> {
        let experts = (0..self.expert_count())
            .map(|expert| self.mlp(&format!("{module}.{expert}"), inner))
            .collect::<Result<_>>()?;
        self.feed_forward(Some(router), experts)
    }

    /// Experts stored as two tensors in all. In the first, an expert's gate rows precede its up rows.
    pub fn fused_experts(
        &mut self,
        router: &str,
        [gate_up, down]: [&str; 2],
        inner: usize,
    ) -> Result<MappedFeedForward> {
        let (count, hidden) = (self.expert_count(), self.config.hidden);
        let halves =
            self.reader.bf16_stack(&self.path(gate_up), &[count, 2 * inner, hidden], inner)?;
        let downs = self.reader.bf16_stack(&self.path(down), &[count, hidden, inner], hidden)?;
        let experts = (halves.as_chunks().0.iter().cloned().zip(downs))
            .map(|([gate, up], down)| MlpWeights { gate, up, down })
            .collect();
        self.feed_forward(Some(router), experts)
    }

    fn feed_forward(
        &mut self,
        router: Option<&str>,
        mlps: Vec<MlpWeights>,
    ) -> Result<MappedFeedForward> {
        let (count, hidden) = (mlps.len(), self.config.hidden);
        self.one_type("mlp", mlps.iter().flat_map(MlpWeights::weights))?;
        let router = router.map(|name| self.reader.bf16(&self.path(name), count, hidden));
        let router = router.transpose()?.map(|router| vec![router]);
        Ok(FeedForward { norm: self.vector("post_attention_layernorm", hidden)?, router, mlps })
    }

    fn mlp(&mut self, module: &str, inner: usize) -> Result<MlpWeights> {
        let hidden = self.config.hidden;
        Ok(MlpWeights {
            gate: self.linear(&format!("{module}.gate_proj"), inner, hidden)?,
            up: self.linear(&format!("{module}.up_proj"), inner, hidden)?,
            down: self.linear(&format!("{module}.down_proj"), hidden, inner)?,
        })
    }

    /// A back end takes weights that it multiplies together in one type.
    fn one_type<'w>(&self, module: &str, all: impl IntoIterator<Item = &'w Weight>) -> Result<()> {
        let mut dtypes = all.into_iter().map(|weight| weight.values.dtype);
        let first = dtypes.next();
        if dtypes.all(|dtype| Some(dtype) == first) {
            return Ok(());
        }
        let module = self.path(module);
        Err(Error::Checkpoint(format!("`{module}` mixes bf16 and FP8, which is not supported")))
    }

    fn expert_count(&self) -> usize {
        self.config.routing.map_or(0, |routing| routing.experts)
    }

    fn linear(&mut self, module: &str, rows: usize, cols: usize) -> Result<Weight> {
        self.reader.linear(&self.path(module), rows, cols)
    }

    fn vector(&mut self, module: &str, len: usize) -> Result<Vec<f32>> {
        self.reader.vector(&self.path(module), len)
    }

    fn path(&self, module: &str) -> String {
        format!("model.layers.{}.{module}", self.index)
    }
}
