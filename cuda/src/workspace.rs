//! All the device memory that steps use, sized from the limits and taken once.

use baton_model::{Config, Limits, Result, SCALE_BLOCK};

use crate::descriptor::{Descriptor, PAGE_TOKENS};
use crate::driver::{Buffer, Gpu};
use crate::kernels::MAX_PARTS;

/// Products of more rows than this are not split by depth.
pub const MAX_SPLIT_ROWS: usize = 1024;
/// Bytes between two experts' counters.
pub const COUNTER_BYTES: usize = 128;

/// A buffer's purpose.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Space {
    Descriptor,
    Cache,
    /// Each row's last sampled token.
    Drawn,
    Residual,
    /// The normed stream in bf16, and later what was attended.
    Plain,
    /// The same in FP8.
    Quantised,
    Qkv,
    /// Decode attention's result for each split, and its weight.
    Means,
    Masses,
    RouterLogits,
    Counts,
    Lists,
    /// Between an MLP's two products.
    Inner,
    /// A block's output before it joins the stream: a row for each expert or partial sum.
    Parts,
    Logits,
}

/// Bytes of `elements` activations: bf16, or FP8 followed by their scales.
pub fn operand_bytes(elements: usize, fp8: bool) -> usize {
    if fp8 { elements + elements / SCALE_BLOCK * 4 } else { elements * 2 }
}

/// The width in memory of a product's rows.
pub fn padded(columns: usize) -> usize {
    columns.next_multiple_of(64)
}

/// Bytes of one page in one layer.
pub fn layer_page_bytes(config: &Config) -> usize {
    2 * PAGE_TOKENS as usize * config.kv_heads * config.head_dim * 2
}

/// The size of each space, in the order of [`Space`]. `inner_bytes` is what a token needs of
/// [`Space::Inner`] in the widest layer.
pub fn plan(
    config: &Config,
    limits: &Limits,
    descriptor: &Descriptor,
    inner_bytes: usize,
) -> Vec<usize> {
    // A graph is planned for a round number of tokens.
    let tokens = crate::program::bucket(limits.step_tokens as usize);
    let reads = crate::program::bucket(limits.step_reads as usize);
    let splits = descriptor.max_splits(crate::program::bucket(limits.rows as usize));
    let (experts, top_k) =
        config.routing.map_or((0, 1), |routing| (routing.experts, routing.top_k));
    let split_rows = tokens.max(tokens.min(MAX_SPLIT_ROWS) * MAX_PARTS);
    let queries = config.heads * config.head_dim;
    let widest = tokens.max(reads) * queries.max(config.hidden);
    vec![
        descriptor.max_bytes(limits),
        config.layers * limits.pages as usize * layer_page_bytes(config),
        limits.rows as usize * 4,
        tokens * config.hidden * 4,
        operand_bytes(widest, false),
        operand_bytes(widest, true),
        tokens * (queries + 2 * config.kv_heads * config.head_dim) * 2,
        splits * queries * 4,
        splits * config.heads * 4,
        split_rows * padded(experts) * 4,
        experts * COUNTER_BYTES,
        experts * tokens * 8,
        tokens * inner_bytes,
        split_rows.max(tokens * top_k) * config.hidden * 2,
        reads * padded(config.vocab) * 4,
    ]
}

#[derive(Default)]
pub struct Workspace(Vec<Buffer>);

impl Workspace {
    pub fn new(gpu: &Gpu, plan: &[usize]) -> Result<Self> {
        plan.iter().map(|&bytes| Buffer::new(gpu, bytes)).collect::<Result<_>>().map(Self)
    }

    pub fn get(&self, space: Space) -> &Buffer {
        &self.0[space as usize]
    }
}
