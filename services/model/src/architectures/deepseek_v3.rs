//! DeepSeek-V3 and R1: latent attention, dense layers first, and then a shared expert beside
//! experts that are routed in groups.

use super::blocks::PROJECTIONS;
use super::rotary::Rotary;
use super::{Architecture, Blocks, keys};
use crate::checkpoint::settings::{MAX_SIZE, Settings, invalid};
use crate::network::{Layer, MappedLayer};
use crate::{Config, ExpertGroups, Latent, Result, Routing};

pub(super) const ARCHITECTURE: Architecture =
    Architecture { model_type: "deepseek_v3", zero_centred: false, config, has_experts, layer };

fn config(settings: &Settings) -> Result<Config> {
    settings.only("scoring_func", "sigmoid")?;
    settings.only("topk_method", "noaux_tc")?;
    settings.only("moe_layer_freq", 1)?;
    settings.only("rope_interleave", true)?;
    let turned = settings.size("qk_rope_head_dim")?;
    if !turned.is_multiple_of(2) {
        return Err(invalid("qk_rope_head_dim", format!("is {turned}, but rotation needs pairs")));
    }
    let rotary = Rotary::read(settings, turned)?;
    let latent = Latent {
        query_rank: settings.size_or("q_lora_rank", 0)?,
        rank: settings.size("kv_lora_rank")?,
        plain: settings.size("qk_nope_head_dim")?,
        value: settings.size("v_head_dim")?,
        rotary_gain: rotary.gain,
    };
    let mut config = Config {
        kv_heads: 1,
        attention_scale: rotary.latent_gain.powi(2) / ((latent.plain + turned) as f32).sqrt(),
        latent: Some(latent),
        ..keys::rotating(settings, latent.rank + turned, rotary, None)?
    };
    if has_experts(settings, config.layers - 1)? {
        let normalize = settings.get("norm_topk_prob")?.unwrap_or(true);
        let routing = keys::routing(settings, "moe_intermediate_size", normalize)?;
        config.shared_inner = routing.inner * settings.size_or("n_shared_experts", 1)?;
        if config.shared_inner > MAX_SIZE {
            return Err(invalid("n_shared_experts", format!("gives over {MAX_SIZE} channels")));
        }
        (config.routing, config.expert_groups) = (Some(routing), Some(groups(settings, routing)?));
    }
    Ok(config)
}

fn groups(settings: &Settings, Routing { experts, top_k, .. }: Routing) -> Result<ExpertGroups> {
    let (count, kept) = (settings.size("n_group")?, settings.size("topk_group")?);
    if !experts.is_multiple_of(count) || experts < 2 * count {
        let problem = format!("is {count}, but {experts} experts need equal groups of two or more");
        return Err(invalid("n_group", problem));
    }
    let fewest = top_k.div_ceil(experts / count);
    if !(fewest..=count).contains(&kept) {
        return Err(invalid("topk_group", format!("is {kept}, not between {fewest} and {count}")));
    }
    Ok(ExpertGroups { count, kept, scale: settings.positive("routed_scaling_factor", None)? })
}

fn has_experts(settings: &Settings, layer: usize) -> Result<bool> {
    Ok(layer >= settings.require("first_k_dense_replace")?)
}

fn layer(blocks: &mut Blocks) -> Result<MappedLayer> {
    let feed_forward = if has_experts(blocks.settings, blocks.index)? {
        let mut experts = blocks.experts("mlp", PROJECTIONS)?;
        experts.bias = Some(blocks.router_bias("mlp.gate.e_score_correction_bias")?);
        blocks.add_shared_expert(&mut experts, "mlp.shared_experts")?;
        experts
    } else {
        blocks.dense()?
    };
    Ok(Layer { attention: blocks.latent_attention()?, feed_forward })
}
