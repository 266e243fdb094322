//! The one forward pass, and the weights that it runs over. The same structure holds them as they
//! are mapped from the files and as a back end has taken them in: `V` is a vector, `M` a matrix
//! and `E` a layer's MLPs.

use crate::{Backend, HeadNorms, MlpWeights, Result, Weight};

pub(crate) type Mapped = Network<Vec<f32>, Vec<Weight>, Vec<MlpWeights>>;
pub(crate) type MappedLayer = Layer<Vec<f32>, Vec<Weight>, Vec<MlpWeights>>;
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
    pub qkv: M,
    pub heads: Option<HeadNorms<V>>,
    pub output: M,
}

pub(crate) struct FeedForward<V, M, E> {
    pub norm: V,
    /// Absent in a dense layer.
    pub router: Option<M>,
    pub mlps: E,
}

/// Runs the step that `device` holds, from tokens to picks.
pub(crate) fn forward<B: Backend>(network: &Loaded<B>, device: &mut B) -> Result<()> {
    device.embed(&network.embedding)?;
    for (index, Layer { attention, feed_forward }) in network.layers.iter().enumerate() {
        device.project(&attention.norm, &attention.qkv)?;
        device.attend(index, attention.heads.as_ref())?;
        device.add_attended(&attention.output)?;
        match &feed_forward.router {
            Some(router) => {
                device.route(&feed_forward.norm, router)?;
                device.add_experts(&feed_forward.mlps)?;
            }
            None => device.add_dense(&feed_forward.norm, &feed_forward.mlps)?,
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
        let Attention { norm, qkv, heads, output } = &self.attention;
        let heads = match heads {
            Some(HeadNorms { query, key }) => {
                Some(HeadNorms { query: device.vector(query)?, key: device.vector(key)? })
            }
            None => None,
        };
        let attention = Attention {
            norm: device.vector(norm)?,
            qkv: device.matrix(qkv)?,
            heads,
            output: device.matrix(output)?,
        };
        let FeedForward { norm, router, mlps } = &self.feed_forward;
        let feed_forward = FeedForward {
            norm: device.vector(norm)?,
            router: router.as_ref().map(|router| device.matrix(router)).transpose()?,
            mlps: device.mlps(mlps)?,
        };
        Ok(Layer { attention, feed_forward })
    }

    fn bytes(&self) -> u64 {
        let FeedForward { router, mlps, .. } = &self.feed_forward;
        bytes(self.attention.qkv.iter().chain(&self.attention.output))
            + bytes(router.iter().flatten().chain(mlps.iter().flat_map(MlpWeights::weights)))
    }
}

fn bytes<'a>(weights: impl Iterator<Item = &'a Weight>) -> u64 {
    weights.map(|weight| (weight.values.bytes.len() + size_of_val(&*weight.scales)) as u64).sum()
}
