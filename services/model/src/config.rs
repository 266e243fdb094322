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
    /// Layers that attend, each with a KV cache of its own.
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
    /// Radians a position for each of `n` pairs of channels `(i, i + n)`, or for those of
    /// [`Latent`]. Any further channels do not turn.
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
    /// The layers that have them.
    pub expert_layers: usize,
    /// Present if experts are picked in groups.
    pub expert_groups: Option<ExpertGroups>,
    /// Inner channels of the expert that every token takes. Zero if there is none.
    pub shared_inner: usize,
    /// Whether the router has one more row, last, whose sigmoid weighs that expert.
    pub shared_gated: bool,
    /// Present if keys and values are cached compressed, as the one KV head.
    pub latent: Option<Latent>,
    /// Whether a gate for each query channel is projected after the values. Its sigmoid multiplies
    /// what was attended.
    pub gated: bool,
    /// Present if some layers keep a state in place of a KV cache.
    pub recurrent: Option<Recurrent>,
}

impl Config {
    /// Those that attend and those that recur.
    pub fn all_layers(&self) -> usize {
        self.layers + self.recurrent.map_or(0, |recurrent| recurrent.layers)
    }

    /// The operations of one token's linear layers, over those of attending to one key.
    pub fn keys_per_token(&self) -> u32 {
        let sharers = match self.shard.parallelism {
            Parallelism::Data => 1,
            Parallelism::Tensor => self.shard.ranks as usize,
        };
        let inner = self.routing.map_or(self.dense_inner, |to| to.top_k * to.inner / sharers);
        let mixers = self.mixer_size(|[rows, cols]| rows * cols);
        let mlps = self.all_layers() * 3 * self.hidden * (inner + self.shared_inner);
        (mixers + mlps).div_ceil(2 * self.layers * self.heads * self.head_dim) as u32
    }

    /// The sum of `size` over the rows and columns of this rank's matrices that attend or recur, in
    /// all layers, but for those that are never quantised.
    pub(crate) fn mixer_size(&self, size: impl Fn([usize; 2]) -> usize) -> usize {
        let recurrent = self.recurrent.map_or(0, |part| {
            let widths = [part.key_heads * part.group_width(), part.value_heads * part.value_dim];
            part.layers * widths.map(|rows| size([rows, self.hidden])).iter().sum::<usize>()
        });
        recurrent + self.layers * self.attention_shapes().into_iter().map(size).sum::<usize>()
    }

    fn attention_shapes(&self) -> Vec<[usize; 2]> {
        let &Self { hidden, heads, kv_heads, head_dim, .. } = self;
        let Some(latent @ Latent { query_rank, rank, plain, value, .. }) = self.latent else {
            let gates = if self.gated { heads } else { 0 };
            return [heads, kv_heads, kv_heads, gates, heads]
                .map(|n| [n * head_dim, hidden])
                .into();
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

/// This rank's part of the Gated DeltaNet layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recurrent {
    /// How many layers there are.
    pub layers: usize,
    /// Query and key heads.
    pub key_heads: usize,
    /// The first of them, numbered as in the whole model.
    pub first_key_head: usize,
    /// Value heads, of which each key head serves an equal run. Each has a matrix of state.
    pub value_heads: usize,
    /// Channels in a query or key head.
    pub key_dim: usize,
    /// Channels in a value head.
    pub value_dim: usize,
    /// Tokens that the convolution covers.
    pub taps: usize,
}

impl Recurrent {
    /// Value heads to a key head.
    pub fn group(self) -> usize {
        self.value_heads / self.key_heads
    }

    /// Rows of [`DeltaWeights::projection`](crate::DeltaWeights) for each key head.
    pub fn group_width(self) -> usize {
        2 * (self.key_dim + self.group() * self.value_dim)
    }
}
