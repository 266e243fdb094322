//! Launches of Gated DeltaNet: longer chunks go through `solve` and `scan`, and lone tokens through
//! `recur`. Each starts beside the one before, so nothing may be launched between them.

use baton_model::{DeltaWeights, Error, Recurrent, Result};

use super::products::Projection;
use super::{Operand, Program, aligned, grid, work};
use crate::descriptor::Longer;
use crate::driver::{Arguments, Grid};
use crate::kernels::constants::*;
use crate::kernels::{Module, Sink};
use crate::shapes::{layer_state_bytes, padded, solved_bytes};
use crate::weights::Matrix;
use crate::workspace::Space;

/// One recurrent layer.
pub struct Recurring {
    pub layer: usize,
    pub norm: u64,
    pub weights: DeltaWeights<u64, Matrix>,
}

impl Program {
    /// Takes the stream through the layer, and returns the result in the precision asked for.
    pub(super) fn recur(&mut self, recurring: &Recurring, fp8: bool) -> Result<Operand> {
        let Recurring { norm, ref weights, .. } = *recurring;
        let Some(shape) = self.setting.config.recurrent.filter(|_| !weights.gates.fp8) else {
            return Err(Error::Step("it needs recurrent layers whose gates are bf16".into()));
        };
        let (tokens, longer) = (self.sizes.tokens, self.sizes.longer);
        self.recurred_layers += 1;

        let projection = Projection::new("delta projection", &weights.projection, Sink::Bf16);
        let gating = Projection::new("delta gates", &weights.gates, Sink::F32);
        let projected = self.space(Space::Qkv, tokens * weights.projection.columns * 2)?;
        let gates = self.space(Space::Gates, tokens * padded(weights.gates.columns) * 4)?;
        let both = [(gating, gates), (projection, projected)];
        // Lone tokens project their own gates.
        self.project_normed(norm, &both[usize::from(longer.chunks == 0)..])?;

        let output = self.input(tokens, shape.value_heads * shape.value_dim, fp8)?;
        let (lone, heads) = (tokens - longer.tokens, shape.value_heads);
        for first in (0..longer.chunks).step_by(BATCH_CHUNKS) {
            let batch = Longer { chunks: BATCH_CHUNKS.min(longer.chunks - first), ..longer };
            let solved = self.space(Space::Solved, solved_bytes(shape, batch))?;
            let arguments = |program: &Self| -> Result<_> {
                let layer = program.layer(recurring, shape, projected)?;
                Ok(layer.wide([solved]).int(lone + first).int(batch.chunks))
            };
            // Scans of several chunks fill the GPU. That of one follows beside the solving instead.
            let all = self.setting.multiprocessors;
            let scanners =
                if 3 * longer.longest > 2 * longer.tokens { heads.min(all / 4) } else { 0 };
            let blocks = (batch.most_strides() * shape.key_heads).min(all - scanners);
            let solve = Grid { shared_bytes: aligned(SOLVE_SHARED), ..grid(blocks, SOLVE_THREADS) };
            let bytes = longer.tokens * weights.projection.columns * 2 * batch.chunks;
            let solving = work("delta chunks", bytes / longer.chunks);
            self.push((Module::Solve, 0), solve, arguments(self)?.wide([gates]), solving);

            let blocks = batch.chunks * heads;
            let scan = Grid { shared_bytes: SCAN_SHARED, ..grid(blocks, SCAN_THREADS) };
            let scanning = work("delta chunks' end", 2 * blocks * STATE_BYTES);
            self.push((Module::Scan, 0), scan, arguments(self)?.wide(output), scanning);
        }
        let arguments = self
            .layer(recurring, shape, projected)?
            .wide(self.stream()?)
            .wide([norm, weights.gates.fields[0]])
            .wide(output)
            .int((longer.chunks > 0).into());
        let recurrence = work("delta lone tokens", 2 * lone * layer_state_bytes(shape));
        self.push((Module::Recur, 0), grid(lone * heads, RECUR_THREADS), arguments, recurrence);
        Ok(output)
    }

    /// `Layer` of `kernels/delta.cuh`, for the next launch.
    fn layer(&self, recurring: &Recurring, shape: Recurrent, projected: u64) -> Result<Arguments> {
        let DeltaWeights { convolution, decay, bias, norm, .. } = recurring.weights;
        let bytes = self.setting.state_slots * layer_state_bytes(shape);
        let before = recurring.layer * bytes;
        let states = self.space(Space::States, before + bytes)? + before as u64;
        Ok(self.arguments().wide([projected, convolution, decay, bias, norm, states]))
    }
}
