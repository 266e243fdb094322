//! All the device memory that steps use, sized from the limits and taken once.

use std::sync::Arc;

use baton_model::{Config, Limits, Parallelism, Result};

use crate::descriptor::{Descriptor, Longer, bucket};
use crate::driver::{Buffer, Gpu};
use crate::kernels::constants::{BATCH_CHUNKS, COUNTER_BYTES, MAX_PARTS, OPERAND_ROWS};
use crate::shapes::{
    inner_elements, layer_page_bytes, layer_state_bytes, local_experts, operand_bytes, padded,
    projected_width, routed_experts, router_width, solved_bytes, token_experts, widest_input,
};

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
    /// Recurrent state, laid out like the cache with slots for pages.
    States,
    /// Each row's last sampled token.
    Drawn,
    Residual,
    /// The normed stream in bf16, and later what was attended.
    Plain,
    /// The same in FP8.
    Quantised,
    Qkv,
    /// A latent model's queries once expanded, and once carried into the compressed space.
    Queries,
    Heads,
    /// A recurrent layer's projected gates, and its strides between `solve` and `scan`.
    Gates,
    Solved,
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
    /// For each layer and expert, the tokens that this rank has routed to it.
    Load,
    Lists,
    /// The counters by which products deal their tiles.
    TilesTaken,
    /// Between an MLP's two products.
    Inner,
    /// A block's output before it joins the stream: a row for each expert or partial sum.
    Parts,
    Logits,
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
    let Config { hidden, heads, head_dim, shard, latent, .. } = *config;
    let senders = if shard.parallelism == Parallelism::Data { shard.ranks as usize } else { 1 };
    let (arrivals, experts, pages) =
        (senders * tokens, local_experts(config), limits.pages as usize);
    let (top_k, inner) = (token_experts(config), config.routing.map_or(0, |to| to.inner));
    let inner = inner_elements(arrivals, top_k, experts, inner).max(inner_elements(
        tokens,
        1,
        0,
        config.dense_inner,
    ));
    let split_rows = tokens.max(tokens.min(MAX_SPLIT_ROWS) * MAX_PARTS);
    let widest = tokens.max(reads).next_multiple_of(OPERAND_ROWS) * widest_input(config);
    let [queries, latent_heads] =
        latent.map_or([0; 2], |latent| [latent.query_width(config), head_dim]);
    let (results, result_bytes) = match latent {
        Some(latent) => (descriptor.max_run_results(), latent.rank * 2),
        None => (descriptor.max_results(rows) * heads, head_dim * 4),
    };
    let batch = Longer { chunks: rows.min(BATCH_CHUNKS), tokens, longest: tokens };
    let [slot, recurring, gates, solved] = config.recurrent.map_or([0; 4], |shape| {
        [
            shape.layers * layer_state_bytes(shape),
            shape.key_heads * shape.group_width(),
            padded(2 * shape.value_heads),
            solved_bytes(shape, batch),
        ]
    });
    let sizes = [
        (Space::Descriptor, descriptor.max_bytes(limits)),
        (Space::Cache, config.layers * pages * layer_page_bytes(config, fp8_cache) + 4),
        (Space::WideCache, usize::from(fp8_cache) * pages * layer_page_bytes(config, false)),
        (Space::States, (limits.rows + limits.snapshots) as usize * slot + 4),
        (Space::Drawn, rows * 4),
        (Space::Residual, tokens * hidden * 4),
        (Space::Plain, operand_bytes(widest, false)),
        (Space::Quantised, operand_bytes(widest, true)),
        (Space::Qkv, tokens * projected_width(config).max(recurring) * 2),
        (Space::Queries, tokens * heads * queries * 2),
        (Space::Heads, tokens * heads * latent_heads * 2),
        (Space::Gates, tokens * gates * 4),
        (Space::Solved, solved),
        (Space::Means, results * result_bytes),
        (Space::Masses, results * 4),
        (Space::RouterLogits, split_rows * padded(router_width(config)) * 4),
        (Space::Targets, tokens * 4),
        (
            Space::Gathered,
            usize::from(senders > 1) * arrivals.next_multiple_of(OPERAND_ROWS) * hidden * 2,
        ),
        (Space::SlotsHere, arrivals * 4),
        (Space::Counts, experts * COUNTER_BYTES),
        (Space::Load, config.expert_layers * routed_experts(config) * COUNTER_BYTES),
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
        let lent = [Space::Cache, Space::States].map(|space| space as usize);
        let allocate = |(index, &bytes)| {
            let new = if lent.contains(&index) { Buffer::to_share } else { Buffer::new };
            new(gpu, bytes).map(Arc::new)
        };
        let workspace = Self(plan.iter().enumerate().map(allocate).collect::<Result<_>>()?);
        workspace.get(Space::TilesTaken).fill(0)?;
        Ok(workspace)
    }

    pub fn get(&self, space: Space) -> &Arc<Buffer> {
        &self.0[space as usize]
    }
}
