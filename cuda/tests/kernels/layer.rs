//! One layer of synthetic weights, and its blocks.
//!
//! Embeddings and norm weights are signed powers of two. So a normed row loses nothing to FP8 and
//! bf16 but one factor, both back ends pick the same experts, and tolerances can be tight.

use baton_model::seeded::{vector, weight};
use baton_model::{
    Backend, Config, Dtype, ExpertGroups, HeadNorms, Latent, LatentWeights, MlpWeights, Recurrent,
    Result, Routing, Shard, Tensor, Weight,
};
use half::bf16;

use crate::delta::{self, Delta};

pub const CONTEXT: u32 = 4096;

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

impl Shapes {
    pub fn config(&self) -> Config {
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

pub struct Layer<B: Backend> {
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
    pub fn new(shapes: &Shapes, device: &mut B) -> Result<Self> {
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

    pub fn forward(&self, block: Block, device: &mut B) -> Result<()> {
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
