//! Mixtral: Llama's attention, and experts in every layer.

use serde_json::json;

use super::{Architecture, Blocks, keys};
use crate::checkpoint::settings::Settings;
use crate::network::{Layer, MappedLayer};
use crate::{Config, Result};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    model_type: "mixtral",
    zero_centred: false,
    config,
    has_experts: |_, _| Ok(true),
    layer,
};

fn config(settings: &Settings) -> Result<Config> {
    let defaults = [
        ("rope_theta", json!(1e6)),
        ("rms_norm_eps", json!(1e-5)),
        ("num_key_value_heads", json!(8)),
    ];
    Ok(Config {
        routing: Some(keys::routing(settings, "intermediate_size", true)?),
        ..keys::decoder(&settings.or(defaults), None)?
    })
}

fn layer(blocks: &mut Blocks) -> Result<MappedLayer> {
    let feed_forward = blocks.experts("block_sparse_moe", ["w1", "w3", "w2"])?;
    Ok(Layer { attention: blocks.attention()?, feed_forward })
}
