//! Rotary settings, from either spelling: `rope_parameters`, or `rope_theta` with `rope_scaling`.
//! Frequencies are worked out in f32, as the models were trained.

use std::f32::consts::TAU;

use crate::Result;
use crate::checkpoint::settings::{MAX_SIZE, Settings, invalid};

const ORIGINAL: &str = "original_max_position_embeddings";
const SHARE: &str = "partial_rotary_factor";

/// How queries and keys are turned.
pub(super) struct Rotary {
    /// Radians a position, for each pair of channels.
    pub frequencies: Vec<f32>,
    /// A multiplier on both queries and keys.
    pub gain: f32,
    /// A further one on all their channels, which only latent attention applies.
    pub latent_gain: f32,
    /// The longest sequence.
    pub context: usize,
}

fn rope(settings: &Settings) -> Result<Settings> {
    Ok(settings.get("rope_scaling")?.or(settings.get("rope_parameters")?).unwrap_or_default())
}

impl Rotary {
    /// For a family that turns whole heads.
    pub fn read(settings: &Settings, head_dim: usize) -> Result<Self> {
        settings.only(SHARE, 1)?;
        rope(settings)?.only(SHARE, 1)?;
        Self::over(settings, head_dim)
    }

    /// For one that turns a share of each head's channels.
    pub fn partial(settings: &Settings, head_dim: usize) -> Result<Self> {
        let share =
            rope(settings)?.get(SHARE)?.map_or_else(|| settings.require::<f64>(SHARE), Ok)?;
        let channels = (head_dim as f64 * share) as usize;
        if !(2..=head_dim).contains(&channels) || !channels.is_multiple_of(2) {
            return Err(invalid(
                SHARE,
                format!("is {share}, which gives no pairs of {head_dim} channels"),
            ));
        }
        Self::over(settings, channels)
    }

    fn over(settings: &Settings, channels: usize) -> Result<Self> {
        let rope = rope(settings)?;
        let theta = settings.positive("rope_theta", Some(10_000.0))?;
        let theta = rope.positive("rope_theta", Some(theta))?;
        let frequency = |channel| theta.powf(channel as f32 / channels as f32).recip();
        let plain = Self {
            frequencies: (0..channels).step_by(2).map(frequency).collect(),
            gain: 1.0,
            latent_gain: 1.0,
            context: settings.size("max_position_embeddings")?,
        };
        let original = settings.size_or(ORIGINAL, rope.size_or(ORIGINAL, plain.context)?)? as f32;

        let kind: Option<String> = rope.get("rope_type")?.or(rope.get("type")?);
        let rotary = match kind.as_deref() {
            None | Some("default") => Ok(plain),
            Some("llama3") => plain.llama3(&rope, original),
            Some("yarn") => plain.yarn(&rope, original, theta),
            Some(other) => Err(invalid(
                "rope_type",
                format!("is \"{other}\"; default, llama3 and yarn are supported"),
            )),
        }?;
        let angles = rotary.frequencies.iter().map(|frequency| frequency * rotary.context as f32);
        if !angles
            .chain([rotary.gain, rotary.latent_gain].map(|gain| gain * gain))
            .all(f32::is_finite)
        {
            return Err(invalid("rope_theta", "or its scaling gives numbers that are not finite"));
        }
        Ok(rotary)
    }

    /// Blends by how often a pair turned over the original context.
    fn llama3(self, rope: &Settings, original: f32) -> Result<Self> {
        let factor = rope.positive("factor", None)?;
        let few = rope.positive("low_freq_factor", None)?;
        let often = rope.positive("high_freq_factor", None)?;
        if often < few {
            return Err(invalid("high_freq_factor", "is below `low_freq_factor`"));
        }
        Ok(self.slowed(factor, |_, frequency| (original * frequency / TAU - few) / (often - few)))
    }

    /// Blends by a pair's index, and sharpens attention to make up for the longer context.
    fn yarn(self, rope: &Settings, original: f32, theta: f32) -> Result<Self> {
        let factor = rope.positive("factor", Some(self.context as f32 / original))?;
        if theta <= 1.0 {
            return Err(invalid("rope_theta", format!("is {theta}, but yarn needs more than 1")));
        }
        let pairs = self.frequencies.len() as f32;
        let pair_that_turns = |key, default| -> Result<f32> {
            Ok(pairs * (original / TAU / rope.positive(key, Some(default))?).log(theta))
        };
        let (mut fast, mut slow) =
            (pair_that_turns("beta_fast", 32.0)?, pair_that_turns("beta_slow", 1.0)?);
        if slow < fast {
            return Err(invalid("beta_fast", "is below `beta_slow`"));
        }
        if rope.get("truncate")?.unwrap_or(true) {
            (fast, slow) = (fast.floor(), slow.ceil());
        }
        let (fast, slow) = (fast.max(0.0), slow.min(2.0 * pairs - 1.0));
        let ramp = if slow == fast { 0.001 } else { slow - fast };

        let sharpened = |weight: f32| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let all = rope.get("mscale_all_dim")?.unwrap_or(0.0);
        let gain = match rope.get("mscale")? {
            Some(own) if own != 0.0 && all != 0.0 => sharpened(own) / sharpened(all),
            _ => sharpened(1.0),
        };
        Ok(Self {
            gain: rope.positive("attention_factor", Some(gain))?,
            latent_gain: sharpened(all),
            // Qwen's recipe adds the scaling and leaves `max_position_embeddings` as it was.
            context: ((original * factor) as usize).clamp(self.context, MAX_SIZE),
            ..self.slowed(factor, |pair, _| 1.0 - (pair as f32 - fast) / ramp)
        })
    }

    /// Divides each frequency by `factor`, but for the share that `kept` gives for its pair.
    fn slowed(mut self, factor: f32, kept: impl Fn(usize, f32) -> f32) -> Self {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let kept = kept(pair, *frequency).clamp(0.0, 1.0);
            *frequency = (1.0 - kept) * *frequency / factor + kept * *frequency;
        }
        self
    }
}
