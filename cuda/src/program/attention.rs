//! Launches of attention: longer chunks go through `rotate` and `prefill`, lone tokens through
//! `decode` and `merge`.

use baton_model::{Config, Result};

use super::{Operand, Program, aligned, grid, work};
use crate::descriptor::Sizes;
use crate::driver::{Arguments, Grid};
use crate::kernels::Module;
use crate::kernels::constants::*;
use crate::shapes::{layer_page_bytes, prefill_tile, projected_width};
use crate::timing::Timed;
use crate::workspace::Space;

/// Operations that prefill attention gets through, short tiles included, while decode reads a byte.
const OPERATIONS_A_BYTE: f64 = 220.0;
/// The shared memory of a `decode` block: its stages, and a page to widen FP8 into. Two fit together,
/// unless heads of 256 double it.
const DECODE_SHARED: usize = 96 << 10;
/// What such a block asks of the next layer's cache in a step of few tokens.
const PREFETCHED: usize = 128 << 10;

/// One layer's attention.
#[derive(Clone, Copy)]
pub struct Attending {
    pub layer: usize,
    /// The weights of the query and key norms, or null.
    pub norms: [u64; 2],
}

impl Program {
    pub(super) fn qkv(&self) -> Result<u64> {
        self.space(Space::Qkv, self.sizes.tokens * projected_width(&self.setting.config) * 2)
    }

    /// Attends, and returns the result in the precision asked for.
    pub(super) fn attend(&mut self, attending: Attending, fp8: bool) -> Result<Operand> {
        let Sizes { tokens, split_tokens, results, tiles, .. } = self.sizes;
        let Config { heads, head_dim, .. } = self.setting.config;
        self.final_layer =
            attending.layer + self.recurred_layers + 1 == self.setting.config.all_layers();
        let width = heads * head_dim;
        let output = self.input(tokens, width, fp8)?;
        let results = [
            self.space(Space::Means, results * width * 4)?,
            self.space(Space::Masses, results * heads * 4)?,
        ];

        // An FP8 scale spans two narrow heads, which `prefill` does not see together.
        let quantise_later = fp8 && head_dim < 128 && tiles > 0;
        let prefilled = self.input(tokens, width, fp8 && !quantise_later)?;
        if tiles > 0 {
            self.prefill(attending, results, prefilled)?;
        }
        // It relies on coming straight after `prefill`, as `kernels/step.cuh` explains.
        self.decode(attending, results, output)?;

        let (rows, unquantised) =
            if quantise_later { (tokens, prefilled) } else { (split_tokens, [0; 2]) };
        let (entry, warps) = (usize::from(rows > 3), if rows <= 8 { 1 } else { 8 });
        let merge = grid((rows * width.div_ceil(128)).div_ceil(warps), warps * 32);
        let arguments = self.arguments().wide(results).wide(unquantised).wide(output);
        self.push((Module::Merge, entry), merge, arguments, work("merge splits", rows * width * 5));
        Ok(output)
    }

    pub(super) fn cache(&self, layer: usize) -> Result<u64> {
        let bytes =
            self.setting.pages * layer_page_bytes(&self.setting.config, self.setting.fp8_cache);
        Ok(self.space(Space::Cache, (layer + 1) * bytes)? + (layer * bytes) as u64)
    }

    /// What the arguments of every kernel that rotates begin with.
    fn rotating(&self, attending: Attending, cache: u64) -> Result<Arguments> {
        Ok(self
            .arguments()
            .wide([self.setting.rotary_frequencies])
            .wide(attending.norms)
            .wide([self.qkv()?, cache]))
    }

    fn decoded_bytes(&self) -> usize {
        self.keys.decoded * layer_page_bytes(&self.setting.config, self.setting.fp8_cache)
            / PAGE_TOKENS as usize
    }

    fn prefill(&mut self, attending: Attending, results: [u64; 2], output: Operand) -> Result<()> {
        let Sizes { tokens, tiles, prefill_pages: [first_page, end_page], .. } = self.sizes;
        let Config { heads, kv_heads, head_dim, .. } = self.setting.config;
        let (fp8_cache, mut cache) = (self.setting.fp8_cache, self.cache(attending.layer)?);
        let channels = tokens * kv_heads * head_dim;
        let rotate = grid(channels.div_ceil(8 * 256), 256);
        self.push(
            (Module::Rotate { fp8_cache }, 0),
            rotate,
            self.rotating(attending, cache)?,
            work("cache keys", channels * 8),
        );
        if fp8_cache {
            let (page_bytes, pages) =
                (layer_page_bytes(&self.setting.config, false), end_page - first_page);
            let wide = self.space(Space::WideCache, self.setting.pages * page_bytes)?;
            let arguments = self.arguments().wide([cache, wide]).int(first_page);
            self.push(
                (Module::Widen, 0),
                grid(pages * kv_heads, PLAIN_THREADS),
                arguments,
                work("widen cache", pages * page_bytes * 3 / 2),
            );
            cache = wide;
        }

        let operations = 8 * self.keys.prefilled * heads * head_dim;
        let share = prefill_share(
            operations as f64 / OPERATIONS_A_BYTE / self.decoded_bytes().max(1) as f64,
        );
        let blocks =
            ((share * self.setting.multiprocessors as f64).ceil() as usize).min(tiles * kv_heads);
        let (rows, keys) = prefill_tile(&self.setting.config);
        let grid = Grid {
            blocks,
            // 64 rows to a warpgroup, and one that loads.
            threads: 2 * rows + 128,
            shared_bytes: aligned((PREFILL_STAGES * keys + rows) * head_dim * 2),
            spread: true,
        };
        let arguments = self
            .rotating(attending, cache)?
            .wide(results)
            .wide(output)
            .int(self.final_layer.into());
        let work = Timed { operations, ..work("prefill attention", tokens * heads * head_dim * 3) };
        self.push((Module::Prefill, 0), grid, arguments, work);
        Ok(())
    }

    fn decode(&mut self, attending: Attending, results: [u64; 2], output: Operand) -> Result<()> {
        let (config, fp8_cache) = (&self.setting.config, self.setting.fp8_cache);
        let stage = layer_page_bytes(config, fp8_cache) / config.kv_heads;
        let shared = DECODE_SHARED * config.head_dim.div_ceil(128);
        let stages = (shared / stage - 2 * usize::from(fp8_cache)).min(MAX_DECODE_STAGES);
        // Recurrent layers in between would push it out of L2.
        let looks_ahead = self.few() && !self.final_layer && config.recurrent.is_none();
        let next_cache = self.cache(attending.layer + usize::from(looks_ahead))?;
        let arguments = self
            .rotating(attending, self.cache(attending.layer)?)?
            .wide(results)
            .wide(output)
            .wide([next_cache]);
        let arguments = arguments
            .int(stages)
            .int(if looks_ahead { PREFETCHED / stage } else { 0 })
            .int(if self.few() || self.sizes.tiles > 0 { 0 } else { self.setting.multiprocessors })
            .int((self.sizes.tiles > 0).into());
        let grid = Grid {
            shared_bytes: aligned(shared),
            ..grid(self.sizes.splits * config.kv_heads, DECODE_THREADS)
        };
        self.push(
            (Module::Decode { fp8_cache }, 0),
            grid,
            arguments,
            work("decode attention", self.decoded_bytes()),
        );
        Ok(())
    }
}

/// The share of the multiprocessors for prefill attention, which alone would take `time` times as
/// long as the decode attention beside it. Decode keeps memory busy from under half of them, and
/// slows prefill as it does so. A long prefill takes all, as its tiles are cut to fill them.
fn prefill_share(time: f64) -> f64 {
    if time > 2.5 { 1.0 } else { (time * 1.7).clamp(0.06, 0.6).max(time / (time + 0.45)) }
}
