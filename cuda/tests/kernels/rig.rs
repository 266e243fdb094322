//! One layer of synthetic weights on both back ends, and steps to run on them.
//!
//! Embeddings and norm weights are signed powers of two. So a normed row loses nothing to FP8 and
//! bf16 but one factor, both back ends pick the same experts, and tolerances can be tight.

use std::ops::Range;

use baton_cpu::Cpu;
use baton_cuda::Cuda;
use baton_model::seeded::{vector, weight};
use baton_model::{
    Backend, Chunk, Config, Dtype, ExpertGroups, HeadNorms, Input, Latent, LatentWeights, Limits,
    MlpWeights, Page, Picked, Read, Recurrent, Result, Routing, Row, Shard, Snapshots, Step,
    Tensor, Weight,
};
use half::bf16;

use crate::delta::{self, Delta};

const ROWS: u32 = 260;
const CONTEXT: u32 = 4096;
/// Rows past these get only one page of the GPU's.
const LONG_ROWS: u32 = 16;

#[derive(Clone, Copy, Debug)]
pub struct Shapes {
    pub dtype: Dtype,
    pub vocab: usize,
    pub hidden: usize,
    pub inner: usize,
    /// Query heads, KV heads and their size.
    pub heads: [usize; 3],
    pub head_norms: bool,
    /// Heads have gates, and only a quarter of their channels turn.
    pub gated: bool,
    pub fp8_cache: bool,
    pub step_tokens: u32,
    pub routing: Routing,
    pub expert_groups: Option<ExpertGroups>,
    /// Whether there is a shared expert, and whether it has a gate.
    pub shared: [bool; 2],
    pub latent: Option<Latent>,
    pub recurrent: Option<Recurrent>,
}

#[derive(Clone, Copy, Debug)]
pub enum Block {
    Embed,
    Attention,
    Recurrent,
    Dense,
    Experts,
    /// A router with the wrong layer's MLPs.
    Mismatched,
    Sample,
}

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

impl Shapes {
    fn config(&self) -> Config {
        let [heads, kv_heads, head_dim] = self.heads;
        let pairs = (head_dim - self.latent.map_or(0, |latent| latent.rank))
            / if self.gated { 8 } else { 2 };
        Config {
            shard: Shard::ALONE,
            first_kv_head: 0,
            gated: self.gated,
            recurrent: self.recurrent,
            expert_layers: 1,
            expert_groups: self.expert_groups,
            shared_inner: if self.shared[0] { self.inner } else { 0 },
            shared_gated: self.shared[1],
            latent: self.latent,
            dense_inner: self.inner,
            vocab: self.vocab,
            hidden: self.hidden,
            layers: 3,
            heads,
            kv_heads,
            head_dim,
            max_context: CONTEXT as usize,
            norm_eps: 1e-6,
            rotary_frequencies: (0..pairs)
                .map(|i| 1e4f32.powf(-(i as f32) / pairs as f32))
                .collect(),
            attention_scale: 1.5 / (head_dim as f32).sqrt(),
            embedding_scale: 2.0,
            residual_scale: 0.75,
            logit_scale: 1.25,
            routing: Some(Routing { inner: self.inner, ..self.routing }),
        }
    }

    /// Each 128 channels of a token have a size of their own, so that a misplaced scale shows. The last
    /// token is NaN.
    fn table(&self) -> Weight {
        let (mut random, mut size) = (fastrand::Rng::with_seed(1), 1.0);
        let values = (0..self.vocab * self.hidden).flat_map(|index| {
            if (index % self.hidden).is_multiple_of(128) {
                size = if self.hidden > 128 { [0.5, 1.0, 2.0][random.usize(..3)] } else { 1.0 };
            }
            size = if index / self.hidden == self.vocab - 1 { f32::NAN } else { size };
            bf16::from_f32(if random.bool() { size } else { -size }).to_le_bytes()
        });
        let bytes = values.collect::<Vec<_>>().into();
        Weight {
            values: Tensor { dtype: Dtype::Bf16, rows: self.vocab, cols: self.hidden, bytes },
            scales: vec![],
        }
    }

    pub fn norm(&self) -> Vec<f32> {
        (0..self.hidden).map(|channel| [1.0, 0.5, 2.0][channel % 7 % 3]).collect()
    }

    pub fn router(&self) -> Weight {
        let logits = self.routing.experts + usize::from(self.shared[1]);
        weight("router", Dtype::Bf16, logits, self.hidden, 1.0)
    }

    fn mlp(&self, name: usize) -> MlpWeights {
        let part = |part, rows, cols| weight(&format!("{part}{name}"), self.dtype, rows, cols, 1.0);
        let Self { hidden, inner, .. } = *self;
        MlpWeights {
            gate: part("gate", inner, hidden),
            up: part("up", inner, hidden),
            down: part("down", hidden, inner),
        }
    }
}

struct Layer<B: Backend> {
    table: B::Matrix,
    norm: B::Vector,
    qkv: B::Matrix,
    head_norms: Option<HeadNorms<B::Vector>>,
    latent: Option<LatentWeights<B::Vector, B::Matrix>>,
    delta: Option<Delta<B>>,
    output: B::Matrix,
    dense: B::Mlps,
    router: B::Matrix,
    bias: Option<B::Vector>,
    experts: B::Mlps,
    head: B::Matrix,
}

impl<B: Backend> Layer<B> {
    fn new(shapes: &Shapes, device: &mut B) -> Result<Self> {
        let Shapes { dtype, vocab, hidden, heads: [heads, kv_heads, size], routing, .. } = *shapes;
        let (qkv, value) = match shapes.latent {
            Some(Latent { query_rank: 0, value, .. }) => {
                (vec![("q", heads * 192), ("k", size)], value)
            }
            Some(Latent { query_rank, value, .. }) => (vec![("q", query_rank), ("k", size)], value),
            None => {
                let mut parts =
                    vec![("q", heads * size), ("k", kv_heads * size), ("v", kv_heads * size)];
                parts.extend(shapes.gated.then_some(("gates", heads * size)));
                (parts, size)
            }
        };
        let qkv = qkv.into_iter().map(|(name, rows)| weight(name, dtype, rows, hidden, 0.8));
        let experts = routing.experts + usize::from(shapes.shared[0]);
        let bias = device.vector(&vector("bias", routing.experts, -0.5))?;
        let query = device.vector(&vector("query", size, 1.0))?;
        let key = device.vector(&vector("key", size, 1.0))?;
        Ok(Self {
            table: device.matrix(&[shapes.table()])?,
            norm: device.vector(&shapes.norm())?,
            qkv: device.matrix(&qkv.collect::<Vec<_>>())?,
            latent: shapes.latent.map(|latent| Self::latent(shapes, latent, device)).transpose()?,
            delta: shapes.recurrent.map(|shape| delta::layer(shapes, shape, device)).transpose()?,
            bias: shapes.expert_groups.map(|_| bias),
            head_norms: shapes.head_norms.then_some(HeadNorms { query, key }),
            output: device.matrix(&[weight("o", dtype, hidden, heads * value, 1.0)])?,
            dense: device.mlps(&[shapes.mlp(9999)])?,
            router: device.matrix(&[shapes.router()])?,
            experts: device
                .mlps(&(0..experts).map(|expert| shapes.mlp(expert)).collect::<Vec<_>>())?,
            head: device.matrix(&[weight("head", Dtype::Bf16, vocab, hidden, 1.5)])?,
        })
    }

    fn latent(
        shapes: &Shapes,
        latent: Latent,
        device: &mut B,
    ) -> Result<LatentWeights<B::Vector, B::Matrix>> {
        let (Latent { query_rank, rank, plain, value, .. }, heads) = (latent, shapes.heads[0]);
        let each = |name, rows, cols, gain| -> Vec<_> {
            (0..heads)
                .map(|head| weight(&format!("{name}{head}"), shapes.dtype, rows, cols, gain))
                .collect()
        };
        let mut query = None;
        if query_rank > 0 {
            let expansion = weight("expansion", shapes.dtype, heads * 192, query_rank, 0.8);
            query = Some((
                device.vector(&vector("query", query_rank, 1.0))?,
                device.matrix(&[expansion])?,
            ));
        }
        Ok(LatentWeights {
            query,
            norm: device.vector(&vector("key", rank, 1.0))?,
            keys: device.matrix(&each("keys", rank, plain, 0.8))?,
            values: device.matrix(&each("values", value, rank, 1.0))?,
        })
    }

    fn forward(&self, block: Block, device: &mut B) -> Result<()> {
        device.embed(&self.table)?;
        match block {
            Block::Embed => Ok(()),
            Block::Attention => {
                device.project(&self.norm, &self.qkv)?;
                match &self.latent {
                    Some(latent) => device.attend_latent(1, latent)?,
                    None => device.attend(1, self.head_norms.as_ref())?,
                }
                device.add_attended(&self.output)
            }
            Block::Recurrent => {
                let (weights, output) = self.delta.as_ref().expect("the shapes are recurrent");
                device.recur(1, &self.norm, weights)?;
                device.add_attended(output)
            }
            Block::Dense => device.add_dense(&self.norm, &self.dense),
            Block::Experts => {
                device.route(&self.norm, &self.router, self.bias.as_ref())?;
                device.add_experts(&self.experts)
            }
            Block::Mismatched => {
                device.route(&self.norm, &self.router, None)?;
                device.add_experts(&self.dense)
            }
            Block::Sample => device.sample(&self.norm, &self.head),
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
