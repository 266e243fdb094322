//! The settings that shape a draw. A request's beat the publisher's, which beat the built-in ones.

use baton_model::{Rules, Sampling};
use serde::Deserialize;

use crate::error::{Error, Result};

/// Below this a draw is as good as greedy, and dividing by it risks an overflow.
const COLDEST: f32 = 1e-5;

/// What a request or `generation_config.json` may give.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct Draw {
    pub temperature: Option<f32>,
    /// Zero and -1 both keep all.
    pub top_k: Option<i64>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub repetition_penalty: Option<f32>,
}

impl Draw {
    /// Checks each setting, for which `defaults` stand in where it is unset. The seed is left zero.
    pub fn over(self, defaults: Self) -> Result<(Sampling, Rules)> {
        let setting =
            |name: &str, of: fn(Self) -> Option<f32>, built_in, [least, most]: [f32; 2]| {
                let value = of(self).or(of(defaults)).unwrap_or(built_in);
                let outside = || Error::invalid(name, format!("must be from {least} to {most}"));
                Some(value).filter(|value| (least..=most).contains(value)).ok_or_else(outside)
            };
        let temperature = setting("temperature", |of| of.temperature, 1.0, [0.0, 1e6])?;
        let top_p = setting("top_p", |of| of.top_p, 1.0, [0.0, 1.0])?;
        let top_k = match self.top_k.or(defaults.top_k).unwrap_or(0) {
            ..-1 => return Err(Error::invalid("top_k", "must be a count, or 0 or -1 for all")),
            count => count.try_into().unwrap_or(0),
        };
        let sampling = Sampling {
            temperature: if temperature < COLDEST { 0.0 } else { temperature },
            // No share of the probability is the likeliest token alone.
            top_k: if top_p == 0.0 { 1 } else { top_k },
            top_p: if top_p == 0.0 { 1.0 } else { top_p },
            min_p: setting("min_p", |of| of.min_p, 0.0, [0.0, 1.0])?,
            seed: 0,
        };
        let (added, scaled) = ([-2.0, 2.0], [1e-3, 1e3]);
        let rules = Rules {
            presence_penalty: setting("presence_penalty", |of| of.presence_penalty, 0.0, added)?,
            frequency_penalty: setting("frequency_penalty", |of| of.frequency_penalty, 0.0, added)?,
            repetition_penalty: setting(
                "repetition_penalty",
                |of| of.repetition_penalty,
                1.0,
                scaled,
            )?,
            ..Rules::default()
        };
        Ok((sampling, rules))
    }
}
