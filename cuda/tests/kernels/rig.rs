//! One layer on both back ends, and steps to run on them.

use std::ops::Range;

use baton_cpu::Cpu;
use baton_cuda::Cuda;
use baton_model::{
    Backend, Chunk, Input, Limits, Page, Picked, Read, Result, Row, Snapshots, Step,
};

use crate::layer::{Block, CONTEXT, Layer, Shapes};

const ROWS: u32 = 260;
/// Rows past these get only one page of the GPU's.
const LONG_ROWS: u32 = 16;

/// New tokens of the sequence in one row, by position.
#[derive(Clone)]
pub struct Slice {
    pub row: u32,
    pub positions: Range<u32>,
    pub reads: Vec<Read>,
    /// Its one token is the one last drawn.
    pub sampled: bool,
    /// Its tokens embed as NaN.
    pub poisoned: bool,
    pub snapshots: Snapshots,
}

impl Slice {
    pub fn new(row: u32, positions: Range<u32>) -> Self {
        Self {
            row,
            positions,
            reads: Vec::new(),
            sampled: false,
            poisoned: false,
            snapshots: Snapshots::default(),
        }
    }
}

pub struct Rig<B: Backend> {
    pub device: B,
    layer: Layer<B>,
    /// Whether steps wait to be steered.
    pub steered: bool,
    vocab: u32,
    page_tokens: u32,
}

/// The reference and the back end under test.
pub fn rigs(shapes: &Shapes) -> (Rig<Cpu>, Rig<Cuda>) {
    let gpu = Cuda::new(&shapes.config(), 0, 1).unwrap().with_fp8_cache(shapes.fp8_cache).unwrap();
    (Rig::new(shapes, Cpu::new(&shapes.config(), 1).unwrap()), Rig::new(shapes, gpu))
}

impl<B: Backend> Rig<B> {
    fn new(shapes: &Shapes, mut device: B) -> Self {
        let (layer, page_tokens) =
            (Layer::new(shapes, &mut device).unwrap(), device.profile().page_tokens);
        let pages = (LONG_ROWS * CONTEXT + ROWS * 64) / page_tokens;
        device
            .reserve(&Limits {
                rows: ROWS,
                pages,
                context: CONTEXT,
                step_tokens: shapes.step_tokens,
                step_reads: 300,
                snapshots: 8,
            })
            .unwrap();
        let tactics = device.tune().unwrap();
        device.set_tactics(&tactics).unwrap();
        Self { device, layer, steered: false, vocab: shapes.vocab as u32, page_tokens }
    }

    /// A row's pages are scattered among the others'.
    pub fn page(&self, row: u32, index: u32) -> Page {
        let short = 64 / self.page_tokens;
        Page(if index < short {
            row * short + index
        } else {
            ROWS * short + (index - short) * LONG_ROWS + row
        })
    }

    pub fn launch(&mut self, block: Block, slices: &[Slice]) {
        self.try_launch(block, slices).unwrap();
    }

    pub fn try_launch(&mut self, block: Block, slices: &[Slice]) -> Result<()> {
        let chunk = |slice: &Slice| {
            let Slice { row, positions: Range { start, end }, .. } = *slice;
            let ids = (start..end).map(|position| match slice.poisoned {
                true => self.vocab - 1,
                false => (position * 7919 + row * 104_729 + position / 50) % (self.vocab - 1),
            });
            let pages = start.div_ceil(self.page_tokens)..end.div_ceil(self.page_tokens);
            Chunk {
                row: Row(row),
                cached: start,
                input: if slice.sampled { Input::Sampled } else { Input::Tokens(ids.collect()) },
                new_pages: pages.map(|index| self.page(row, index)).collect(),
                reads: slice.reads.clone(),
                snapshots: slice.snapshots,
            }
        };
        let step = Step {
            chunks: slices.iter().map(chunk).collect(),
            group_tokens: 0,
            steered: self.steered,
        };
        self.device.launch(&step, &|device| self.layer.forward(block, device))
    }

    /// Runs the experts' products by the same pair of candidates at every size.
    pub fn force_tactics(&mut self, tactics: [u8; 2]) {
        self.device.set_tactics(&tactics).unwrap();
    }

    pub fn finish(&mut self) -> Vec<Picked> {
        self.device.finish().unwrap()
    }

    /// The residual stream after `block`.
    pub fn residual(&mut self, block: Block, slices: &[Slice]) -> Vec<f32> {
        self.launch(block, slices);
        self.finish();
        self.device.residual().unwrap()
    }
}
