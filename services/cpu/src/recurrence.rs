//! One recurrent layer across threads, a key head to each, and the slots that keep its state: one
//! for each row, and then the snapshots.

use std::sync::Arc;

use baton_model::{CacheLayout, DeltaWeights, Limits, Recurrent, Result, Snapshot};
use rayon::prelude::*;

use crate::backend::{Matrix, Vector};
use crate::batch::Batch;
use crate::buffer::Buffer;
use crate::kernels::delta::{KeyHead, channels, state_floats};
use crate::product::{MIN_ROWS, Products};
use crate::store::Store;

pub struct Recurrence {
    shape: Recurrent,
    rows: usize,
    pub states: Arc<Store>,
    /// Token by token.
    gates: Buffer,
    projected: Buffer,
    /// By key head, then token, so that each thread writes one run of memory.
    results: Buffer,
}

impl Recurrence {
    pub fn new(shape: Recurrent, limits: &Limits) -> Result<Self> {
        let layout = CacheLayout {
            format: "cpu-f32".into(),
            page_tokens: 0,
            head_bytes: Self::slot_bytes(shape) / shape.key_heads,
            heads: shape.first_key_head..shape.first_key_head + shape.key_heads,
        };
        let rows = limits.rows as usize;
        let states = Arc::new(Store::new(layout, shape.layers, rows + limits.snapshots as usize)?);
        let mut buffers: [Buffer; 3] = Default::default();
        for (buffer, width) in buffers.iter_mut().zip(Self::token_floats(shape)) {
            buffer.reserve(limits.step_tokens as usize * width)?;
        }
        let [gates, projected, results] = buffers;
        Ok(Self { shape, rows, states, gates, projected, results })
    }

    pub fn slot_bytes(shape: Recurrent) -> usize {
        shape.layers * shape.key_heads * state_floats(shape) * size_of::<f32>()
    }

    /// Floats of a token's gates, of its projection and of its results.
    pub fn token_floats(shape: Recurrent) -> [usize; 3] {
        [2 * shape.group(), shape.group_width(), shape.group() * shape.value_dim]
            .map(|width| width * shape.key_heads)
    }

    /// Keeps the gates, which the next product would overwrite.
    pub fn take_gates(&mut self, tokens: usize, products: &Products) {
        copy_rows(products, &mut self.gates, tokens, Self::token_floats(self.shape)[0]);
    }

    /// Takes the projection from `products`, and each chunk through its sequence's state.
    pub fn run(
        &mut self,
        batch: &Batch,
        layer: usize,
        products: &Products,
        weights: &DeltaWeights<Vector, Matrix>,
        norm_eps: f32,
    ) {
        let (shape, tokens) = (self.shape, batch.tokens.len());
        let [gates, projected, results] = Self::token_floats(shape);
        copy_rows(products, &mut self.projected, tokens, projected);
        let outs = self.results.first(tokens * results);
        let outs = outs.par_chunks_mut(tokens * results / shape.key_heads);
        let mut layer = self.states.layer(layer);
        let heads = layer.heads().zip(outs).enumerate().with_max_len(1);
        heads.for_each(|(index, (slots, out))| {
            let (head, size) = (key_head(shape, weights, norm_eps, index), state_floats(shape));
            let slot = |at: usize| at * size..(at + 1) * size;
            let snapshot = |snapshot: Snapshot| slot(self.rows + snapshot.0 as usize);
            let mut outs = out.chunks_exact_mut(results / shape.key_heads);
            let mut scratch = vec![0.0; channels(shape)];
            for (chunk, snapshots) in batch.chunks.iter().zip(&batch.snapshots) {
                let first = batch.tokens[chunk.start];
                let own = slot(first.row.0 as usize);
                if first.position == 0 {
                    slots[own.clone()].fill(0.0);
                } else if let Some(from) = snapshots.restore {
                    slots.copy_within(snapshot(from), own.start);
                }
                for (done, (token, out)) in (1..).zip(chunk.clone().zip(&mut outs)) {
                    let rows = [(&self.projected, projected), (&self.gates, gates)].map(
                        |(buffer, width)| {
                            part(&buffer.all()[token * width..][..width], shape, index)
                        },
                    );
                    head.advance(&mut slots[own.clone()], rows, &mut scratch, out);
                    if let Some(save) = snapshots.save.filter(|save| save.tokens == done) {
                        slots.copy_within(own.clone(), snapshot(save.to).start);
                    }
                }
            }
        });
    }

    /// Writes the results of one of `tokens` tokens, for all heads.
    pub fn copy_row(&self, tokens: usize, token: usize, row: &mut [f32]) {
        let width = row.len() / self.shape.key_heads;
        for (head, out) in row.chunks_exact_mut(width).enumerate() {
            out.copy_from_slice(&self.results.all()[(head * tokens + token) * width..][..width]);
        }
    }
}

fn copy_rows(products: &Products, to: &mut Buffer, tokens: usize, width: usize) {
    let rows = to.first(tokens * width).par_chunks_mut(width).enumerate();
    rows.with_min_len(MIN_ROWS).for_each(|(token, row)| products.copy_row(token, row));
}

/// One key head's part of something that all have an equal part of.
fn part(all: &[f32], shape: Recurrent, head: usize) -> &[f32] {
    let size = all.len() / shape.key_heads;
    &all[head * size..][..size]
}

fn key_head(
    shape: Recurrent,
    weights: &DeltaWeights<Vector, Matrix>,
    norm_eps: f32,
    head: usize,
) -> KeyHead<'_> {
    let keys = shape.key_heads * shape.key_dim * shape.taps;
    let (all, part) = (&weights.convolution, |all| part(all, shape, head));
    let convolution = [&all[..keys], &all[keys..2 * keys], &all[2 * keys..]].map(part);
    let (decay, bias) = (part(&weights.decay), part(&weights.bias));
    KeyHead { shape, convolution, decay, bias, norm: &weights.norm, norm_eps }
}
