//! All the device memory that steps use, sized from the limits and taken once.

use baton_model::{Config, Limits, Result, SCALE_BLOCK};

use crate::descriptor::{Descriptor, PAGE_TOKENS};
use crate::driver::{Buffer, Gpu};
use crate::kernels::MAX_PARTS;

/// Products of more rows than this are not split by depth.
pub const MAX_SPLIT_ROWS: usize = 4096;
/// Rows in a tile of activations.
pub const OPERAND_ROWS: usize = 128;
/// Launches in a row that each have a counter of their own, far more than can overlap.
pub const TILE_COUNTERS: usize = 64;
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
    /// The counters by which products deal their tiles.
    TilesTaken,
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

/// Activations between the two products of an MLP. Each expert's rows start a tile.
pub fn inner_elements(tokens: usize, top_k: usize, experts: usize, width: usize) -> usize {
    ((tokens * top_k).div_ceil(OPERAND_ROWS) + experts) * OPERAND_ROWS * width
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
    inner: [usize; 2],
) -> Vec<usize> {
    // A graph is planned for a round number of tokens.
    let tokens = crate::program::bucket(limits.step_tokens as usize);
    let reads = crate::program::bucket(limits.step_reads as usize);
    let splits = descriptor.max_splits(crate::program::bucket(limits.rows as usize));
    let (experts, top_k) =
        config.routing.map_or((0, 1), |routing| (routing.experts, routing.top_k));
    let split_rows = tokens.max(tokens.min(MAX_SPLIT_ROWS) * MAX_PARTS);
    let queries = config.heads * config.head_dim;
    let widest = tokens.max(reads).next_multiple_of(OPERAND_ROWS) * queries.max(config.hidden);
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
        TILE_COUNTERS * 4,
        experts * tokens * 8,
        operand_bytes(
            inner_elements(tokens, top_k, experts, inner[1])
                .max(inner_elements(tokens, 1, 0, inner[0])),
            false,
        ),
        split_rows.max(tokens * top_k) * config.hidden * 2,
        reads * padded(config.vocab) * 4,
    ]
}

#[derive(Default)]
pub struct Workspace(Vec<Buffer>);

impl Workspace {
    pub fn new(gpu: &Gpu, plan: &[usize]) -> Result<Self> {
        let buffers = plan.iter().enumerate().map(|(space, &bytes)| {
            match space == Space::TilesTaken as usize {
                true => Buffer::from_slice(gpu, &[0u32; TILE_COUNTERS]),
                false => Buffer::new(gpu, bytes),
            }
        });
        buffers.collect::<Result<_>>().map(Self)
    }

    pub fn get(&self, space: Space) -> &Buffer {
        &self.0[space as usize]
    }
}
