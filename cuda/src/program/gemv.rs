//! Launches of `kernels/gemv.cu`, the product for a step of few tokens.

use baton_model::Config;

use super::Program;
use super::products::Projection;
use crate::driver::{Grid, HALF_SHARED};
use crate::kernels::constants::{GEMV_ROW_GAP, GEMV_SLOTS, GEMV_WARPS};
use crate::kernels::{Module, Sink};
use crate::shapes::{local_experts, padded, token_experts, widest_input};
use crate::tiling::LINE;
use crate::workspace::Space;

/// Bytes of one slot in the rings of all of a `gemv` block's warps.
const GEMV_SLOT: usize = GEMV_WARPS * 16 * LINE;
/// The most shared memory that the activations of a `gemv` block may take.
const GEMV_STAGED: usize = 128 << 10;

fn staged_bytes(rows: usize, channels: usize) -> usize {
    rows * (channels * 2 + GEMV_ROW_GAP)
}

/// The most tokens that `gemv` can take. It knows nothing of groups.
pub fn few_tokens(config: &Config) -> usize {
    let dense = widest_input(config).max(config.dense_inner);
    let (rows, inner) = (token_experts(config), config.routing.map_or(0, |routing| routing.inner));
    let fits = |&tokens: &usize| {
        staged_bytes(tokens, dense).max(staged_bytes(tokens * rows, inner)) <= GEMV_STAGED
    };
    [8, 4, 2, 1].into_iter().find(fits).filter(|_| config.shard.ranks == 1).unwrap_or(0)
}

impl Program {
    /// With a `norm`, `input` is the residual stream.
    pub(super) fn gemv(&mut self, projection: Projection, input: u64, norm: u64, output: u64) {
        let Projection { matrix, sink, .. } = projection;
        if self.rows(projection) == 0 {
            return;
        }
        let (tokens, fan_out) =
            (self.rows(projection).next_power_of_two(), self.fan_out(projection));
        let (columns, channels) = (padded(matrix.columns), matrix.channels());
        let (rows, items, units) = match sink {
            Sink::Add => (
                tokens * fan_out,
                columns / 16,
                matrix.depth * if projection.routed { tokens * fan_out } else { 1 },
            ),
            Sink::Gate => (tokens, columns / 16 * fan_out, matrix.depth * 2),
            _ => (tokens, columns / 16, matrix.depth),
        };
        let blocks = self.setting.multiprocessors.min(items);
        let staged = staged_bytes(rows, channels);
        let wanted = items.div_ceil(blocks) * units.div_ceil(GEMV_WARPS);
        // About what it needs besides its rings, which get the rest of half a multiprocessor.
        let kept_tiles = if sink == Sink::Add { 1 } else { (8 / tokens).max(2) };
        let routing = 8 * local_experts(&self.setting.config).max(128);
        let fixed = tokens * (kept_tiles * 1024 + 300) + 776 + routing + staged + LINE;
        let slots = ((HALF_SHARED - 128).saturating_sub(fixed) / GEMV_SLOT)
            .max(2)
            .min(wanted)
            .min(GEMV_SLOTS);
        let shared_bytes = slots * GEMV_SLOT + staged + LINE;
        let grid =
            Grid { blocks, threads: GEMV_WARPS * 32, shared_bytes, spread: !projection.guest };

        let paced = tokens == 1 && !projection.guest && !projection.by_reads && sink != Sink::Gate;
        let router_logits = self.setting.workspace.get(Space::RouterLogits).address();
        let arguments = self.arguments().wide(matrix.fields).wide([input, norm, router_logits]);
        let arguments = arguments.wide(self.router).wide([output]);
        let arguments = arguments.int(slots).int(projection.by_reads.into()).int(paced.into());
        let kernel = (
            Module::Gemv { product: projection.product(), channels, columns },
            tokens.ilog2() as usize,
        );
        self.push(kernel, grid, arguments, self.product_work(projection));
    }
}
