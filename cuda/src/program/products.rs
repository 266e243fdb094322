//! Launches of the two matrix products, and the choice of their tiles.

use baton_model::Result;

use super::{Operand, Program, aligned, work};
use crate::driver::{Grid, HALF_SHARED};
use crate::kernels::{MAX_PARTS, Module, Product, Sink};
use crate::tiling::LINE;
use crate::timing::Timed;
use crate::weights::Matrix;
use crate::workspace::{COUNTER_BYTES, MAX_SPLIT_ROWS, Space, TILE_COUNTERS, padded};

const TILE_ROWS: usize = 128;
/// For each entry of `gemm.cu`: its tile's width, its stages, and about how many cycles a block of
/// depth takes it.
const TILES: [(usize, usize, usize); 3] = [(256, 4, 1150), (128, 6, 650), (64, 7, 400)];

const GEMV_WARPS: usize = 16;
/// Bytes of one slot in the rings of all of a `gemv` block's warps.
const GEMV_SLOT: usize = GEMV_WARPS * 16 * LINE;
/// The most shared memory that the activations of a `gemv` block may take.
const GEMV_STAGED: usize = 128 << 10;

fn staged_bytes(rows: usize, channels: usize) -> usize {
    rows * (channels * 2 + 64)
}

/// The most tokens that `gemv` can take if each brings `rows` rows of `channels`.
pub fn few_tokens(rows: usize, channels: usize) -> usize {
    [8, 4, 2, 1]
        .into_iter()
        .find(|tokens| staged_bytes(tokens * rows, channels) <= GEMV_STAGED)
        .unwrap_or(0)
        .min(crate::tune("FEW", 8))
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

/// How `gemm` cuts a product.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cut {
    entry: usize,
    /// Partial sums for each row.
    pub parts: usize,
}

impl Cut {
    pub const WIDEST: Self = Self { entry: 0, parts: 1 };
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
    fn rows(&self, projection: Projection) -> usize {
        if projection.by_reads { self.sizes.reads } else { self.sizes.tokens }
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
        let (rows, Matrix { columns, depth, .. }) = (self.rows(projection), *projection.matrix);
        let most = if splittable && rows <= MAX_SPLIT_ROWS { depth.min(MAX_PARTS) } else { 1 };
        let cycles = |cut: &Cut| {
            let (width, _, block) = TILES[cut.entry];
            let tiles = rows.div_ceil(TILE_ROWS) * columns.div_ceil(width) * cut.parts;
            let tile = depth.div_ceil(cut.parts) * block + 500 + 4 * width;
            tiles.div_ceil(self.setting.multiprocessors) * tile
                + cut.parts * (100 + rows * columns / 1000)
        };
        let cuts =
            (0..TILES.len()).flat_map(|entry| (1..=most).map(move |parts| Cut { entry, parts }));
        cuts.min_by_key(cycles).unwrap_or(Cut::WIDEST)
    }

    /// Whether nearly every expert will be picked, so that their weights can be fetched unasked.
    fn warms_up(&self, projection: Projection) -> bool {
        let experts = self.setting.config.routing.map_or(0, |routing| routing.experts);
        !self.final_layer
            && self.sizes.tokens * self.fan_out(projection) >= 2 * experts
            && crate::tune("WARM", 1) == 1
    }

    /// `Lists` of `kernels/experts.cuh`.
    pub(super) fn lists(&self) -> Result<[u64; 3]> {
        let experts = self.setting.config.routing.map_or(0, |routing| routing.experts);
        let counts = self.space(Space::Counts, experts * COUNTER_BYTES)?;
        Ok([
            counts,
            self.space(Space::Lists, experts * self.sizes.tokens * 8)?,
            self.sizes.tokens as u64,
        ])
    }

    pub(super) fn gemm(
        &mut self,
        projection: Projection,
        cut: Cut,
        input: Operand,
        output: Operand,
    ) -> Result<()> {
        let (matrix, (width, stages, _)) = (projection.matrix, TILES[cut.entry]);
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
        let kernel = (Module::Gemm(projection.product()), cut.entry);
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
        let kept_tiles = if sink == Sink::Add { 1 } else { (8 / tokens).max(2) };
        let fixed = tokens * (kept_tiles * 1024 + 300) + 1800 + staged + LINE;
        let slots = ((HALF_SHARED - 128).saturating_sub(fixed) / GEMV_SLOT)
            .max(2)
            .min(wanted)
            .min(crate::tune("SLOTS", 4));
        let shared_bytes = slots * GEMV_SLOT + staged + LINE;
        let grid =
            Grid { blocks, threads: GEMV_WARPS * 32, shared_bytes, spread: !projection.guest };

        let paced = tokens <= crate::tune("PACED", 1)
            && !projection.guest
            && !projection.by_reads
            && sink != Sink::Gate;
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
