//! The keys of `config.json` that the families share. One that would change the answer and is not
//! implemented is refused.

use serde_json::json;

use super::rotary::Rotary;
use crate::checkpoint::settings::{Settings, invalid};
use crate::{Config, Result, Routing, SCALE_BLOCK, Shard};

/// What `layer_types` calls a layer that keeps a state.
pub(super) const RECURRENT_LAYER: &str = "linear_attention";

/// A decoder with no MLPs or multipliers. `scale` replaces the usual one on attention's scores.
pub(super) fn decoder(settings: &Settings, scale: Option<f32>) -> Result<Config> {
    let head_dim = head_dim(settings)?;
    rotating(settings, head_dim, Rotary::read(settings, head_dim)?, scale)
}

pub(super) fn head_dim(settings: &Settings) -> Result<usize> {
    let shared_out = settings.size("hidden_size")? / settings.size("num_attention_heads")?;
    let head_dim = settings.size_or("head_dim", shared_out)?;
    if head_dim == 0 || !head_dim.is_multiple_of(2) {
        return Err(invalid("head_dim", format!("is {head_dim}, but rotation needs pairs")));
    }
    Ok(head_dim)
}

/// A [`decoder`] whose heads turn in their family's own way.
pub(super) fn rotating(
    settings: &Settings,
    head_dim: usize,
    rotary: Rotary,
    scale: Option<f32>,
) -> Result<Config> {
    refuse_variants(settings)?;
    let hidden = settings.size("hidden_size")?;
    let heads = settings.size("num_attention_heads")?;
    let kv_heads = settings.size_or("num_key_value_heads", heads)?;
    if !heads.is_multiple_of(kv_heads) {
        let problem = format!("is {kv_heads}, which does not divide the {heads} query heads");
        return Err(invalid("num_key_value_heads", problem));
    }
    Ok(Config {
        shard: Shard::ALONE,
        vocab: settings.size("vocab_size")?,
        hidden,
        layers: settings.size("num_hidden_layers")?,
        heads,
        kv_heads,
        first_kv_head: 0,
        head_dim,
        dense_inner: 0,
        max_context: rotary.context,
        norm_eps: settings.positive("rms_norm_eps", Some(1e-6))?,
        rotary_frequencies: rotary.frequencies,
        attention_scale: scale.unwrap_or((head_dim as f32).sqrt().recip()) * rotary.gain.powi(2),
        embedding_scale: 1.0,
        residual_scale: 1.0,
        logit_scale: 1.0,
        routing: None,
        expert_layers: 0,
        expert_groups: None,
        shared_inner: 0,
        shared_gated: false,
        latent: None,
        gated: false,
        recurrent: None,
    })
}

/// Publishers and transformers spell the count of experts differently.
/// `inner` is the key of an expert's width.
pub(super) fn routing(settings: &Settings, inner: &str, normalize: bool) -> Result<Routing> {
    let present = |key: &&str| !matches!(settings.get::<usize>(key), Ok(None));
    let spelling = ["num_local_experts", "n_routed_experts"].into_iter().find(present);
    let experts = settings.size(spelling.unwrap_or("num_experts"))?;
    let top_k = settings.size("num_experts_per_tok")?;
    if top_k > experts {
        let problem = format!("is {top_k}, but there are only {experts} experts");
        return Err(invalid("num_experts_per_tok", problem));
    }
    Ok(Routing { experts, top_k, inner: settings.size(inner)?, normalize })
}

pub(super) fn refuse_layer_types(settings: &Settings, config: &Config) -> Result<()> {
    let kinds: Vec<String> = settings.get("layer_types")?.unwrap_or_default();
    let known = |kind: &str| {
        kind == "full_attention" || kind == RECURRENT_LAYER && config.recurrent.is_some()
    };
    let unknown = |kind| invalid("layer_types", format!("has \"{kind}\", which is not supported"));
    kinds.iter().find(|kind| !known(kind)).map(unknown).map_or(Ok(()), Err)
}

fn refuse_variants(settings: &Settings) -> Result<()> {
    settings.only("hidden_act", "silu")?;
    for flag in ["attention_bias", "mlp_bias", "use_sliding_window", "rope_interleaved"] {
        settings.only(flag, false)?;
    }
    // Qwen names a window even when it turns it off.
    if settings.get::<bool>("use_sliding_window")?.is_none() {
        settings.only("sliding_window", json!(null))?;
    }
    // MLX and early compressed-tensors have keys of their own.
    for key in ["quantization", "compression_config"] {
        settings.only(key, json!(null))?;
    }
    if let Some(quantization) = settings.get::<Settings>("quantization_config")? {
        quantization.require::<String>("quant_method")?;
        quantization.only("quant_method", "fp8")?;
        quantization.only("fmt", "e4m3")?;
        quantization.only("activation_scheme", "dynamic")?;
        quantization.require::<Vec<usize>>("weight_block_size")?;
        quantization.only("weight_block_size", [SCALE_BLOCK; 2])?;
    }
    Ok(())
}
