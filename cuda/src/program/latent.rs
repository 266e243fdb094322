//! Launches of latent attention, in one form for prompts and decoding. Each head's query is carried
//! into the compressed space, all attend to the one cached head, and each result is expanded again.

use baton_model::{Config, Error, LatentWeights, Result};

use super::products::Projection;
use super::{Operand, Program, aligned, grid, work};
use crate::descriptor::{Runs, head_tiles};
use crate::driver::{Arguments, Grid};
use crate::kernels::constants::*;
use crate::kernels::{Module, Sink};
use crate::shapes::{attended_width, layer_page_bytes, projected_width};
use crate::timing::Timed;
use crate::weights::Matrix;
use crate::workspace::Space;

impl Program {
    /// Attends, and returns the result in the precision asked for.
    pub(super) fn attend_latent(
        &mut self,
        layer: usize,
        weights: &LatentWeights<u64, Matrix>,
        fp8: bool,
    ) -> Result<Operand> {
        let (config, tokens) = (&self.setting.config, self.sizes.tokens);
        let latent = config.latent.ok_or_else(|| Error::Step("the model is not latent".into()))?;
        self.final_layer = layer + 1 == config.layers;
        let (cache, frequencies) = (self.cache(layer)?, self.setting.rotary_frequencies);
        let (projected_bytes, rows) = (tokens * projected_width(config) * 2, tokens * config.heads);
        let (query_bytes, head_bytes) =
            (rows * latent.query_width(config) * 2, rows * config.head_dim * 2);
        let mut queries = self.space(Space::Qkv, projected_bytes)?;
        let heads = self.space(Space::Heads, head_bytes)?;
        let output = self.input(tokens, attended_width(config), fp8)?;

        let (query_norm, normed) = match &weights.query {
            Some((norm, matrix)) => (*norm, self.input(tokens, latent.query_rank, matrix.fp8)?),
            None => (0, [0; 2]),
        };
        let arguments = self.arguments().wide([queries, query_norm, weights.norm, frequencies]);
        self.push(
            (Module::Compressed, 0),
            grid(tokens.div_ceil(2), 128),
            arguments.wide(normed).wide([cache]),
            work("cache keys", projected_bytes * 2),
        );
        if let Some((_, matrix)) = &weights.query {
            let expansion = Projection::new("expand queries", matrix, Sink::Bf16);
            queries = self.space(Space::Queries, query_bytes)?;
            self.gemm(expansion, self.cut(expansion, false), normed, [queries, 0])?;
        }
        let absorbing = work("absorb keys", query_bytes + head_bytes);
        self.per_head(0, &weights.keys, heads, [queries, frequencies], absorbing);
        self.attend_runs(latent.rank, heads, cache)?;
        let expanding = work("expand values", rows * (2 * latent.rank + latent.value));
        self.per_head(1, &weights.values, heads, output, expanding);
        Ok(output)
    }

    /// An entry of `kernels/per_head.cu`, whose arguments end with `rest`.
    fn per_head(&mut self, entry: usize, matrix: &Matrix, rows: u64, rest: [u64; 2], work: Timed) {
        let (heads, tokens) = (self.setting.config.heads, self.sizes.tokens);
        let elements = matrix.columns * matrix.channels();
        let slices =
            tokens.div_ceil(PLAIN_THREADS / 2).min((self.setting.multiprocessors / heads).max(1));
        let grid = Grid {
            shared_bytes: aligned(elements / heads * 2),
            ..grid(heads * slices, PLAIN_THREADS)
        };
        let arguments = self.arguments().wide(matrix.fields).wide([rows]).wide(rest);
        let bytes = work.bytes + elements * if matrix.fp8 { 1 } else { 2 };
        let work = Timed { bytes, operations: 4 * tokens * elements, ..work };
        self.push((Module::PerHead { fp8: matrix.fp8 }, entry), grid, arguments, work);
    }

    fn attend_runs(&mut self, rank: usize, rows: u64, cache: u64) -> Result<()> {
        if self.sizes.tokens == 0 {
            return Ok(());
        }
        let config @ &Config { heads, head_dim, .. } = &self.setting.config;
        let blocks = Runs::chains(heads, self.setting.multiprocessors) * head_tiles(heads);
        let (results, page) = (2 * blocks * LATENT_ROWS, layer_page_bytes(config, false));
        let means = self.space(Space::Means, results * rank * 2)?;
        let masses = self.space(Space::Masses, results * 4)?;
        let arguments = |first: Arguments| first.wide([rows, cache, means, masses]);

        let shared_bytes = LATENT_STAGES * page + LATENT_SHARED_STEPS * LATENT_ROWS * 32;
        let attending = Timed {
            operations: 4 * (self.keys.decoded + self.keys.prefilled) * heads * (head_dim + rank),
            ..work("latent attention", self.keys.decoded * page / PAGE_TOKENS as usize)
        };
        let attend = Grid { shared_bytes, ..grid(blocks, LATENT_THREADS) };
        self.push((Module::Latent, 0), attend, arguments(self.arguments()), attending);
        let join = grid(blocks * LATENT_ROWS * rank / 8 / PLAIN_THREADS, PLAIN_THREADS);
        self.push((Module::Latent, 1), join, arguments(self.arguments()), work("join runs", 0));
        Ok(())
    }
}
