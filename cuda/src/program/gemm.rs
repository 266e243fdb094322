//! Launches of `kernels/gemm.cu`, and the choice of their tiles.

use baton_model::Result;

use super::products::Projection;
use super::{Operand, Program, aligned};
use crate::driver::Grid;
use crate::kernels::constants::{
    COUNTER_BYTES, GEMM_THREADS, MAX_PARTS, OPERAND_ROWS, STAGES_64, STAGES_128, STAGES_256,
};
use crate::kernels::{Module, Sink};
use crate::shapes::{local_experts, padded, projected_width, routed_experts, token_experts};
use crate::tiling::{BLOCK, LINE};
use crate::weights::{Matrix, Mlps};
use crate::workspace::{MAX_SPLIT_ROWS, Space, TILE_COUNTERS};

/// The most weights that L2 is asked for before the experts are chosen, and those that each block
/// of the router can ask for without ending later.
const UNASKED_BYTES: usize = 44 << 20;
const ROUTER_FETCHES: usize = 16 * BLOCK;

/// The activations of a step of more tokens have left L2 by the time that they are spent.
const DISCARDED_TOKENS: usize = 2048;

/// An entry of `gemm.cu`.
struct Tiling {
    width: usize,
    stages: usize,
    /// Blocks that share their weights.
    team: usize,
    /// About how long a block of depth takes it: on a few multiprocessors, and when all share L2.
    cycles: [usize; 2],
}

const TILINGS: [Tiling; 5] = [
    Tiling { width: 256, stages: STAGES_256, team: 1, cycles: [1150, 1250] },
    Tiling { width: 256, stages: STAGES_256, team: 2, cycles: [1150, 1170] },
    Tiling { width: 128, stages: STAGES_128, team: 1, cycles: [590, 760] },
    Tiling { width: 128, stages: STAGES_128, team: 2, cycles: [600, 660] },
    Tiling { width: 64, stages: STAGES_64, team: 1, cycles: [380, 540] },
];

/// How `gemm` tiles a product.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tactic {
    /// An index in [`TILINGS`].
    pub entry: u8,
    /// Tiles are dealt down so many row tiles before they go across.
    pub band: u8,
}

impl Tactic {
    pub const USUAL: Self = Self { entry: 0, band: 16 };

    /// What is worth trying for the experts' first product or their second, the usual one first.
    pub fn candidates(gate: bool) -> impl Iterator<Item = Self> {
        (0..if gate { 2 } else { 3 }).flat_map(|entry| [16, 4, 64].map(|band| Self { entry, band }))
    }
}

/// A tactic, and into how many partial sums it splits each row.
#[derive(Clone, Copy)]
pub struct Cut {
    tactic: Tactic,
    pub parts: usize,
}

impl Program {
    /// The cut that should end soonest, given whether the result may come in parts.
    pub(super) fn cut(&self, projection: Projection, splittable: bool) -> Cut {
        if projection.routed {
            let tactics = &self.setting.tactics;
            let tuned = tactics
                .get(self.sizes.slots.next_power_of_two().ilog2() as usize)
                .or(tactics.last());
            let tuned = tuned.map(|both| both[usize::from(projection.sink != Sink::Gate)]);
            return Cut { tactic: tuned.unwrap_or(Tactic::USUAL), parts: 1 };
        }
        let (rows, Matrix { columns, depth, .. }) = (self.rows(projection), *projection.matrix);
        let most = if splittable && rows <= MAX_SPLIT_ROWS { depth.min(MAX_PARTS) } else { 1 };
        let (row_tiles, all) = (rows.div_ceil(OPERAND_ROWS), self.setting.multiprocessors);
        let cycles = |cut: &Cut| {
            let Tiling { width, team, cycles: [few, crowded], .. } =
                TILINGS[usize::from(cut.tactic.entry)];
            let tiles = row_tiles * columns.div_ceil(width) * cut.parts;
            let block = few + (crowded - few) * tiles.min(all) / all;
            let tile = depth.div_ceil(cut.parts) * block + 500 + 4 * width;
            tiles.div_ceil(all) * tile
                + (team - 1) * 1500
                + cut.parts * (100 + rows * columns / 1000)
        };
        let entries = Module::Gemm(projection.product().as_gemm()).entries().len();
        let cuts = (0..entries as u8).flat_map(|entry| {
            (1..=most).map(move |parts| Cut { tactic: Tactic { entry, ..Tactic::USUAL }, parts })
        });
        let pairs_up = |cut: &Cut| row_tiles > 1 && depth % cut.parts == 0;
        let cuts =
            cuts.filter(|cut| TILINGS[usize::from(cut.tactic.entry)].team == 1 || pairs_up(cut));
        cuts.min_by_key(cycles).expect("there is a tile and a part")
    }

    /// The address and the size of the experts' weights that `blocks` fetch unasked, which they do
    /// if nearly every expert will be picked. The experts' product goes on where the router's ended.
    fn unasked(&mut self, projection: Projection, blocks: usize) -> [u64; 2] {
        let config = &self.setting.config;
        let picks = self.rows(projection) * token_experts(config);
        let likely = !self.final_layer && picks >= 2 * routed_experts(config);
        let Some(Mlps { gate_up, count, .. }) = projection.fetches.filter(|_| likely) else {
            return [0; 2];
        };
        let [first, _, panels] = gate_up.fields;
        let most = UNASKED_BYTES.min(count * panels as usize * gate_up.depth * BLOCK);
        let (start, end) = match projection.routed {
            true => (std::mem::take(&mut self.fetched), most),
            false => {
                self.fetched = most.min(blocks * ROUTER_FETCHES);
                (0, self.fetched)
            }
        };
        [first + start as u64, (end - start) as u64]
    }

    /// The address and the size of activations that are dead once the product starts. Left in L2, they
    /// would be written back just when the experts' weights are fetched.
    fn spent(&self, projection: Projection) -> Result<[u64; 2]> {
        let (config, tokens) = (&self.setting.config, self.sizes.tokens);
        let (space, elements) = match projection {
            _ if tokens > DISCARDED_TOKENS || config.routing.is_none() => return Ok([0; 2]),
            Projection { routed: false, sink: Sink::Add, .. } => {
                (Space::Qkv, tokens * projected_width(config))
            }
            // FP8 experts do not share the router's input.
            Projection { routed: true, sink: Sink::Gate, matrix, .. } if matrix.fp8 => {
                (Space::Plain, tokens.next_multiple_of(OPERAND_ROWS) * config.hidden)
            }
            _ => return Ok([0; 2]),
        };
        Ok([self.space(space, 2 * elements)?, 2 * elements as u64])
    }

    /// `Lists` of `kernels/experts.cuh`.
    pub(super) fn lists(&self) -> Result<[u64; 3]> {
        let (experts, tokens) = (local_experts(&self.setting.config), self.expert_tokens());
        Ok([
            self.space(Space::Counts, experts * COUNTER_BYTES)?,
            self.space(Space::Lists, experts * tokens * 8)?,
            tokens as u64,
        ])
    }

    pub(super) fn gemm(
        &mut self,
        projection: Projection,
        cut: Cut,
        input: Operand,
        output: Operand,
    ) -> Result<()> {
        let (matrix, &Tiling { width, stages, team, .. }) =
            (projection.matrix, &TILINGS[usize::from(cut.tactic.entry)]);
        let columns = padded(matrix.columns);
        let arguments =
            self.arguments().wide(matrix.fields).wide(input).wide(output).wide(self.lists()?);
        let counter = self.space(Space::TilesTaken, TILE_COUNTERS * 4)?
            + (self.launches.len() % TILE_COUNTERS * 4) as u64;
        let (arguments, stage_rows) = (
            arguments.wide([counter]),
            self.rows(projection).next_multiple_of(64).min(OPERAND_ROWS),
        );
        let arguments = arguments
            .int(matrix.depth)
            .int(columns)
            .int(cut.parts)
            .int(projection.by_reads.into())
            .int(cut.tactic.band.into())
            .int(stage_rows);

        let rows = self.rows(projection) * self.fan_out(projection);
        let row_tiles = if projection.routed { rows } else { rows.div_ceil(OPERAND_ROWS) };
        let column_tiles =
            columns.div_ceil(if projection.sink == Sink::Gate { width / 2 } else { width });
        let tiles = row_tiles * column_tiles * cut.parts;
        let blocks = tiles.div_ceil(team).min(self.setting.multiprocessors / team) * team;
        let arguments =
            arguments.wide(self.unasked(projection, blocks)).wide(self.spent(projection)?);
        let grid = Grid {
            blocks,
            threads: GEMM_THREADS,
            shared_bytes: aligned(stages * (stage_rows + width) * LINE),
            spread: true,
        };
        let kernel = (Module::Gemm(projection.product().as_gemm()), cut.tactic.entry.into());
        self.push(kernel, grid, arguments, self.product_work(projection));
        Ok(())
    }
}
