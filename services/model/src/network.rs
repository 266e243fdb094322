//! The one forward pass, and the weights that it runs over. The same structure holds them as they
//! are mapped from the files and as a back end has taken them in: `V` is a vector, `M` a matrix
//! and `E` a layer's MLPs.

use crate::{Backend, DeltaWeights, HeadNorms, LatentWeights, MlpWeights, Result, Weight};

pub(crate) type Mapped = Network<Vec<f32>, Vec<Weight>, Vec<MlpWeights>>;
pub(crate) type MappedLayer = Layer<Vec<f32>, Vec<Weight>, Vec<MlpWeights>>;
pub(crate) type MappedAttention = Attention<Vec<f32>, Vec<Weight>>;
pub(crate) type Loaded<B> =
    Network<<B as Backend>::Vector, <B as Backend>::Matrix, <B as Backend>::Mlps>;

pub(crate) struct Network<V, M, E> {
    pub embedding: M,
    pub layers: Vec<Layer<V, M, E>>,
    pub norm: V,
    /// Absent if tied to the embedding.
    pub head: Option<M>,
}

pub(crate) struct Layer<V, M, E> {
    pub attention: Attention<V, M>,
    pub feed_forward: FeedForward<V, M, E>,
}

pub(crate) struct Attention<V, M> {
    pub norm: V,
    pub mixer: Mixer<V, M>,
    pub output: M,
}

/// How a token learns of those before it.
pub(crate) enum Mixer<V, M> {
    Heads { qkv: M, bias: Option<V>, norms: Option<HeadNorms<V>> },
    Latent { qkv: M, weights: LatentWeights<V, M> },
    Delta(DeltaWeights<V, M>),
}

pub(crate) struct FeedForward<V, M, E> {
    pub norm: V,
    /// Absent in a dense layer.
    pub router: Option<M>,
    /// Present if experts are routed in groups.
    pub bias: Option<V>,
    pub mlps: E,
}

/// Runs the step that `device` holds, from tokens to picks.
pub(crate) fn forward<B: Backend>(network: &Loaded<B>, device: &mut B) -> Result<()> {
    device.embed(&network.embedding)?;
    let mut recurred = 0;
    for (index, Layer { attention, feed_forward }) in network.layers.iter().enumerate() {
        match &attention.mixer {
            Mixer::Heads { qkv, bias, norms } => {
                device.project(&attention.norm, qkv)?;
                bias.iter().try_for_each(|bias| device.add_bias(bias))?;
                device.attend(index - recurred, norms.as_ref())?;
            }
            Mixer::Latent { qkv, weights } => {
                device.project(&attention.norm, qkv)?;
                device.attend_latent(index - recurred, weights)?;
            }
            Mixer::Delta(weights) => {
                device.recur(recurred, &attention.norm, weights)?;
                recurred += 1;
            }
        }
        device.add_attended(&attention.output)?;

        let FeedForward { norm, router, bias, mlps } = feed_forward;
        match router {
            Some(router) => {
                device.route(norm, router, bias.as_ref())?;
                device.add_experts(mlps)?;
            }
            None => device.add_dense(norm, mlps)?,
        }
    }
    device.sample(&network.norm, network.head.as_ref().unwrap_or(&network.embedding))
}

impl Mapped {
    /// Hands every weight to `device`, and reports the bytes done and their total as it goes.
    pub fn load<B: Backend>(
        &self,
        device: &mut B,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Loaded<B>> {
        let ends = bytes(self.embedding.iter().chain(self.head.iter().flatten()));
        let total = ends + self.layers.iter().map(Layer::bytes).sum::<u64>();
        progress(0, total);
        let embedding = device.matrix(&self.embedding)?;
        let head = self.head.as_ref().map(|head| device.matrix(head)).transpose()?;
        let norm = device.vector(&self.norm)?;
        let (mut layers, mut done) = (Vec::new(), ends);
        for layer in &self.layers {
            progress(done, total);
            layers.push(layer.load(device)?);
            done += layer.bytes();
        }
        progress(done, total);
        Ok(Network { embedding, layers, norm, head })
    }
}

impl MappedLayer {
    fn load<B: Backend>(&self, device: &mut B) -> Result<Layer<B::Vector, B::Matrix, B::Mlps>> {
        let Attention { norm, mixer, output } = &self.attention;
        let attention = Attention {
            norm: device.vector(norm)?,
            mixer: mixer.load(device)?,
            output: device.matrix(output)?,
        };
        let FeedForward { norm, router, bias, mlps } = &self.feed_forward;
        let feed_forward = FeedForward {
            norm: device.vector(norm)?,
            router: router.as_ref().map(|router| device.matrix(router)).transpose()?,
            bias: bias.as_ref().map(|bias| device.vector(bias)).transpose()?,
            mlps: device.mlps(mlps)?,
        };
        Ok(Layer { attention, feed_forward })
    }

    fn bytes(&self) -> u64 {
        let mixer = match &self.attention.mixer {
            Mixer::Heads { qkv, .. } => vec![qkv],
            Mixer::Latent { qkv, weights: LatentWeights { query, keys, values, .. } } => {
                query.iter().map(|(_, expansion)| expansion).chain([qkv, keys, values]).collect()
            }
            Mixer::Delta(DeltaWeights { projection, gates, .. }) => vec![projection, gates],
        };
        let FeedForward { router, mlps, .. } = &self.feed_forward;
        bytes(mixer.into_iter().chain([&self.attention.output]).chain(router).flatten())
            + bytes(mlps.iter().flat_map(MlpWeights::weights))
    }
}

impl Mixer<Vec<f32>, Vec<Weight>> {
    fn load<B: Backend>(&self, device: &mut B) -> Result<Mixer<B::Vector, B::Matrix>> {
        Ok(match self {
            Self::Heads { qkv, bias, norms } => Mixer::Heads {
                norms: match norms {
                    Some(HeadNorms { query, key }) => {
                        Some(HeadNorms { query: device.vector(query)?, key: device.vector(key)? })
                    }
                    None => None,
                },
                qkv: device.matrix(qkv)?,
                bias: bias.as_ref().map(|bias| device.vector(bias)).transpose()?,
            },
            Self::Latent { qkv, weights } => Mixer::Latent {
                qkv: device.matrix(qkv)?,
                weights: LatentWeights {
                    query: match &weights.query {
                        Some((norm, up)) => Some((device.vector(norm)?, device.matrix(up)?)),
                        None => None,
                    },
                    norm: device.vector(&weights.norm)?,
                    keys: device.matrix(&weights.keys)?,
                    values: device.matrix(&weights.values)?,
                },
            },
            Self::Delta(weights) => Mixer::Delta(DeltaWeights {
                projection: device.matrix(&weights.projection)?,
                gates: device.matrix(&weights.gates)?,
                convolution: device.vector(&weights.convolution)?,
                decay: device.vector(&weights.decay)?,
                bias: device.vector(&weights.bias)?,
                norm: device.vector(&weights.norm)?,
            }),
        })
    }
}

fn bytes<'a>(weights: impl Iterator<Item = &'a Weight>) -> u64 {
    weights.map(|weight| (weight.values.bytes.len() + size_of_val(&*weight.scales)) as u64).sum()
}
