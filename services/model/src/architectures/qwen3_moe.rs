//! Qwen3-MoE: Qwen3 with experts in some or all of its layers.

use super::blocks::PROJECTIONS;
use super::{Architecture, Blocks, keys};
use crate::checkpoint::settings::Settings;
use crate::network::{Layer, MappedLayer};
use crate::{Config, Result, Routing};

pub(super) const ARCHITECTURE: Architecture =
    Architecture { model_type: "qwen3_moe", zero_centred: false, config, has_experts, layer };

fn config(settings: &Settings) -> Result<Config> {
    let config = keys::decoder(settings, None)?;
    Ok(Config { routing: routing(settings, config.layers)?, ..config })
}

/// Present if any of so many layers has experts.
pub(super) fn routing(settings: &Settings, layers: usize) -> Result<Option<Routing>> {
    for index in 0..layers {
        if has_experts(settings, index)? {
            let normalize = settings.get("norm_topk_prob")?.unwrap_or(false);
            return keys::routing(settings, "moe_intermediate_size", normalize).map(Some);
        }
    }
    Ok(None)
}

fn layer(blocks: &mut Blocks) -> Result<MappedLayer> {
    let feed_forward = if has_experts(blocks.settings, blocks.index)? {
        blocks.experts("mlp", PROJECTIONS)?
    } else {
        blocks.dense()?
    };
    Ok(Layer { attention: blocks.normed_attention(1.0)?, feed_forward })
}

pub(super) fn has_experts(settings: &Settings, layer: usize) -> Result<bool> {
    let dense: Vec<usize> = settings.get("mlp_only_layers")?.unwrap_or_default();
    let step = settings.size_or("decoder_sparse_step", 1)?;
    Ok(!dense.contains(&layer) && (layer + 1).is_multiple_of(step))
}
