//! Latent attention, in one form for prompts and decoding. Each head's query is carried into the
//! compressed space, all attend to one cached head, and each result is expanded again.

use baton_model::{Config, Latent, LatentWeights};
use rayon::prelude::*;

use crate::backend::{Matrix, Vector};
use crate::kernels::math;
use crate::pass::Pass;
use crate::product::MIN_ROWS;

/// The norms of the compressed vectors do not follow the config's.
const NORM_EPS: f32 = 1e-6;

/// Floats that a token holds between products: its compressed key, and its query before or after
/// expansion.
pub fn held_width(config: &Config, latent: Latent) -> usize {
    config.head_dim + latent.query_rank.max(config.heads * latent.query_width(config))
}

impl Pass {
    /// Takes the compressed queries and keys from the products, and leaves each head's value there.
    pub fn attend_latent(
        &mut self,
        layer: usize,
        latent: Latent,
        weights: &LatentWeights<Vector, Matrix>,
    ) {
        let (tokens, Config { heads, head_dim, .. }) = (self.batch.tokens.len(), &self.config);
        if tokens == 0 {
            return;
        }
        let (Latent { query_rank, rank, plain, rotary_gain, .. }, head_dim) = (latent, *head_dim);
        let (width, query_width) =
            (held_width(&self.config, latent), latent.query_width(&self.config));
        let Self { batch, held, inputs, products, attention, every_row, .. } = self;
        let by_head = || every_row.chunks(tokens).take(*heads);
        let (held, queries) = (held.first(tokens * width), heads * query_width);

        let first = if weights.query.is_some() { query_rank } else { queries };
        held.par_chunks_mut(width).enumerate().with_min_len(MIN_ROWS).for_each(|(token, row)| {
            products.copy_row(token, row);
            row[..first + head_dim].rotate_right(head_dim);
            math::rms_norm(&mut row[..rank], &weights.norm, NORM_EPS);
        });
        if let Some((norm, expansion)) = &weights.query {
            inputs.fill(tokens, &expansion[0], |token, row| {
                row.copy_from_slice(&held[token * width + head_dim..][..query_rank]);
                math::rms_norm(row, norm, NORM_EPS);
            });
            products.multiply(inputs, expansion.iter().zip(by_head()));
            let rows = held.par_chunks_mut(width).enumerate().with_min_len(MIN_ROWS);
            rows.for_each(|(token, row)| products.copy_row(token, &mut row[head_dim..]));
        }

        let key = |token: usize| &held[token * width..][..head_dim];
        let query = |token: usize, head: usize| {
            &held[token * width + head_dim + head * query_width..][..query_width]
        };
        inputs.fill(heads * tokens, &weights.keys[0], |index, row| {
            row.copy_from_slice(&query(index % tokens, index / tokens)[..plain]);
        });
        products.multiply(inputs, weights.keys.iter().zip(by_head()));
        attention.run(batch, layer, |token, row, turns| {
            for (head, out) in row.chunks_exact_mut(head_dim).enumerate() {
                // The queries are followed by the key, and by the key again as the value.
                if head < *heads {
                    products.copy_job_row(head, token, out);
                    out[rank..].copy_from_slice(&query(token, head)[plain..]);
                } else {
                    out.copy_from_slice(key(token));
                }
                math::rotate_neighbours(&mut out[rank..], turns, rotary_gain);
            }
        });

        inputs.fill(heads * tokens, &weights.values[0], |index, row| {
            row.copy_from_slice(&attention.attended(batch, index % tokens, index / tokens)[..rank]);
        });
        products.multiply(inputs, weights.values.iter().zip(by_head()));
    }
}
