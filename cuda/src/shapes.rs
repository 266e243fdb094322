//! Widths, counts and sizes that follow from a model's config, as the kernels see it.

use baton_model::{Config, Recurrent, SCALE_BLOCK};

use crate::descriptor::Longer;
use crate::kernels::constants::{
    OPERAND_ROWS, PAGE_TOKENS, SOLVED_KEY_BYTES, SOLVED_VALUE_BYTES, STATE_BYTES,
};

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
    let choices = token_experts(config) * 8;
    choices.next_multiple_of(16) + operand_bytes(config.hidden, fp8).next_multiple_of(16)
}

/// How many of a layer's experts this rank holds. A shared one is the last.
pub fn local_experts(config: &Config) -> usize {
    config.shard.experts(routed_experts(config)).len() + usize::from(config.shared_inner > 0)
}

/// How many experts a token goes to, likewise.
pub fn token_experts(config: &Config) -> usize {
    config.routing.map_or(0, |routing| routing.top_k) + usize::from(config.shared_inner > 0)
}

/// How many a router picks from.
pub fn routed_experts(config: &Config) -> usize {
    config.routing.map_or(0, |routing| routing.experts)
}

/// A logit for each of those, and the shared expert's gate.
pub fn router_width(config: &Config) -> usize {
    routed_experts(config) + usize::from(config.shared_gated)
}

/// Channels that attention's first projection makes of a token.
pub fn projected_width(config: &Config) -> usize {
    let Config { heads, kv_heads, head_dim, gated, .. } = *config;
    match config.latent {
        Some(latent) if latent.query_rank > 0 => latent.query_rank + head_dim,
        Some(latent) => heads * latent.query_width(config) + head_dim,
        None => ((1 + usize::from(gated)) * heads + 2 * kv_heads) * head_dim,
    }
}

/// Channels that its last one takes.
pub fn attended_width(config: &Config) -> usize {
    config.heads * config.latent.map_or(config.head_dim, |latent| latent.value)
}

/// The most channels that a product outside an MLP takes.
pub fn widest_input(config: &Config) -> usize {
    let recurred = config.recurrent.map_or(0, |shape| shape.value_heads * shape.value_dim);
    let compressed = config.latent.map_or(0, |latent| latent.query_rank);
    config.hidden.max(attended_width(config)).max(compressed).max(recurred)
}

/// The most query rows in a tile of prefill attention, and the keys in one of its stages.
pub fn prefill_tile(config: &Config) -> (usize, usize) {
    if config.head_dim > 128 { (128, 64) } else { (192, 128) }
}

/// The width in memory of a product's rows.
pub fn padded(columns: usize) -> usize {
    columns.next_multiple_of(64)
}

/// Bytes of one page in one layer.
pub fn layer_page_bytes(config: &Config, fp8: bool) -> usize {
    let vectors = if config.latent.is_some() { 1 } else { 2 * config.kv_heads };
    PAGE_TOKENS as usize * vectors * config.head_dim * if fp8 { 1 } else { 2 }
}

/// Bytes of one slot of state in one layer.
pub fn layer_state_bytes(shape: Recurrent) -> usize {
    shape.value_heads * STATE_BYTES
}

/// Bytes that a launch of `solve` may leave for `scan`.
pub fn solved_bytes(shape: Recurrent, batch: Longer) -> usize {
    batch.most_strides()
        * (shape.key_heads * SOLVED_KEY_BYTES + shape.value_heads * SOLVED_VALUE_BYTES)
}
