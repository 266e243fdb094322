//! One layer's attention across threads: from projected heads, through the cache, to one row of
//! attended values for each token.

use std::sync::Arc;

use baton_model::{Config, Limits, Result};
use pulp::Arch;
use rayon::prelude::*;

use crate::batch::Batch;
use crate::buffer::{Buffer, LINE};
use crate::cache::{Head, PAGE_TOKENS, cache};
use crate::kernels::attend::{Attend, MAX_QUERIES, Query};
use crate::product::MIN_ROWS;
use crate::store::Store;

pub struct Attention {
    config: Config,
    arch: Arch,
    pub cache: Arc<Store>,
    /// The sine and cosine of each token's rotary angles.
    turns: Vec<(f32, f32)>,
    /// For each token its queries, keys and values, and any gates.
    projected: Buffer,
    /// By KV head, then token, then query head, so that each thread writes one run of memory.
    attended: Buffer,
}

impl Attention {
    pub fn new(config: &Config, limits: &Limits) -> Result<Self> {
        let (mut projected, mut attended) = (Buffer::default(), Buffer::default());
        let tokens = limits.step_tokens as usize;
        projected.reserve(tokens * projected_width(config))?;
        attended.reserve(tokens * attended_width(config))?;
        let (cache, turns) = (Arc::new(cache(config, limits.pages)?), Vec::new());
        Ok(Self { config: config.clone(), arch: Arch::new(), cache, turns, projected, attended })
    }

    /// Floats of workspace for each token of a step.
    pub fn token_floats(config: &Config) -> usize {
        projected_width(config) + attended_width(config) + config.head_dim
    }

    /// Works out the angles that every layer of the step shares.
    pub fn begin(&mut self, batch: &Batch) {
        self.turns.clear();
        for token in &batch.tokens {
            let angles = self.config.rotary_frequencies.iter().map(|f| f * token.position as f32);
            self.turns.extend(angles.map(f32::sin_cos));
        }
    }

    /// `prepare` writes a token's rotated queries, keys and values, given its turns.
    pub fn run(
        &mut self,
        batch: &Batch,
        layer: usize,
        prepare: impl Fn(usize, &mut [f32], &[(f32, f32)]) + Sync,
    ) {
        let width = projected_width(&self.config);
        let rows = self.projected.first(batch.tokens.len() * width).par_chunks_mut(width);
        let rows = rows.zip(self.turns.par_chunks(self.config.rotary_frequencies.len()));
        let rows = rows.enumerate().with_min_len(MIN_ROWS);
        rows.for_each(|(token, (row, turns))| prepare(token, row, turns));

        let (config, arch, projected) = (&self.config, self.arch, self.projected.all());
        let floats = batch.tokens.len() * attended_width(config);
        let outs = self.attended.first(floats).par_chunks_mut(floats / config.kv_heads);
        let mut layer = self.cache.layer(layer);
        let heads = layer.heads().zip(outs).enumerate().with_max_len(1);
        heads.for_each(|(index, (floats, out))| {
            let (mut head, group) =
                (Head::new(floats, config), Group { config, batch, projected, index });
            group.store(&mut head);
            group.attend(arch, &head, out);
        });
    }

    /// What one of a token's heads attended to.
    pub fn attended(&self, batch: &Batch, token: usize, head: usize) -> &[f32] {
        let Config { heads, kv_heads, head_dim, .. } = self.config;
        let (group, width) = (heads / kv_heads, head_dim.next_multiple_of(LINE));
        let query = (head / group * batch.tokens.len() + token) * group + head % group;
        &self.attended.all()[query * width..][..head_dim]
    }

    /// A token's gates, which are none unless the model is gated.
    pub fn gates(&self, token: usize) -> &[f32] {
        let (Config { heads, kv_heads, head_dim, .. }, width) =
            (&self.config, projected_width(&self.config));
        &self.projected.all()[token * width..][(heads + 2 * kv_heads) * head_dim..width]
    }
}

fn projected_width(config: &Config) -> usize {
    let gates = if config.gated { config.heads } else { 0 };
    (config.heads + 2 * config.kv_heads + gates) * config.head_dim
}

fn attended_width(config: &Config) -> usize {
    config.heads * config.head_dim.next_multiple_of(LINE)
}

/// One KV head with the query heads that share it.
struct Group<'a> {
    config: &'a Config,
    batch: &'a Batch,
    projected: &'a [f32],
    index: usize,
}

impl Group<'_> {
    fn projected(&self, token: usize, head: usize) -> &[f32] {
        let head_dim = self.config.head_dim;
        &self.projected[token * projected_width(self.config) + head * head_dim..][..head_dim]
    }

    fn store(&self, head: &mut Head) {
        let key = self.config.heads + self.index;
        let value = key + self.config.kv_heads;
        for (index, &token) in self.batch.tokens.iter().enumerate() {
            let page = self.batch.pages(token)[token.position / PAGE_TOKENS];
            let slot = token.position % PAGE_TOKENS;
            head.write(page, slot, self.projected(index, key), self.projected(index, value));
        }
    }

    fn attend(&self, arch: Arch, head: &Head, mut out: &mut [f32]) {
        let (size, tokens) = (self.config.heads / self.config.kv_heads, &self.batch.tokens);
        let mut tiles = Vec::new();
        for chunk in &self.batch.chunks {
            let own;
            (own, out) = out.split_at_mut(chunk.len() * size * head.width);
            let firsts = (chunk.start * size..).step_by(MAX_QUERIES);
            tiles.extend(own.chunks_mut(MAX_QUERIES * head.width).zip(firsts));
        }
        tiles.into_par_iter().for_each_init(Vec::new, |scratch, (out, first)| {
            let count = out.len() / head.width;
            let mut queries = [Query::default(); MAX_QUERIES];
            for (query, index) in queries.iter_mut().zip(first..first + count) {
                let channels = self.projected(index / size, self.index * size + index % size);
                *query = Query { channels, visible: tokens[index / size].position + 1 };
            }
            let pages = self.batch.pages(tokens[(first + count - 1) / size]);
            let (queries, scale) = (&queries[..count], self.config.attention_scale);
            arch.dispatch(Attend { head, pages, queries, scale, scratch, out });
        });
    }
}
