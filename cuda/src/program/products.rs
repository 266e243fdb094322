//! A matrix product of the forward pass, whichever kernel runs it.

use super::{Program, work};
use crate::kernels::{Product, Sink};
use crate::shapes::{local_experts, token_experts};
use crate::tiling::LINE;
use crate::timing::Timed;
use crate::weights::{Matrix, Mlps};

/// One product of the forward pass.
#[derive(Clone, Copy)]
pub struct Projection<'a> {
    pub role: &'static str,
    pub matrix: &'a Matrix,
    pub sink: Sink,
    pub routed: bool,
    /// Its rows are the step's reads and not its tokens.
    pub by_reads: bool,
    /// As `gemv`, it runs beside kernels that are spread, if it has the room.
    pub guest: bool,
    /// It asks L2 for some of these while memory is idle.
    pub fetches: Option<&'a Mlps>,
}

impl<'a> Projection<'a> {
    pub fn new(role: &'static str, matrix: &'a Matrix, sink: Sink) -> Self {
        Self { role, matrix, sink, routed: false, by_reads: false, guest: false, fetches: None }
    }

    pub(super) fn product(&self) -> Product {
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
        if projection.routed { token_experts(&self.setting.config) } else { 1 }
    }

    pub(super) fn product_work(&self, projection: Projection) -> Timed {
        let Projection { matrix, sink, .. } = projection;
        let weights = matrix.columns * matrix.depth * LINE * if sink == Sink::Gate { 2 } else { 1 };
        let reads = self.sizes.reads;
        let only_reads = projection.routed && self.final_layer && reads < self.sizes.tokens;
        let rows =
            if only_reads { reads } else { self.rows(projection) } * self.fan_out(projection);
        let (role, bytes, expert_bytes) = match projection.routed {
            false => (projection.role, weights, 0),
            true if !only_reads => (projection.role, 0, weights),
            true => {
                ("last layer's experts", weights * rows.min(local_experts(&self.setting.config)), 0)
            }
        };
        Timed { expert_bytes, operations: 2 * rows * weights, fp8: matrix.fp8, ..work(role, bytes) }
    }
}
