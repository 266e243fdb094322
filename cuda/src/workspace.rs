//! All the device memory that steps use, sized from the limits and taken once.

use std::sync::Arc;

use baton_model::{Config, Limits, Parallelism, Result, SCALE_BLOCK};

use crate::descriptor::{Descriptor, bucket};
use crate::driver::{Buffer, Gpu};
use crate::kernels::constants::{COUNTER_BYTES, MAX_PARTS, OPERAND_ROWS, PAGE_TOKENS};

/// Products of more rows than this are not split by depth.
pub const MAX_SPLIT_ROWS: usize = 4096;
/// Launches in a row that each have a counter of their own, far more than can overlap.
pub const TILE_COUNTERS: usize = 64;

/// A buffer's purpose.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Space {
    Descriptor,
    /// Layer by layer, and then a word for peers to probe.
    Cache,
    /// One layer of an FP8 cache in bf16, for prefill.
    WideCache,
    /// Each row's last sampled token.
    Drawn,
    Residual,
    /// The normed stream in bf16, and later what was attended.
    Plain,
    /// The same in FP8.
    Quantised,
    Qkv,
    /// Attention's result for each split, and its weight.
    Means,
    Masses,
    RouterLogits,
    /// For each token, the ranks that it was sent to.
    Targets,
    /// The tokens of all ranks that came to this one's experts.
    Gathered,
    /// For each token at this rank's experts, the slots that they fill.
    SlotsHere,
    Counts,
    Lists,
    /// The counters by which products deal their tiles.
    TilesTaken,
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

/// Bytes of a token on its way to another rank's experts, as `kernels/exchange.cu` packs it.
pub fn parcel_bytes(config: &Config, fp8: bool) -> usize {
    let choices = config.routing.map_or(0, |routing| routing.top_k * 8);
    choices.next_multiple_of(16) + operand_bytes(config.hidden, fp8).next_multiple_of(16)
}

/// How many of a layer's experts this rank holds.
pub fn local_experts(config: &Config) -> usize {
    config.shard.experts(config.routing.map_or(0, |routing| routing.experts)).len()
}

/// The width in memory of a product's rows.
pub fn padded(columns: usize) -> usize {
    columns.next_multiple_of(64)
}

/// Bytes of one page in one layer.
pub fn layer_page_bytes(config: &Config, fp8: bool) -> usize {
    2 * PAGE_TOKENS as usize * config.kv_heads * config.head_dim * if fp8 { 1 } else { 2 }
}

/// The size of each space, in the order of [`Space`]. There is room for every token of every rank
/// to come to this one's experts.
pub fn plan(
    config: &Config,
    fp8_cache: bool,
    limits: &Limits,
    descriptor: &Descriptor,
) -> Vec<usize> {
    // A graph is planned for a round number of tokens.
    let [tokens, reads, rows] =
        [limits.step_tokens, limits.step_reads, limits.rows].map(|count| bucket(count as usize));
    let Config { hidden, heads, kv_heads, head_dim, shard, .. } = *config;
    let senders = if shard.parallelism == Parallelism::Data { shard.ranks as usize } else { 1 };
    let (arrivals, experts, pages) =
        (senders * tokens, local_experts(config), limits.pages as usize);
    let (routed, top_k, inner) =
        config.routing.map_or((0, 0, 0), |to| (to.experts, to.top_k, to.inner));
    let inner = inner_elements(arrivals, top_k, experts, inner).max(inner_elements(
        tokens,
        1,
        0,
        config.dense_inner,
    ));
    let split_rows = tokens.max(tokens.min(MAX_SPLIT_ROWS) * MAX_PARTS);
    let widest = tokens.max(reads).next_multiple_of(OPERAND_ROWS) * hidden.max(heads * head_dim);
    let sizes = [
        (Space::Descriptor, descriptor.max_bytes(limits)),
        (Space::Cache, config.layers * pages * layer_page_bytes(config, fp8_cache) + 4),
        (Space::WideCache, usize::from(fp8_cache) * pages * layer_page_bytes(config, false)),
        (Space::Drawn, rows * 4),
        (Space::Residual, tokens * hidden * 4),
        (Space::Plain, operand_bytes(widest, false)),
        (Space::Quantised, operand_bytes(widest, true)),
        (Space::Qkv, tokens * (heads + 2 * kv_heads) * head_dim * 2),
        (Space::Means, descriptor.max_results(rows) * heads * head_dim * 4),
        (Space::Masses, descriptor.max_results(rows) * heads * 4),
        (Space::RouterLogits, split_rows * padded(routed) * 4),
        (Space::Targets, tokens * 4),
        (
            Space::Gathered,
            usize::from(senders > 1) * arrivals.next_multiple_of(OPERAND_ROWS) * hidden * 2,
        ),
        (Space::SlotsHere, arrivals * 4),
        (Space::Counts, experts * COUNTER_BYTES),
        (Space::Lists, experts * arrivals * 8),
        (Space::TilesTaken, TILE_COUNTERS * 4),
        (Space::Inner, operand_bytes(inner, false)),
        (Space::Parts, split_rows.max(arrivals * top_k) * hidden * 2),
        (Space::Logits, reads * padded(config.vocab) * 4),
    ];
    debug_assert!(sizes.iter().enumerate().all(|(index, (space, _))| index == *space as usize));
    sizes.map(|(_, bytes)| bytes).into()
}

#[derive(Default)]
pub struct Workspace(Vec<Arc<Buffer>>);

impl Workspace {
    pub fn new(gpu: &Gpu, plan: &[usize]) -> Result<Self> {
        let workspace = Self(
            plan.iter()
                .map(|&bytes| Buffer::new(gpu, bytes).map(Arc::new))
                .collect::<Result<_>>()?,
        );
        workspace.get(Space::TilesTaken).fill(0)?;
        Ok(workspace)
    }

    pub fn get(&self, space: Space) -> &Arc<Buffer> {
        &self.0[space as usize]
    }
}
