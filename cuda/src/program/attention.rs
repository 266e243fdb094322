//! Launches of attention: longer chunks go through `rotate` and `prefill`, lone tokens through
//! `decode` and `merge`.

use baton_model::Result;

use super::{Operand, Program, aligned, grid, work};
use crate::descriptor::Sizes;
use crate::driver::Grid;
use crate::kernels::Module;
use crate::timing::Timed;
use crate::workspace::{Space, layer_page_bytes};

/// Operations that prefill attention gets through, short tiles included, while decode reads a byte.
const OPERATIONS_A_BYTE: usize = 220;

/// One layer's attention.
#[derive(Clone, Copy)]
pub struct Attending {
    pub layer: usize,
    /// The weights of the query and key norms, or null.
    pub norms: [u64; 2],
}

impl Program {
    pub(super) fn qkv(&self) -> Result<u64> {
        let config = &self.setting.config;
        self.space(
            Space::Qkv,
            self.sizes.tokens * (config.heads + 2 * config.kv_heads) * config.head_dim * 2,
        )
    }

    /// Decode attention can keep memory busy from half of the multiprocessors. So prefill takes only
    /// as many as will finish it in that time, if half are enough.
    fn prefill_blocks(&self, operations: usize, decoded_bytes: usize) -> usize {
        let prefill = operations as f64 / OPERATIONS_A_BYTE as f64 / decoded_bytes.max(1) as f64;
        let share = (prefill * crate::tune("OPB", 170) as f64 / 100.0)
            .clamp(0.06, 0.6)
            .max(prefill / (prefill + 0.45));
        (share * self.setting.multiprocessors as f64).ceil() as usize
    }

    /// Attends, and returns the result in the precision asked for.
    pub(super) fn attend(&mut self, attending: Attending, fp8: bool) -> Result<Operand> {
        let Sizes { tokens, lone_tokens, splits, tiles, .. } = self.sizes;
        let config = &self.setting.config;
        self.final_layer = attending.layer + 1 == config.layers;
        let (heads, kv_heads, head_dim) = (config.heads, config.kv_heads, config.head_dim);
        let (width, page_bytes) = (heads * head_dim, layer_page_bytes(config));
        let layer_bytes = self.setting.pages * page_bytes;
        let before = attending.layer * layer_bytes;
        let (qkv, cache) =
            (self.qkv()?, self.space(Space::Cache, before + layer_bytes)? + before as u64);
        let rotary = [self.setting.rotary_frequencies, attending.norms[0], attending.norms[1]];
        let output = self.input(tokens, width, fp8)?;
        let partial = [
            self.space(Space::Means, splits * width * 4)?,
            self.space(Space::Masses, splits * heads * 4)?,
        ];

        // An FP8 scale spans two narrow heads, which `prefill` does not see together.
        let quantise_later = fp8 && head_dim < 128 && tiles > 0;
        let prefilled = self.input(tokens, width, fp8 && !quantise_later)?;
        let (decoded_bytes, operations) =
            (self.keys.decoded * kv_heads * head_dim * 4, 8 * self.keys.prefilled * width);
        if tiles > 0 {
            let arguments = self.arguments().wide(rotary).wide([qkv, cache]);
            let channels = tokens * kv_heads * head_dim;
            self.push(
                (Module::Rotate, 0),
                grid(channels.div_ceil(8 * 256), 256),
                arguments,
                work("cache keys", channels * 8),
            );

            let blocks = self.prefill_blocks(operations, decoded_bytes).min(tiles * kv_heads);
            let grid = Grid {
                blocks,
                threads: 512,
                shared_bytes: aligned((5 * 128 + 192) * head_dim * 2),
                spread: true,
            };
            let arguments = self
                .arguments()
                .wide(rotary)
                .wide([qkv, cache])
                .wide(prefilled)
                .int(self.final_layer.into());
            let work = Timed { operations, ..work("prefill attention", tokens * width * 3) };
            self.push((Module::Prefill, 0), grid, arguments, work);
        }

        let pages_ahead = if self.few() && !self.final_layer {
            crate::tune("AHEAD", 3) * 128 / head_dim
        } else {
            0
        };
        let stages = crate::tune("DSTAGES", 3) * 128 / head_dim;
        let decode = Grid {
            blocks: splits * kv_heads,
            threads: 128,
            shared_bytes: aligned(stages * page_bytes / kv_heads),
            spread: false,
        };
        let arguments = self
            .arguments()
            .wide(rotary)
            .wide([qkv, cache])
            .wide(partial)
            .wide([cache + layer_bytes as u64])
            .int(stages)
            .int(pages_ahead)
            .int((tiles > 0).into());
        self.push((Module::Decode, 0), decode, arguments, work("decode attention", decoded_bytes));

        let (rows, unquantised) =
            if quantise_later { (tokens, prefilled) } else { (lone_tokens, [0; 2]) };
        let (entry, warps) = if rows <= 8 { (0, 1) } else { (1, 8) };
        let merge = grid((rows * width.div_ceil(128)).div_ceil(warps), warps * 32);
        let arguments = self.arguments().wide(partial).wide(unquantised).wide(output);
        self.push((Module::Merge, entry), merge, arguments, work("merge splits", rows * width * 5));
        Ok(output)
    }
}
