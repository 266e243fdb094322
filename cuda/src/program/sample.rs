//! The end of a step: logits for its reads, and their answers.

use baton_model::Result;

use super::products::Projection;
use super::{Program, grid, work};
use crate::driver::Grid;
use crate::kernels::constants::{SAMPLE_BLOCKS, SAMPLE_THREADS};
use crate::kernels::{Module, Sink};
use crate::shapes::padded;
use crate::weights::Matrix;
use crate::workspace::Space;

impl Program {
    pub fn sample(&mut self, norm: u64, head: &Matrix) -> Result<()> {
        let head = Projection { by_reads: true, ..Projection::new("head", head, Sink::F32) };
        self.project_normed(norm, &[(head, self.space(Space::Logits, self.logit_bytes())?)])?;
        self.draw(0)
    }

    /// `steerings` is their address, or null.
    pub fn draw(&mut self, steerings: u64) -> Result<()> {
        let bytes = self.logit_bytes();
        let (logits, drawn) = (self.space(Space::Logits, bytes)?, self.space(Space::Drawn, 0)?);
        let share = self.setting.config.vocab.div_ceil(SAMPLE_BLOCKS).next_multiple_of(32);
        let grid = Grid {
            shared_bytes: share * 4 + 16,
            ..grid(self.sizes.reads * SAMPLE_BLOCKS, SAMPLE_THREADS)
        };
        let arguments = self.arguments().wide([logits, drawn, steerings]);
        self.push((Module::Sample, 0), grid, arguments, work("sample", bytes));
        Ok(())
    }

    fn logit_bytes(&self) -> usize {
        self.sizes.reads * padded(self.setting.config.vocab) * 4
    }
}
