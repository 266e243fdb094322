//! The activations of the step that is running, and the operations that carry them forward.

use baton_model::{Config, HeadNorms, Limits, MlpWeights, Picked, Result, Routing, Step, Weight};
use half::bf16;
use rayon::prelude::*;

use crate::attention::Attention;
use crate::backend::Vector;
use crate::batch::Batch;
use crate::buffer::Buffer;
use crate::kernels::attend::{MAX_QUERIES, score_stride};
use crate::kernels::math;
use crate::kernels::multiply::BLOCK_ROWS;
use crate::product::{Inputs, MIN_ROWS, Products};
use crate::routes::Routes;
use crate::sampler;

/// The sizes of a pass's buffers, in floats.
pub struct Workspace {
    stream: usize,
    inputs: usize,
    products: usize,
}

impl Workspace {
    /// `inner` is the most MLP channels that one token uses in a layer, padded.
    pub fn plan(config: &Config, inner: usize, limits: &Limits) -> Self {
        let &Config { vocab, hidden, heads, kv_heads, head_dim, .. } = config;
        let Routing { experts, top_k, .. } = config.routing.unwrap_or(Routes::DENSE);
        let (tokens, reads) = (limits.step_tokens as usize, limits.step_reads as usize);
        let out = Products::stride;
        let qkv = out(heads * head_dim) + 2 * out(kv_heads * head_dim);
        let widest = qkv.max(2 * inner).max(top_k * out(hidden)).max(out(experts));
        Self {
            stream: tokens * hidden,
            inputs: tokens * Inputs::stride(hidden.max(heads * head_dim).max(inner)),
            products: (tokens * widest).max(reads * out(vocab)),
        }
    }

    /// All that a pass takes, with each thread's scratch for scores and for sampling.
    pub fn bytes(&self, config: &Config, limits: &Limits, threads: usize) -> usize {
        let attention = limits.step_tokens as usize * Attention::token_floats(config);
        let scratch = MAX_QUERIES * score_stride(limits.context as usize) + 3 * config.vocab;
        let floats = self.stream + self.inputs + self.products + attention + threads * scratch;
        floats * size_of::<f32>() + Batch::bytes(limits)
    }
}

pub struct Pass {
    config: Config,
    batch: Batch,
    stream: Buffer,
    inputs: Inputs,
    products: Products,
    pub attention: Attention,
    routes: Routes,
    /// `0, 1, 2, ...`, to pick every input row.
    every_row: Vec<u32>,
    pub picks: Vec<Picked>,
}

impl Pass {
    pub fn new(config: &Config, limits: &Limits, workspace: &Workspace) -> Result<Self> {
        let mut pass = Self {
            config: config.clone(),
            batch: Batch::new(limits),
            stream: Buffer::default(),
            inputs: Inputs::default(),
            products: Products::default(),
            attention: Attention::new(config, limits)?,
            routes: Routes::default(),
            every_row: (0..limits.step_tokens).collect(),
            picks: Vec::new(),
        };
        pass.stream.reserve(workspace.stream)?;
        pass.inputs.buffer.reserve(workspace.inputs)?;
        pass.products.buffer.reserve(workspace.products)?;
        Ok(pass)
    }

    pub fn begin(&mut self, step: &Step) {
        self.batch.begin(step);
        self.attention.begin(&self.batch);
        self.picks.clear();
    }

    pub fn stream(&mut self) -> &mut [f32] {
        self.stream.first(self.batch.tokens.len() * self.config.hidden)
    }

    pub fn embed(&mut self, table: &Weight) {
        let Config { hidden, embedding_scale, .. } = self.config;
        let stream = self.stream.first(self.batch.tokens.len() * hidden);
        for (row, token) in stream.chunks_exact_mut(hidden).zip(&self.batch.tokens) {
            let stored = &table.values.bytes.as_chunks().0[token.id as usize * hidden..][..hidden];
            for (x, &stored) in row.iter_mut().zip(stored) {
                *x = bf16::from_le_bytes(stored).to_f32() * embedding_scale;
            }
        }
    }

    pub fn project(&mut self, norm: &[f32], matrix: &[Weight]) {
        self.normalize(self.batch.tokens.len(), |token| token, norm, &matrix[0]);
        self.multiply(self.batch.tokens.len(), matrix);
    }

    pub fn attend(&mut self, layer: usize, norms: Option<&HeadNorms<Vector>>) {
        self.attention.run(&self.batch, &self.products, layer, norms);
    }

    pub fn add_attended(&mut self, output: &[Weight]) {
        let Self { batch, attention, inputs, .. } = self;
        inputs.fill(batch.tokens.len(), &output[0], |token, row| {
            attention.copy_row(batch, token, row)
        });
        self.multiply(self.batch.tokens.len(), output);
        self.add(|products, _, token, row| products.copy_row(token, row));
    }

    pub fn add_dense(&mut self, norm: &[f32], mlp: &[MlpWeights]) {
        self.routes.choose(Routes::DENSE, self.batch.tokens.len(), |_, logits| logits.fill(0.0));
        self.add_experts(norm, mlp);
    }

    pub fn route(&mut self, routing: Routing, norm: &[f32], router: &[Weight]) {
        self.project(norm, router);
        let logits = |token, row: &mut [f32]| self.products.copy_row(token, row);
        self.routes.choose(routing, self.batch.tokens.len(), logits);
    }

    pub fn add_experts(&mut self, norm: &[f32], experts: &[MlpWeights]) {
        self.normalize(self.batch.tokens.len(), |token| token, norm, &experts[0].gate);
        let Self { inputs, products, routes, .. } = self;
        let visits = || experts.iter().zip(&routes.visitors);
        let gates_and_ups =
            visits().flat_map(|(mlp, by)| [&mlp.gate, &mlp.up].map(|w| (w, &*by.tokens)));
        products.multiply(inputs, gates_and_ups);
        inputs.fill(routes.slots.len(), &experts[0].down, |index, row| {
            let slot = routes.slots[index];
            let [gate, up] = [0, 1].map(|half| products.pieces(2 * slot.expert + half, slot.place));
            for ((out, gate), up) in row.chunks_mut(BLOCK_ROWS).zip(gate).zip(up) {
                math::gated(out, gate, up);
            }
        });
        products.multiply(inputs, visits().map(|(mlp, by)| (&mlp.down, &*by.slots)));
        self.add(|products, routes, token, row| {
            row.fill(0.0);
            for slot in &routes.slots[token * routes.slots_per_token..][..routes.slots_per_token] {
                let pieces = products.pieces(slot.expert, slot.place);
                for (sum, piece) in row.chunks_mut(BLOCK_ROWS).zip(pieces) {
                    math::add_scaled(sum, slot.weight, piece);
                }
            }
        });
    }

    pub fn sample(&mut self, norm: &[f32], head: &[Weight]) {
        let tokens: Vec<usize> = self.batch.reads.iter().map(|&(token, _)| token).collect();
        self.normalize(tokens.len(), |read| tokens[read], norm, &head[0]);
        self.multiply(tokens.len(), head);
        let Self { config, batch, products, picks, .. } = self;
        let answers = batch.reads.par_iter().enumerate().map_init(
            || vec![0.0; config.vocab],
            |logits, (index, (token, read))| {
                products.copy_row(index, logits);
                logits.iter_mut().for_each(|logit| *logit *= config.logit_scale);
                sampler::pick(logits, read, batch.tokens[*token].position as u32)
            },
        );
        answers.collect_into_vec(picks);
        batch.remember(picks);
    }

    /// Fills `rows` input rows with the normed stream of the tokens that `token` names.
    fn normalize(
        &mut self,
        rows: usize,
        token: impl Fn(usize) -> usize + Sync,
        norm: &[f32],
        like: &Weight,
    ) {
        let Config { hidden, norm_eps, .. } = self.config;
        self.inputs.fill(rows, like, |index, row| {
            row.copy_from_slice(&self.stream.all()[token(index) * hidden..][..hidden]);
            math::rms_norm(row, norm, norm_eps);
        });
    }

    fn multiply(&mut self, rows: usize, matrix: &[Weight]) {
        let jobs = matrix.iter().map(|part| (part, &self.every_row[..rows]));
        self.products.multiply(&self.inputs, jobs);
    }

    /// Adds to the stream the row that `output` writes for each token.
    fn add(&mut self, output: impl Fn(&Products, &Routes, usize, &mut [f32]) + Sync) {
        let Config { hidden, residual_scale, .. } = self.config;
        let rows = self.stream.first(self.batch.tokens.len() * hidden).par_chunks_mut(hidden);
        rows.enumerate().with_min_len(MIN_ROWS).for_each_init(
            || vec![0.0; hidden],
            |added, (token, row)| {
                output(&self.products, &self.routes, token, added);
                math::add_scaled(row, residual_scale, added);
            },
        );
    }
}
