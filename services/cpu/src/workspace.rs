//! The sizes of a pass's buffers. They follow from the limits, and cover the worst routing: every
//! token of every rank's fullest step at this rank's experts.

use baton_model::{Config, Latent, Limits, Parallelism};

use crate::attention::Attention;
use crate::batch::Batch;
use crate::kernels::attend::{MAX_QUERIES, score_stride};
use crate::latent::held_width;
use crate::product::{Inputs, Products};
use crate::recurrence::Recurrence;

/// In floats.
pub struct Workspace {
    pub stream: usize,
    pub inputs: usize,
    pub products: usize,
    pub exchanged: usize,
    pub held: usize,
    /// The most input rows that are picked in order.
    pub rows: usize,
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
        // What one token's attention reads and writes in a product, holds, and takes in rows.
        let (attention_in, attention_out, held, rows) = match config.latent {
            None => {
                let queries =
                    if config.gated { 2 * heads * out(head_dim) } else { out(heads * head_dim) };
                let [gates, projected, results] = recurrent_floats(config);
                let writes =
                    (queries + 2 * out(kv_heads * head_dim)).max(out(gates.max(projected)));
                (read((heads * head_dim).max(results)), writes, 0, 1)
            }
            Some(latent @ Latent { query_rank, rank, plain, value, .. }) => {
                let held = held_width(config, latent);
                let reads = (heads * read(rank.max(plain).max(value))).max(read(query_rank));
                let writes =
                    (heads * out(rank.max(value))).max(out(held - head_dim) + out(head_dim));
                (reads, writes, held, heads)
            }
        };
        let whole_inner = dense_inner.max(config.shared_inner);
        let widest = attention_out.max(2 * out(whole_inner)).max(out(hidden)).max(out(experts + 1));
        Self {
            stream: tokens * hidden,
            inputs: (tokens * read(whole_inner).max(attention_in))
                .max(arriving * read(hidden))
                .max(visits * read(inner)),
            products: (tokens * widest)
                .max(visits * out(hidden).max(2 * out(inner)))
                .max(reads * out(vocab)),
            exchanged: exchanged * hidden,
            held: tokens * held.max(if config.shared_inner > 0 { hidden } else { 0 }),
            rows: tokens * rows,
        }
    }

    /// All that a pass takes, with each thread's scratch for scores and for sampling.
    pub fn bytes(config: &Config, limits: &Limits, threads: usize) -> usize {
        let Self { stream, inputs, products, exchanged, held, rows } = Self::plan(config, limits);
        let attention = limits.step_tokens as usize
            * (Attention::token_floats(config) + recurrent_floats(config).iter().sum::<usize>());
        let scratch = MAX_QUERIES * score_stride(limits.context as usize) + 4 * config.vocab;
        let floats =
            stream + inputs + products + exchanged + held + rows + attention + threads * scratch;
        floats * size_of::<f32>() + Batch::bytes(limits)
    }
}

fn recurrent_floats(config: &Config) -> [usize; 3] {
    config.recurrent.map(Recurrence::token_floats).unwrap_or_default()
}
