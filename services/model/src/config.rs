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
    /// Radians a position for each pair of channels `(i, i + head_dim / 2)`, or of [`Latent`].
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
    /// Present if experts are picked by [`Backend::route_in_groups`](crate::Backend).
    pub expert_groups: Option<ExpertGroups>,
    /// Inner channels of the expert that every token takes. Zero if there is none.
    pub shared_inner: usize,
    /// Present if keys and values are cached compressed, as the one KV head.
    pub latent: Option<Latent>,
}

impl Config {
    /// The operations of one token's linear layers, over those of attending to one key.
    pub fn keys_per_token(&self) -> u32 {
        let sharers = match self.shard.parallelism {
            Parallelism::Data => 1,
            Parallelism::Tensor => self.shard.ranks as usize,
        };
        let inner = self.routing.map_or(self.dense_inner, |to| to.top_k * to.inner / sharers);
        let attention: usize = self.attention_shapes().iter().map(|[rows, cols]| rows * cols).sum();
        let linear = 2 * (attention + 3 * self.hidden * (inner + self.shared_inner));
        linear.div_ceil(4 * self.heads * self.head_dim) as u32
    }

    /// Rows and columns of the matrices in this rank's part of a layer's attention.
    pub(crate) fn attention_shapes(&self) -> Vec<[usize; 2]> {
        let &Self { hidden, heads, kv_heads, head_dim, .. } = self;
        let Some(latent @ Latent { query_rank, rank, plain, value, .. }) = self.latent else {
            return [heads, kv_heads, kv_heads, heads].map(|n| [n * head_dim, hidden]).into();
        };
        vec![
            [query_rank, hidden],
            [heads * latent.query_width(self), if query_rank == 0 { hidden } else { query_rank }],
            [head_dim, hidden],
            [heads * (plain + value), rank],
            [hidden, heads * value],
        ]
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

/// Routing by a sigmoid of each logit. A bias is added for picking but not for weighing, and experts
/// come only from the groups whose best two score most.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExpertGroups {
    /// Equal runs of experts.
    pub count: usize,
    /// Groups that a token may pick from.
    pub kept: usize,
    /// Multiplies the picked experts' weights.
    pub scale: f32,
}

/// Latent attention. A cached head is `rank` channels that serve as key and as value, and then the
/// key's rotary channels, which turn in neighbouring pairs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Latent {
    /// Channels of a compressed query. Zero if queries are not compressed.
    pub query_rank: usize,
    /// Channels of the compressed keys and values.
    pub rank: usize,
    /// A query head's channels that do not turn.
    pub plain: usize,
    /// Channels of a head's expanded value.
    pub value: usize,
    /// Multiplies the rotary channels of queries and keys.
    pub rotary_gain: f32,
}

impl Latent {
    /// A query head's channels: the plain ones, and then the rotary ones.
    pub fn query_width(self, config: &Config) -> usize {
        self.plain + config.head_dim - self.rank
    }
}
