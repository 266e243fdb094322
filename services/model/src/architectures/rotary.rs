//! Rotary frequencies, from either spelling: `rope_parameters`, or `rope_theta` with
//! `rope_scaling`. They are worked out in f32, as the models were trained.

use std::f32::consts::TAU;

use crate::Result;
use crate::checkpoint::settings::{Settings, invalid};

pub(super) fn frequencies(settings: &Settings, head_dim: usize) -> Result<Vec<f32>> {
    let rope: Settings =
        settings.get("rope_scaling")?.or(settings.get("rope_parameters")?).unwrap_or_default();
    settings.only("partial_rotary_factor", 1)?;
    rope.only("partial_rotary_factor", 1)?;
    let theta = settings.positive("rope_theta", Some(10_000.0))?;
    let theta = rope.positive("rope_theta", Some(theta))?;
    let plain = (0..head_dim).step_by(2).map(|i| theta.powf(i as f32 / head_dim as f32).recip());

    let kind: Option<String> = rope.get("rope_type")?.or(rope.get("type")?);
    match kind.as_deref() {
        None | Some("default") => Ok(plain.collect()),
        Some("llama3") => Ok(plain.map(llama3(&rope)?).collect()),
        Some(other) => {
            Err(invalid("rope_type", format!("is \"{other}\"; default and llama3 are supported")))
        }
    }
}

/// Slows the pairs that turned few times over the original context, keeps those that turned often,
/// and blends between.
fn llama3(rope: &Settings) -> Result<impl Fn(f32) -> f32> {
    let factor = rope.positive("factor", None)?;
    let few = rope.positive("low_freq_factor", None)?;
    let often = rope.positive("high_freq_factor", None)?;
    let context = rope.positive("original_max_position_embeddings", None)?;
    if often < few {
        return Err(invalid("high_freq_factor", "is below `low_freq_factor`"));
    }
    Ok(move |frequency: f32| {
        let turns = context * frequency / TAU;
        let kept = ((turns - few) / (often - few)).clamp(0.0, 1.0);
        (1.0 - kept) * frequency / factor + kept * frequency
    })
}
