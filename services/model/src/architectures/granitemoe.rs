//! Granite MoE: fused experts in every layer, and four multipliers.

use super::{Architecture, Blocks, keys};
use crate::checkpoint::settings::Settings;
use crate::network::{Layer, MappedLayer};
use crate::{Config, Result};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    model_type: "granitemoe",
    zero_centred: false,
    config,
    has_experts: |_, _| Ok(true),
    layer,
};

fn config(settings: &Settings) -> Result<Config> {
    let multiplier = |key| settings.positive(key, Some(1.0));
    Ok(Config {
        embedding_scale: multiplier("embedding_multiplier")?,
        residual_scale: multiplier("residual_multiplier")?,
        logit_scale: multiplier("logits_scaling")?.recip(),
        // A softmax over the kept logits equals a softmax over all, normalised after the cut.
        routing: Some(keys::routing(settings, "intermediate_size", true)?),
        ..keys::decoder(settings, Some(multiplier("attention_multiplier")?))?
    })
}

fn layer(blocks: &mut Blocks) -> Result<MappedLayer> {
    // As published, or as transformers 5 holds them.
    let names = if blocks.reader.has(&blocks.path("block_sparse_moe.router.weight")) {
        ["router", "experts.gate_up_proj", "experts.down_proj"]
    } else {
        ["router.layer", "input_linear.weight", "output_linear.weight"]
    };
    let [router, gate_up, down] = names.map(|name| format!("block_sparse_moe.{name}"));
    let feed_forward = blocks.fused_experts(&router, [&gate_up, &down])?;
    Ok(Layer { attention: blocks.attention()?, feed_forward })
}
