//! Qwen3-Next: Gated DeltaNet in most layers and gated attention in the rest, and a gated shared
//! expert beside the routed ones.

use super::blocks::PROJECTIONS;
use super::qwen3_moe::{has_experts, routing};
use super::rotary::Rotary;
use super::{Architecture, Blocks, keys};
use crate::checkpoint::settings::{MAX_SIZE, Settings, invalid};
use crate::network::{Layer, MappedLayer};
use crate::{Config, Recurrent, Result};

pub(super) const ARCHITECTURE: Architecture =
    Architecture { model_type: "qwen3_next", zero_centred: true, config, has_experts, layer };

/// The longest convolution. Published models have four taps.
const MAX_TAPS: usize = 64;

fn with_defaults(settings: &Settings) -> Settings {
    settings.or([
        ("head_dim", 256.into()),
        ("num_key_value_heads", 2.into()),
        ("partial_rotary_factor", 0.25.into()),
        ("norm_topk_prob", true.into()),
    ])
}

fn rotary(settings: &Settings) -> Result<Rotary> {
    Rotary::partial(settings, keys::head_dim(settings)?)
}

fn config(settings: &Settings) -> Result<Config> {
    let settings = &with_defaults(settings);
    // Only some channels turn, so the rotation's gain goes into the heads' norms.
    let rotary = Rotary { gain: 1.0, ..rotary(settings)? };
    let config = keys::rotating(settings, keys::head_dim(settings)?, rotary, None)?;
    let recurs = recurs(settings)?;
    let layers = recurs.iter().filter(|&&recurs| !recurs).count();
    if layers == 0 {
        return Err(invalid("layer_types", "or `full_attention_interval` leaves no attention"));
    }
    let routing = routing(settings, recurs.len())?;
    Ok(Config {
        layers,
        gated: true,
        recurrent: (layers < recurs.len())
            .then(|| recurrent(settings, recurs.len() - layers))
            .transpose()?,
        routing,
        shared_inner: routing
            .map_or(Ok(0), |_| settings.size("shared_expert_intermediate_size"))?,
        shared_gated: routing.is_some(),
        ..config
    })
}

fn recurrent(settings: &Settings, layers: usize) -> Result<Recurrent> {
    let size = |key| settings.size(&format!("linear_{key}"));
    let (key_heads, value_heads) = (size("num_key_heads")?, size("num_value_heads")?);
    let (key_dim, value_dim) = (size("key_head_dim")?, size("value_head_dim")?);
    let taps = size("conv_kernel_dim")?;
    if !value_heads.is_multiple_of(key_heads) {
        let problem =
            format!("is {key_heads}, which does not divide the {value_heads} value heads");
        return Err(invalid("linear_num_key_heads", problem));
    }
    if (key_dim * value_dim).saturating_mul(value_heads) > MAX_SIZE {
        return Err(invalid("linear_num_value_heads", format!("gives a state of over {MAX_SIZE}")));
    }
    if taps > MAX_TAPS {
        return Err(invalid("linear_conv_kernel_dim", format!("is {taps}, over {MAX_TAPS}")));
    }
    Ok(Recurrent { layers, key_heads, first_key_head: 0, value_heads, key_dim, value_dim, taps })
}

/// For each layer, whether it is a DeltaNet.
fn recurs(settings: &Settings) -> Result<Vec<bool>> {
    let layers = settings.size("num_hidden_layers")?;
    let Some(kinds) = settings.get::<Vec<String>>("layer_types")? else {
        let interval = settings.size_or("full_attention_interval", 4)?;
        return Ok((1..=layers).map(|layer| !layer.is_multiple_of(interval)).collect());
    };
    if kinds.len() != layers {
        return Err(invalid("layer_types", format!("lists {} of {layers} layers", kinds.len())));
    }
    Ok(kinds.iter().map(|kind| kind == keys::RECURRENT_LAYER).collect())
}

fn layer(blocks: &mut Blocks) -> Result<MappedLayer> {
    let settings = &with_defaults(blocks.settings);
    let attention = match recurs(settings)?[blocks.index] {
        true => blocks.delta_net()?,
        false => blocks.normed_attention(rotary(settings)?.gain)?,
    };
    if !has_experts(settings, blocks.index)? {
        return Ok(Layer { attention, feed_forward: blocks.dense()? });
    }
    let mut feed_forward = blocks.experts("mlp", PROJECTIONS)?;
    blocks.add_shared_expert(&mut feed_forward, "mlp.shared_expert")?;
    blocks.add_shared_gate(&mut feed_forward, "mlp.shared_expert_gate")?;
    Ok(Layer { attention, feed_forward })
}
