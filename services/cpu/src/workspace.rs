//! The sizes of a pass's buffers. They follow from the limits, and cover the worst routing: every
//! token of every rank's fullest step at this rank's experts.

use baton_model::{Config, Limits, Parallelism};

use crate::attention::Attention;
use crate::batch::Batch;
use crate::kernels::attend::{MAX_QUERIES, score_stride};
use crate::product::{Inputs, Products};

/// In floats.
pub struct Workspace {
    pub stream: usize,
    pub inputs: usize,
    pub products: usize,
    pub exchanged: usize,
}

impl Workspace {
    pub fn plan(config: &Config, limits: &Limits) -> Self {
        let &Config { shard, vocab, hidden, heads, kv_heads, head_dim, dense_inner, .. } = config;
        let (experts, top_k, inner) =
            config.routing.map_or((0, 0, 0), |to| (to.experts, to.top_k, to.inner));
        let (tokens, reads) = (limits.step_tokens as usize, limits.step_reads as usize);
        let (arriving, exchanged) = match (shard.parallelism, shard.ranks as usize) {
            (_, 1) => (tokens, 0),
            (Parallelism::Data, ranks) => (ranks * tokens, ranks.max(top_k) * tokens),
            (Parallelism::Tensor, _) => (tokens, tokens),
        };
        let (visits, read, out) = (arriving * top_k, Inputs::stride, Products::stride);
        let qkv = out(heads * head_dim) + 2 * out(kv_heads * head_dim);
        let widest = qkv.max(2 * out(dense_inner)).max(out(hidden)).max(out(experts));
        Self {
            stream: tokens * hidden,
            inputs: (tokens * read(dense_inner.max(heads * head_dim)))
                .max(arriving * read(hidden))
                .max(visits * read(inner)),
            products: (tokens * widest)
                .max(visits * out(hidden).max(2 * out(inner)))
                .max(reads * out(vocab)),
            exchanged: exchanged * hidden,
        }
    }

    /// All that a pass takes, with each thread's scratch for scores and for sampling.
    pub fn bytes(config: &Config, limits: &Limits, threads: usize) -> usize {
        let Self { stream, inputs, products, exchanged } = Self::plan(config, limits);
        let attention = limits.step_tokens as usize * Attention::token_floats(config);
        let scratch = MAX_QUERIES * score_stride(limits.context as usize) + 3 * config.vocab;
        let floats = stream + inputs + products + exchanged + attention + threads * scratch;
        floats * size_of::<f32>() + Batch::bytes(limits)
    }
}
