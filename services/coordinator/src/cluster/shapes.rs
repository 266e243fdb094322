//! The warmup shapes of a group, and the limits that they prove. A shape that runs out of memory
//! on any rank sets a ceiling, under which it and all larger ones are halved.

use baton_model::Limits;
use baton_proto::v1::cluster::Shape;

use crate::Progress;

#[derive(Default)]
pub struct Shapes {
    list: Vec<Shape>,
    done: usize,
    /// Tokens in the smallest shape that ran out of memory.
    ceiling: Option<u32>,
}

fn size(shape: &Shape) -> u32 {
    shape.sequences.saturating_mul(shape.tokens)
}

impl Shapes {
    /// Starts again with those that the device wants. What was proved in an earlier epoch runs
    /// again, as a device drops its graphs with the exchange's workspace.
    pub fn restart(&mut self, wanted: &[Shape]) {
        (self.list, self.done) = (Vec::new(), 0);
        for mut shape in wanted.iter().copied() {
            while self.ceiling.is_some_and(|ceiling| size(&shape) >= ceiling) {
                let side =
                    if shape.sequences > 1 { &mut shape.sequences } else { &mut shape.tokens };
                *side /= 2;
            }
            if !self.list.contains(&shape) {
                self.list.push(shape);
            }
        }
    }

    pub fn current(&self) -> Option<Shape> {
        self.list.get(self.done).copied()
    }

    pub fn pass(&mut self) {
        self.done += 1;
    }

    /// Gives up on the current shape, and says whether there can be a smaller one.
    pub fn skip(&mut self) -> bool {
        self.ceiling = self.current().as_ref().map(size).filter(|&size| size > 1);
        self.ceiling.is_some()
    }

    pub fn progress(&self) -> Progress {
        Progress { done: self.done as u64, total: self.list.len() as u64 }
    }

    /// What may be served once all have passed.
    pub fn proved(&self, limits: Limits) -> Limits {
        let largest = self.ceiling.and(self.list.iter().map(size).max()).unwrap_or(u32::MAX);
        Limits {
            rows: limits.rows.min(largest),
            step_tokens: limits.step_tokens.min(largest),
            step_reads: limits.step_reads.min(largest),
            ..limits
        }
    }
}
