//! Matrix products across threads. Several weights are multiplied in one go, each by its own
//! choice of input rows, which serves a fused projection and a layer's experts alike.

use baton_model::Weight;
use pulp::Arch;
use rayon::prelude::*;

use crate::buffer::Buffer;
use crate::kernels::format::{Interleave, MAX_STRIDE};
use crate::kernels::multiply::{BLOCK_ROWS, Block, Multiply};

/// Rows of light work below which a second thread does not pay.
pub const MIN_ROWS: usize = 8;

/// One weight, and the input rows that it multiplies.
pub type Job<'a> = (&'a Weight, &'a [u32]);

/// The rows that go into a product, in the order that its kernel reads.
#[derive(Default)]
pub struct Inputs {
    pub buffer: Buffer,
    pub arch: Arch,
    stride: usize,
}

impl Inputs {
    /// Floats that a row of `cols` takes.
    pub fn stride(cols: usize) -> usize {
        cols.next_multiple_of(MAX_STRIDE)
    }

    /// Has `write` fill each of `rows` rows, for weights of the type and width of `like`.
    pub fn fill(&mut self, rows: usize, like: &Weight, write: impl Fn(usize, &mut [f32]) + Sync) {
        let (arch, cols, dtype) = (self.arch, like.values.cols, like.values.dtype);
        self.stride = Self::stride(cols);
        let rows = self.buffer.first(rows * self.stride).par_chunks_mut(self.stride);
        rows.enumerate().with_min_len(MIN_ROWS).for_each(|(index, row)| {
            write(index, &mut row[..cols]);
            row[cols..].fill(0.0);
            arch.dispatch(Interleave { row, dtype });
        });
    }
}

/// The results of the last [`multiply`](Self::multiply), stored block by block so that each thread
/// writes one run of memory.
#[derive(Default)]
pub struct Products {
    pub buffer: Buffer,
    jobs: Vec<Extent>,
}

struct Extent {
    start: usize,
    rows: usize,
    width: usize,
}

impl Products {
    /// Floats that a result row of `width` takes.
    pub fn stride(width: usize) -> usize {
        width.next_multiple_of(BLOCK_ROWS)
    }

    pub fn multiply<'a>(&mut self, inputs: &Inputs, jobs: impl Iterator<Item = Job<'a>>) {
        self.jobs.clear();
        let (mut blocks, mut end) = (Vec::new(), 0);
        for (weight, picked) in jobs {
            let (rows, width) = (picked.len(), weight.values.rows);
            self.jobs.push(Extent { start: end, rows, width });
            end += rows * Self::stride(width);
            if rows > 0 {
                blocks.extend(
                    (0..width).step_by(BLOCK_ROWS).map(|first| (Block { weight, first }, picked)),
                );
            }
        }
        let mut rest = self.buffer.first(end);
        let tasks = blocks.iter().enumerate().map(|(index, &(block, picked))| {
            let out;
            (out, rest) = std::mem::take(&mut rest).split_at_mut(picked.len() * BLOCK_ROWS);
            let next = blocks.get(index + 1).map_or(block, |(next, _)| *next);
            Multiply {
                block,
                next,
                inputs: inputs.buffer.all(),
                stride: inputs.stride,
                picked,
                out,
            }
        });
        let tasks: Vec<_> = tasks.collect();
        tasks.into_par_iter().with_max_len(1).for_each(|task| inputs.arch.dispatch(task));
    }

    /// The result for the `index`th row of a job, in pieces of [`BLOCK_ROWS`].
    pub fn pieces(&self, job: usize, index: usize) -> impl Iterator<Item = &[f32]> {
        let Extent { start, rows, width } = self.jobs[job];
        let floats = &self.buffer.all()[start + index * BLOCK_ROWS..];
        let piece = move |first| &floats[first * rows..][..BLOCK_ROWS.min(width - first)];
        (0..width).step_by(BLOCK_ROWS).map(piece)
    }

    /// Writes the result for the `index`th row of a job at the start of `out`.
    pub fn copy_job_row(&self, job: usize, index: usize, out: &mut [f32]) {
        for (out, piece) in out.chunks_mut(BLOCK_ROWS).zip(self.pieces(job, index)) {
            out[..piece.len()].copy_from_slice(piece);
        }
    }

    /// Writes the results of all jobs for their `index`th row, end to end.
    pub fn copy_row(&self, index: usize, mut out: &mut [f32]) {
        for (job, extent) in self.jobs.iter().enumerate() {
            self.copy_job_row(job, index, out);
            out = &mut out[extent.width..];
        }
    }
}
