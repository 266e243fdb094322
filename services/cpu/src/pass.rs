//! The activations of the step that is running, and the operations that carry them forward.

use std::sync::Arc;

use baton_model::{
    Config, DeltaWeights, HeadNorms, Limits, Link, Parallelism, Picked, Result, Steering, Step,
    Weight,
};
use half::bf16;
use rayon::prelude::*;

use crate::attention::Attention;
use crate::backend::{Matrix, Vector};
use crate::batch::Batch;
use crate::buffer::Buffer;
use crate::kernels::math;
use crate::load::Load;
use crate::product::{Inputs, MIN_ROWS, Products};
use crate::recurrence::Recurrence;
use crate::routes::{Routes, Visits};
use crate::sampler;
use crate::workspace::Workspace;

/// The way to the other ranks, if there are any.
pub type Group<'a> = Option<&'a mut Link<Pass>>;

pub struct Pass {
    pub config: Config,
    pub batch: Batch,
    pub stream: Buffer,
    pub inputs: Inputs,
    pub products: Products,
    pub attention: Attention,
    pub recurrence: Option<Recurrence>,
    /// Whether the layer that is running has recurred, and not attended.
    recurred: bool,
    /// For the projection that is about to be attended.
    pub bias: Option<Vector>,
    pub load: Arc<Load>,
    /// Layers that have routed in this step.
    pub routed: usize,
    /// The weight of the shared expert for each token.
    pub shares: Vec<f32>,
    pub routes: Routes,
    pub visits: Visits,
    /// Rows as wide as the stream: after a dispatch the tokens that arrived, after a combine one
    /// for each slot, and round an all-reduce one for each token.
    pub exchanged: Buffer,
    /// Tokens that the last dispatch brought.
    pub arrivals: usize,
    /// `0, 1, 2, ...`, to pick every input row.
    pub every_row: Vec<u32>,
    /// A row for each token that outlasts a product: latent queries, or the shared expert's output.
    pub held: Buffer,
    pub picks: Vec<Picked>,
}

impl Pass {
    pub fn new(config: &Config, limits: &Limits) -> Result<Self> {
        let workspace = Workspace::plan(config, limits);
        let mut pass = Self {
            config: config.clone(),
            batch: Batch::new(limits),
            stream: Buffer::default(),
            inputs: Inputs::default(),
            products: Products::default(),
            attention: Attention::new(config, limits)?,
            recurrence: config.recurrent.map(|shape| Recurrence::new(shape, limits)).transpose()?,
            recurred: false,
            bias: None,
            load: Arc::new(Load::new(config)),
            routed: 0,
            shares: Vec::new(),
            routes: Routes::default(),
            visits: Visits::default(),
            exchanged: Buffer::default(),
            arrivals: 0,
            every_row: (0..workspace.rows as u32).collect(),
            held: Buffer::default(),
            picks: Vec::new(),
        };
        pass.stream.reserve(workspace.stream)?;
        pass.inputs.buffer.reserve(workspace.inputs)?;
        pass.products.buffer.reserve(workspace.products)?;
        pass.exchanged.reserve(workspace.exchanged)?;
        pass.held.reserve(workspace.held)?;
        Ok(pass)
    }

    pub fn begin(&mut self, step: &Step) {
        self.batch.begin(step);
        self.attention.begin(&self.batch);
        self.picks.clear();
        (self.routed, self.recurred) = (0, false);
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
        let bias = self.bias.take();
        if self.batch.tokens.is_empty() {
            return;
        }
        let Config { heads, kv_heads, head_dim, norm_eps, .. } = self.config;
        self.attention.run(&self.batch, layer, |token, row, turns| {
            self.products.copy_row(token, row);
            math::add_scaled(row, 1.0, bias.as_deref().unwrap_or_default());
            for (index, head) in row.chunks_exact_mut(head_dim).enumerate().take(heads + kv_heads) {
                if let Some(HeadNorms { query, key }) = norms {
                    math::rms_norm(head, if index < heads { query } else { key }, norm_eps);
                }
                math::rotate(head, turns);
            }
        });
    }

    pub fn recur(&mut self, layer: usize, norm: &[f32], weights: &DeltaWeights<Vector, Matrix>) {
        let tokens = self.batch.tokens.len();
        let Some(mut recurrence) = self.recurrence.take_if(|_| tokens > 0) else { return };
        self.project(norm, &weights.gates);
        recurrence.take_gates(tokens, &self.products);
        self.project(norm, &weights.projection);
        recurrence.run(&self.batch, layer, &self.products, weights, self.config.norm_eps);
        (self.recurrence, self.recurred) = (Some(recurrence), true);
    }

    pub fn add_attended(&mut self, output: &[Weight], group: Group) -> Result<()> {
        let Self { config, batch, attention, inputs, products, recurred, .. } = self;
        let recurrence = self.recurrence.as_ref().filter(|_| std::mem::take(recurred));
        inputs.fill(batch.tokens.len(), &output[0], |token, row| {
            if let Some(recurrence) = recurrence {
                return recurrence.copy_row(batch.tokens.len(), token, row);
            } else if config.latent.is_some() {
                return products.copy_row(token, row);
            }
            for (head, out) in row.chunks_exact_mut(config.head_dim).enumerate() {
                out.copy_from_slice(attention.attended(batch, token, head));
            }
            row.iter_mut()
                .zip(attention.gates(token))
                .for_each(|(x, &gate)| *x *= math::sigmoid(gate));
        });
        self.multiply(self.batch.tokens.len(), output);
        self.add(group, |pass, token, row| pass.products.copy_row(token, row))
    }

    /// Leaves each read's logits in the products.
    pub fn read(&mut self, norm: &[f32], head: &[Weight]) {
        let tokens: Vec<usize> = self.batch.reads.iter().map(|&(token, _)| token).collect();
        self.normalize(tokens.len(), |read| tokens[read], norm, &head[0]);
        self.multiply(tokens.len(), head);
    }

    pub fn pick(&mut self, steerings: &[Steering]) {
        let Self { config, batch, products, picks, .. } = self;
        let answers = batch.reads.par_iter().enumerate().map_init(
            || vec![0.0; config.vocab],
            |logits, (index, (token, read))| {
                products.copy_row(index, logits);
                logits.iter_mut().for_each(|logit| *logit *= config.logit_scale);
                let steering = steerings.iter().find(|steering| steering.read as usize == index);
                sampler::pick(logits, read, steering, batch.tokens[*token].position as u32)
            },
        );
        answers.collect_into_vec(picks);
        batch.remember(picks);
    }

    /// Fills `rows` input rows with the normed stream of the tokens that `token` names.
    pub fn normalize(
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

    /// Adds to the stream the row that `output` writes for each token, summed over the group if
    /// each rank has only a part of it. `output` may read neither the stream nor `exchanged`.
    pub fn add(
        &mut self,
        group: Group,
        output: impl Fn(&Self, usize, &mut [f32]) + Sync,
    ) -> Result<()> {
        let Config { shard, hidden, residual_scale, .. } = self.config;
        let floats = self.batch.tokens.len() * hidden;
        let Some(link) = group.filter(|_| shard.parallelism == Parallelism::Tensor) else {
            let mut stream = std::mem::take(&mut self.stream);
            add_rows(&self.config, stream.first(floats), |token, row| output(self, token, row));
            self.stream = stream;
            return Ok(());
        };
        let mut parts = std::mem::take(&mut self.exchanged);
        let rows = parts.first(floats).par_chunks_mut(hidden).enumerate();
        rows.with_min_len(MIN_ROWS).for_each(|(token, row)| output(self, token, row));
        self.exchanged = parts;
        link.all_reduce(self)?;
        math::add_scaled(self.stream.first(floats), residual_scale, self.exchanged.all());
        Ok(())
    }
}

/// Adds to each token's row of `stream` the one that `output` writes.
pub fn add_rows(config: &Config, stream: &mut [f32], output: impl Fn(usize, &mut [f32]) + Sync) {
    stream.par_chunks_mut(config.hidden).enumerate().with_min_len(MIN_ROWS).for_each_init(
        || vec![0.0; config.hidden],
        |added, (token, row)| {
            output(token, added);
            math::add_scaled(row, config.residual_scale, added);
        },
    );
}
