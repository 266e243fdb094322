//! Finds the fastest tactics for the experts' two products, for each power of two of tokens.
//!
//! It plans its launches as a step does, from one set of sizes, so they pass the same checks.

use baton_model::{Error, Limits, Result};

use crate::descriptor::{Keys, Sizes, bucket};
use crate::driver::Gpu;
use crate::kernels::constants::COUNTER_BYTES;
use crate::kernels::{self, Library};
use crate::program::{Action, Program, Tactic};
use crate::shapes::{local_experts, token_experts};
use crate::weights::Mlps;
use crate::workspace::Space;
use crate::{Cuda, disk};

const REPEATS: usize = 3;
/// Another tactic must take at most this share of the usual one's time, which noise will not give.
const CLEAR_GAIN: f32 = 0.97;
/// Stands in for activations and their scales: ordinary numbers as FP8, bf16 and f32 alike.
const FILLER: u32 = 0x3cb5_bd41;

/// Two bytes for each bucket: the index of a candidate for either product.
pub fn decode(tactics: &[u8]) -> Result<Vec<[Tactic; 2]>> {
    let pick = |gate, index: u8| Tactic::candidates(gate).nth(index.into());
    let both = |pair: &[u8]| Some([pick(true, pair[0])?, pick(false, *pair.get(1)?)?]);
    let unknown = || Error::Step("the tactics are not for these kernels".into());
    tactics.chunks(2).map(both).collect::<Option<_>>().ok_or_else(unknown)
}

impl Cuda {
    pub(crate) fn find_tactics(&mut self, limits: &Limits) -> Result<Vec<u8>> {
        let Some(first) = self.experts.first() else { return Ok(Vec::new()) };
        let (gpu, config) = (&self.gpu, &self.program.setting.config);
        let shapes =
            (config.hidden, config.routing, config.shard, first.gate_up.fp8, limits.step_tokens);
        let candidates = [true, false].map(|gate| Tactic::candidates(gate).collect::<Vec<_>>());
        let key = format!(
            "{}{shapes:?}{candidates:?}{:?}",
            kernels::fingerprint()?,
            (&gpu.name, gpu.multiprocessors)
        );
        let mut tuner = Tuner {
            gpu,
            library: &mut self.library,
            program: &mut self.program,
            layers: &self.experts,
        };
        disk::cached("tactics", &key, || tuner.run(bucket(limits.step_tokens as usize)))
    }
}

struct Tuner<'a> {
    gpu: &'a Gpu,
    library: &'a mut Library,
    program: &'a mut Program,
    /// They take turns, so that none is timed from L2.
    layers: &'a [Mlps],
}

impl Tuner<'_> {
    fn run(&mut self, most: usize) -> Result<Vec<u8>> {
        for space in [Space::Plain, Space::Quantised, Space::Gathered] {
            self.program.setting.workspace.get(space).fill(FILLER)?;
        }
        let mut chosen = Vec::new();
        for tokens in (0..=most.next_power_of_two().ilog2()).map(|log| most.min(1 << log)) {
            let sizes = Sizes { tokens, slots: tokens, ..Sizes::default() };
            if tokens <= self.program.setting.few_tokens {
                chosen.extend([0, 0]);
                continue;
            }
            self.route_evenly(sizes)?;
            for (product, gate) in [true, false].into_iter().enumerate() {
                let times =
                    Tactic::candidates(gate).map(|tactic| self.time(sizes, product, tactic));
                let mut times = times.collect::<Result<Vec<_>>>()?;
                times[0] *= CLEAR_GAIN;
                chosen.extend(
                    (0..times.len() as u8)
                        .min_by(|&a, &b| times[usize::from(a)].total_cmp(&times[usize::from(b)])),
                );
            }
        }
        self.program.setting.tactics.clear();
        Ok(chosen)
    }

    /// Fills the experts' lists as an even router would.
    fn route_evenly(&mut self, sizes: Sizes) -> Result<()> {
        self.program.begin(sizes, Keys::default());
        let (setting, tokens) = (&self.program.setting, self.program.expert_tokens());
        let routing = setting.config.routing.expect("the model has experts");
        let own = setting.config.shard.experts(routing.experts);
        let (top_k, shard) = (token_experts(&setting.config), setting.config.shard);
        let mut lists = vec![Vec::new(); local_experts(&setting.config)];
        let mut random = fastrand::Rng::with_seed(0);
        let mut experts: Vec<_> = (0..routing.experts).collect();
        for index in 0..tokens * top_k {
            let (token, slot) = (index / top_k, index % top_k);
            let list = if slot < routing.top_k {
                experts.swap(slot, random.usize(slot..routing.experts));
                own.contains(&experts[slot]).then(|| experts[slot] - own.start)
            } else {
                (token as u32 % shard.ranks == shard.rank).then_some(own.len())
            };
            if let Some(list) = list {
                lists[list].push([index as u32, 1f32.to_bits()]);
            }
        }
        lists.iter().enumerate().try_for_each(|(expert, list)| {
            setting
                .workspace
                .get(Space::Counts)
                .put(expert * COUNTER_BYTES, &[list.len() as u32])?;
            setting.workspace.get(Space::Lists).put(expert * tokens * 8, list)
        })
    }

    /// The least time that one of the two products took.
    fn time(&mut self, sizes: Sizes, product: usize, tactic: Tactic) -> Result<f32> {
        let mut both = [Tactic::USUAL; 2];
        both[product] = tactic;
        self.program.setting.tactics = vec![both];
        let mut least = f32::INFINITY;
        for experts in self.layers.iter().cycle().take(REPEATS) {
            self.program.begin(sizes, Keys::default());
            self.program.add_mlps(
                0,
                experts,
                true,
                self.program.expert_input(experts.gate_up.fp8)?,
            )?;
            self.library.require(self.program.modules())?;
            if let Action::Kernel(kernel, grid, arguments) = self.program.launches[product].action {
                least = least.min(
                    self.gpu.time(|| self.library.get(kernel).launch(grid, arguments, false))?,
                );
            }
        }
        Ok(least)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tactics_that_name_no_kernel_are_refused() {
        let narrow = Tactic { entry: 2, band: 16 };
        assert_eq!(decode(&[0, 0, 0, 6]).unwrap(), [[Tactic::USUAL; 2], [Tactic::USUAL, narrow]]);
        for bad in [&[6, 0][..], &[0, 9], &[0, 0, 0]] {
            assert!(decode(bad).is_err(), "{bad:?}");
        }
    }
}
