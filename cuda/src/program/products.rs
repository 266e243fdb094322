//! A matrix product of the forward pass, whichever kernel runs it.

use super::{Program, work};
use crate::kernels::{Product, Sink};
use crate::tiling::LINE;
use crate::timing::Timed;
use crate::weights::{Matrix, Mlps};
use crate::workspace::token_experts;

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
    /// As `gemm`, it asks L2 for the first of these while memory is idle.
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
        let (role, tokens) = match self.sizes.reads {
            reads if projection.routed && self.final_layer && reads < self.sizes.tokens => {
                ("last layer's experts", reads)
            }
            _ => (projection.role, self.rows(projection)),
        };
        let operations = 2 * tokens * self.fan_out(projection) * weights;
        let (dense, expert_bytes) = if projection.routed { (0, weights) } else { (weights, 0) };
        Timed { expert_bytes, operations, fp8: matrix.fp8, ..work(role, dense) }
    }
}
