//! Launches of the two matrix products, and the choice of their tiles.

use baton_model::{Config, Result};

use super::{Operand, Program, aligned, work};
use crate::driver::{Grid, HALF_SHARED};
use crate::kernels::{MAX_PARTS, Module, Product, Sink};
use crate::tiling::LINE;
use crate::timing::Timed;
use crate::weights::Matrix;
use crate::workspace::{
    COUNTER_BYTES, MAX_SPLIT_ROWS, Space, TILE_COUNTERS, local_experts, padded,
};

const TILE_ROWS: usize = 128;
/// For each entry of `gemm.cu`: its tile's width, its stages, and about how many cycles a block of
/// depth takes it.
const TILES: [(usize, usize, usize); 3] = [(256, 4, 1150), (128, 6, 620), (64, 7, 380)];

const GEMV_WARPS: usize = 16;
const GEMV_SLOTS: usize = 4;
/// Bytes of one slot in the rings of all of a `gemv` block's warps.
const GEMV_SLOT: usize = GEMV_WARPS * 16 * LINE;
/// The most shared memory that the activations of a `gemv` block may take.
const GEMV_STAGED: usize = 128 << 10;

fn staged_bytes(rows: usize, channels: usize) -> usize {
    rows * (channels * 2 + 64)
}

/// The most tokens that `gemv` can take. It knows nothing of groups.
pub fn few_tokens(config: &Config) -> usize {
    let dense = config.hidden.max(config.heads * config.head_dim).max(config.dense_inner);
    let (rows, inner) = config.routing.map_or((0, 0), |routing| (routing.top_k, routing.inner));
    let fits = |&tokens: &usize| {
        staged_bytes(tokens, dense).max(staged_bytes(tokens * rows, inner)) <= GEMV_STAGED
    };
    [8, 4, 2, 1].into_iter().find(fits).filter(|_| config.shard.ranks == 1).unwrap_or(0)
}

/// One product of the forward pass.
#[derive(Clone, Copy)]
pub struct Projection<'a> {
    pub role: &'static str,
    pub matrix: &'a Matrix,
    pub sink: Sink,
    pub routed: bool,
    /// Its rows are the step's reads and not its tokens.
    pub by_reads: bool,
    /// As `gemv`, it runs beside kernels that are spread, and must not be so itself.
    pub guest: bool,
}

/// How `gemm` tiles a product.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tactic {
    /// An index in [`TILES`].
    pub entry: u8,
    /// Tiles are dealt down so many row tiles before they go across.
    pub band: u8,
}

impl Tactic {
    pub const USUAL: Self = Self { entry: 0, band: 16 };

    /// What is worth trying for the experts' first product or their second, the usual one first.
    pub fn candidates(gate: bool) -> impl Iterator<Item = Self> {
        (0..if gate { 1 } else { 2 }).flat_map(|entry| [16, 4, 64].map(|band| Self { entry, band }))
    }
}

/// A tactic, and into how many partial sums it splits each row.
#[derive(Clone, Copy)]
pub struct Cut {
    tactic: Tactic,
    pub parts: usize,
}

impl<'a> Projection<'a> {
    pub fn new(role: &'static str, matrix: &'a Matrix, sink: Sink) -> Self {
        Self { role, matrix, sink, routed: false, by_reads: false, guest: false }
    }

    fn product(&self) -> Product {
        Product { fp8: self.matrix.fp8, routed: self.routed, sink: self.sink }
    }
}

impl Program {
    pub(super) fn rows(&self, projection: Projection) -> usize {
        match projection {
            Projection { by_reads: true, .. } => self.sizes.reads,
            Projection { routed: true, .. } => self.expert_tokens(),
            _ => self.sizes.tokens,
        }
    }

    pub(super) fn fan_out(&self, projection: Projection) -> usize {
        self.setting.config.routing.filter(|_| projection.routed).map_or(1, |routing| routing.top_k)
    }

    fn product_work(&self, projection: Projection) -> Timed {
        let Projection { matrix, sink, .. } = projection;
        let weights = matrix.columns * matrix.depth * LINE * if sink == Sink::Gate { 2 } else { 1 };
        let rows = self.rows(projection) * self.fan_out(projection);
        let (dense, expert_bytes) = if projection.routed { (0, weights) } else { (weights, 0) };
        Timed { expert_bytes, operations: 2 * rows * weights, ..work(projection.role, dense) }
    }

    /// The cut that should end soonest, given whether the result may come in parts.
    pub(super) fn cut(&self, projection: Projection, splittable: bool) -> Cut {
        if projection.routed || projection.sink == Sink::Gate {
            let tactics = &self.setting.tactics;
            let tuned = tactics
                .get(self.sizes.slots.next_power_of_two().ilog2() as usize)
                .or(tactics.last());
            let tuned = tuned
                .filter(|_| projection.routed)
                .map(|both| both[usize::from(projection.sink != Sink::Gate)]);
            return Cut { tactic: tuned.unwrap_or(Tactic::USUAL), parts: 1 };
        }
        let (rows, Matrix { columns, depth, .. }) = (self.rows(projection), *projection.matrix);
        let most = if splittable && rows <= MAX_SPLIT_ROWS { depth.min(MAX_PARTS) } else { 1 };
        let cycles = |cut: &Cut| {
            let (width, _, block) = TILES[usize::from(cut.tactic.entry)];
            let tiles = rows.div_ceil(TILE_ROWS) * columns.div_ceil(width) * cut.parts;
            let tile = depth.div_ceil(cut.parts) * block + 500 + 4 * width;
            tiles.div_ceil(self.setting.multiprocessors) * tile
                + cut.parts * (100 + rows * columns / 1000)
        };
        let cuts = (0..TILES.len() as u8).flat_map(|entry| {
            (1..=most).map(move |parts| Cut { tactic: Tactic { entry, ..Tactic::USUAL }, parts })
        });
        cuts.min_by_key(cycles).expect("there is a tile and a part")
    }

    /// Whether nearly every expert will be picked, so that their weights can be fetched unasked.
    fn warms_up(&self, projection: Projection) -> bool {
        let experts = self.setting.config.routing.map_or(0, |routing| routing.experts);
        !self.final_layer && self.rows(projection) * self.fan_out(projection) >= 2 * experts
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
        let (matrix, (width, stages, _)) =
            (projection.matrix, TILES[usize::from(cut.tactic.entry)]);
        let columns = padded(matrix.columns);
        let arguments =
            self.arguments().wide(matrix.fields).wide(input).wide(output).wide(self.lists()?);
        let counter = self.space(Space::TilesTaken, TILE_COUNTERS * 4)?
            + (self.launches.len() % TILE_COUNTERS * 4) as u64;
        let (arguments, stage_rows) =
            (arguments.wide([counter]), self.rows(projection).next_multiple_of(64).min(TILE_ROWS));
        let arguments = arguments
            .int(matrix.depth)
            .int(columns)
            .int(cut.parts)
            .int(projection.by_reads.into())
            .int(cut.tactic.band.into())
            .int(stage_rows)
            .int(self.warms_up(projection).into());

        let rows = self.rows(projection) * self.fan_out(projection);
        let row_tiles = if projection.routed { rows } else { rows.div_ceil(TILE_ROWS) };
        let column_tiles =
            columns.div_ceil(if projection.sink == Sink::Gate { width / 2 } else { width });
        let blocks = self.setting.multiprocessors.min(row_tiles * column_tiles * cut.parts);
        let grid = Grid {
            blocks,
            threads: 384,
            shared_bytes: aligned(stages * (stage_rows + width) * LINE),
            spread: true,
        };
        let kernel = (Module::Gemm(projection.product()), cut.tactic.entry.into());
        self.push(kernel, grid, arguments, self.product_work(projection));
        Ok(())
    }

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
        // Besides the rings: the warps' sums, barriers and routing, and the staged activations.
        let kept_tiles = if sink == Sink::Add { 1 } else { (8 / tokens).max(2) };
        let fixed = tokens * (kept_tiles * 1024 + 300) + 1800 + staged + LINE;
        let slots = ((HALF_SHARED - 128).saturating_sub(fixed) / GEMV_SLOT)
            .max(2)
            .min(wanted)
            .min(GEMV_SLOTS);
        let shared_bytes = slots * GEMV_SLOT + staged + LINE;
        let grid =
            Grid { blocks, threads: GEMV_WARPS * 32, shared_bytes, spread: !projection.guest };

        let paced = tokens == 1 && !projection.guest && !projection.by_reads && sink != Sink::Gate;
        let router_logits = self.setting.workspace.get(Space::RouterLogits).address();
        let arguments =
            self.arguments().wide(matrix.fields).wide([input, norm, router_logits, output]);
        let arguments = arguments.int(slots).int(projection.by_reads.into()).int(paced.into());
        let kernel = (
            Module::Gemv { product: projection.product(), channels, columns },
            tokens.ilog2() as usize,
        );
        self.push(kernel, grid, arguments, self.product_work(projection));
    }
}
