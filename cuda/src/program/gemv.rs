//! Launches of `kernels/gemv.cu`, the product for a step of few tokens.

use baton_model::{Config, Result};

use super::products::Projection;
use super::{Action, Program};
use crate::driver::{Arguments, Grid, HALF_SHARED};
use crate::kernels::constants::{
    GEMV_NARROW, GEMV_ROW_GAP, GEMV_SLOTS, GEMV_SMALL_ROWS, GEMV_TOKENS, GEMV_WARPS,
};
use crate::kernels::{Kernel, Module, Sink};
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
    [GEMV_TOKENS, 4, 2, 1].into_iter().find(fits).filter(|_| config.shard.ranks == 1).unwrap_or(0)
}

impl Program {
    /// With a `norm`, `input` is the residual stream.
    pub(super) fn gemv(&mut self, projection: Projection, input: u64, norm: u64, output: u64) {
        if self.rows(projection) > 0 {
            let (kernel, grid, arguments) = self.plan_gemv(projection, input, norm, output);
            self.push(kernel, grid, arguments, self.product_work(projection));
        }
    }

    /// A router's launch, which leaves `bytes` of logits. It fetches the experts that the launch of the
    /// layer before has guessed, as `kernels/guess.cuh` explains, once it has told that how to.
    pub(super) fn route_few(&mut self, routing: Projection, norm: u64, bytes: usize) -> Result<()> {
        /// Blocks enough to ask for weights as fast as memory gives them.
        const LEAST_FETCHERS: usize = 44;
        let logits = self.space(Space::RouterLogits, 2 * bytes)?;
        let (kernel, mut grid, arguments) = self.plan_gemv(routing, self.residual()?, norm, logits);
        grid.blocks = 2 * padded(routing.matrix.columns) / 16;
        if let Some(earlier) = self.guesser.replace(self.launches.len())
            && let Action::Kernel(_, _, arguments) = &mut self.launches[earlier].action
        {
            arguments.amend([routing.matrix.fields[0], norm]);
            grid.blocks = self.setting.multiprocessors.max(grid.blocks + LEAST_FETCHERS);
        }
        let experts = routing.fetches.expect("a router has experts").gate_up;
        let [first, _, panels] = experts.fields;
        let arguments = arguments.wide([logits + bytes as u64, first]);
        let arguments = arguments.int(panels as usize * experts.depth).wide([0; 2]);
        self.push(kernel, grid, arguments, self.product_work(routing));
        Ok(())
    }

    fn plan_gemv(
        &mut self,
        projection: Projection,
        input: u64,
        norm: u64,
        output: u64,
    ) -> (Kernel, Grid, Arguments) {
        let Projection { matrix, sink, .. } = projection;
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
        let stages = sink != Sink::Add || staged <= GEMV_SMALL_ROWS || columns > GEMV_NARROW;
        let staged = if stages { staged } else { 0 };
        let wanted = items.div_ceil(blocks) * units.div_ceil(GEMV_WARPS);
        // About what it needs besides its rings. They get the rest of half a multiprocessor, or of
        // what the kernel before leaves a guest.
        let kept_tiles =
            if matches!(sink, Sink::Add | Sink::Route) { 1 } else { (8 / tokens).max(2) };
        let routing = 8 * local_experts(&self.setting.config).max(128);
        let fixed = tokens * (kept_tiles * 1024 + 300) + 776 + routing + staged + LINE;
        let room = HALF_SHARED - 128 - if projection.guest { self.beyond_half } else { 0 };
        let slots = (room.saturating_sub(fixed) / GEMV_SLOT).max(2).min(wanted).min(GEMV_SLOTS);
        let taken = fixed + slots * GEMV_SLOT;
        self.beyond_half = taken.saturating_sub(HALF_SHARED);
        // A guest that finds no room would start late, and might then be two to a multiprocessor.
        let spread = !projection.guest || taken > room;
        let shared_bytes = slots * GEMV_SLOT + staged + LINE;
        let grid = Grid { blocks, threads: GEMV_WARPS * 32, shared_bytes, spread };

        let paced = !projection.guest && !projection.by_reads && sink != Sink::Gate;
        let router_logits = self.setting.workspace.get(Space::RouterLogits).address();
        let arguments = self.arguments().wide(matrix.fields).wide([input, norm, router_logits]);
        let arguments = arguments.wide(self.router).wide([output]);
        let arguments = arguments.int(slots).int(projection.by_reads.into()).int(paced.into());
        let kernel = (
            Module::Gemv { product: projection.product(), channels, columns },
            tokens.ilog2() as usize,
        );
        (kernel, grid, arguments)
    }
}
