//! A model's shapes and constants, in one spelling for every architecture.

use crate::{Parallelism, Shard};

/// What one rank's back end needs to know before it sees a weight.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// The rank whose view this is.
    pub shard: Shard,
    /// Rows of the embedding and of the head.
    pub vocab: usize,
    /// Width of the residual stream.
    pub hidden: usize,
    /// Layers, each with a KV cache of its own.
    pub layers: usize,
    /// This rank's query heads.
    pub heads: usize,
    /// This rank's key and value heads. Divides `heads`.
    pub kv_heads: usize,
    /// The first of them, numbered as in the whole model.
    pub first_kv_head: usize,
    /// Channels in a head.
    pub head_dim: usize,
    /// This rank's inner channels of a dense MLP. Zero if every layer has experts.
    pub dense_inner: usize,
    /// The longest sequence that the model was trained for.
    pub max_context: usize,
    /// Added to the mean square in every RMS norm.
    pub norm_eps: f32,
    /// Radians a position for each pair of channels `(i, i + head_dim / 2)`.
    pub rotary_frequencies: Vec<f32>,
    /// Multiplies `q · k`.
    pub attention_scale: f32,
    /// Multiplies a token's embedding.
    pub embedding_scale: f32,
    /// Multiplies each block's output before it joins the residual stream.
    pub residual_scale: f32,
    /// Multiplies the head's output.
    pub logit_scale: f32,
    /// Present if any layer has experts.
    pub routing: Option<Routing>,
}

impl Config {
    /// The operations of one token's linear layers, over those of attending to one key.
    pub fn keys_per_token(&self) -> u32 {
        let sharers = match self.shard.parallelism {
            Parallelism::Data => 1,
            Parallelism::Tensor => self.shard.ranks as usize,
        };
        let inner = self.routing.map_or(self.dense_inner, |to| to.top_k * to.inner / sharers);
        let attention = 2 * (self.heads + self.kv_heads) * self.head_dim;
        let linear = 2 * self.hidden * (attention + 3 * inner);
        linear.div_ceil(4 * self.heads * self.head_dim) as u32
    }
}

/// A softmax over the router's logits, of which the largest are kept. Ties go to the lower expert.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Routing {
    /// Experts in a layer, on all ranks together.
    pub experts: usize,
    /// Experts that each token goes to.
    pub top_k: usize,
    /// Inner channels of an expert.
    pub inner: usize,
    /// Whether the kept weights are scaled to sum to one.
    pub normalize: bool,
}
