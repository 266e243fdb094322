//! Weights on the GPU, and their way there: threads tile them into one pinned buffer while the
//! other is copied.

use baton_model::{Error, MlpWeights, Result, Weight};
use rayon::prelude::*;

use crate::driver::{Buffer, Gpu, Mark, Pinned};
use crate::tiling::{self, BLOCK, LINE, Panel};

const STAGING_BYTES: usize = 32 << 20;

/// Where one or more matrices of a shape are.
#[derive(Clone, Copy)]
pub struct Matrix {
    /// `Matrices` of `kernels/layout.cuh`: blocks, scales, and panels in each matrix.
    pub fields: [u64; 3],
    pub fp8: bool,
    /// Output channels. A gate and its up count as one.
    pub columns: usize,
    /// Blocks in a panel.
    pub depth: usize,
}

impl Matrix {
    /// Input channels.
    pub fn channels(&self) -> usize {
        self.depth * LINE / if self.fp8 { 1 } else { 2 }
    }
}

/// A layer's experts, or its one dense MLP.
#[derive(Clone, Copy)]
pub struct Mlps {
    pub gate_up: Matrix,
    pub down: Matrix,
    pub count: usize,
}

/// Owns every weight, so that their addresses hold for as long as the back end lives.
pub struct Weights {
    gpu: Gpu,
    buffers: Vec<Buffer>,
    staging: [(Pinned, Mark); 2],
    pub bytes: usize,
}

impl Weights {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let staging = || -> Result<_> { Ok((Pinned::new(gpu, STAGING_BYTES)?, gpu.mark()?)) };
        Ok(Self {
            gpu: gpu.clone(),
            buffers: Vec::new(),
            staging: [staging()?, staging()?],
            bytes: 0,
        })
    }

    fn keep(&mut self, buffer: Buffer, bytes: usize) -> u64 {
        let address = buffer.address();
        self.buffers.push(buffer);
        self.bytes += bytes;
        address
    }

    pub fn vector(&mut self, values: &[f32]) -> Result<u64> {
        Ok(self.keep(Buffer::from_slice(&self.gpu, values)?, size_of_val(values)))
    }

    pub fn matrix(&mut self, parts: &[Weight]) -> Result<Matrix> {
        let columns = parts.iter().map(|part| part.values.rows).sum();
        self.upload(&[tiling::stacked(parts)?], columns)
    }

    pub fn mlps(&mut self, mlps: &[MlpWeights]) -> Result<Mlps> {
        let MlpWeights { gate, down, .. } = &mlps[0];
        if gate.values.dtype != down.values.dtype {
            return Err(Error::Checkpoint(
                "the GPU needs an MLP's weights in one precision".into(),
            ));
        }
        let gated: Vec<_> = mlps.iter().map(|mlp| tiling::gated(&mlp.gate, &mlp.up)).collect();
        let downs = mlps.iter().map(|mlp| tiling::stacked(std::slice::from_ref(&mlp.down)));
        Ok(Mlps {
            gate_up: self.upload(&gated, gate.values.rows)?,
            down: self.upload(&downs.collect::<Result<Vec<_>>>()?, down.values.rows)?,
            count: mlps.len(),
        })
    }

    fn upload(&mut self, matrices: &[Vec<Panel>], columns: usize) -> Result<Matrix> {
        let panels = matrices.concat();
        let (fp8, depth) = (panels[0].fp8(), panels[0].depth()?);
        let (panel_bytes, bytes) = (depth * BLOCK, panels.len() * depth * BLOCK);
        let blocks = Buffer::new(&self.gpu, bytes)?;
        let at_once = STAGING_BYTES / panel_bytes;
        for (index, batch) in panels.chunks(at_once).enumerate() {
            self.staging.swap(0, 1);
            let (pinned, copied) = &mut self.staging[0];
            copied.wait()?;
            let room = pinned.as_mut_bytes().par_chunks_exact_mut(panel_bytes);
            room.zip(batch).for_each(|(blocks, panel)| panel.write(blocks));
            blocks.write(index * at_once * panel_bytes, pinned, batch.len() * panel_bytes)?;
            *copied = self.gpu.mark()?;
        }
        let scales: Vec<_> = panels.iter().flat_map(Panel::scales).collect();
        let scales = if fp8 { self.vector(&scales)? } else { 0 };
        let fields = [self.keep(blocks, bytes), scales, matrices[0].len() as u64];
        Ok(Matrix { fields, fp8, columns, depth })
    }
}
