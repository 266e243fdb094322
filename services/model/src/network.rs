//! The one forward pass, and the weights that it runs over. The same structure holds them as they
//! are mapped from the files and as a back end has taken them in: `V` is a vector, `M` a matrix
//! and `E` a layer's MLPs.

use crate::{Backend, HeadNorms, LatentWeights, MlpWeights, Result, Weight};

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
    pub latent: Option<LatentWeights<V, M>>,
    pub output: M,
}

pub(crate) struct FeedForward<V, M, E> {
    pub norm: V,
    /// Absent in a dense layer.
    pub router: Option<M>,
    /// Present if experts are routed in groups.
    pub bias: Option<V>,
    pub mlps: E,
    pub shared: Option<E>,
}

/// Runs the step that `device` holds, from tokens to picks.
pub(crate) fn forward<B: Backend>(network: &Loaded<B>, device: &mut B) -> Result<()> {
    device.embed(&network.embedding)?;
    for (index, Layer { attention, feed_forward }) in network.layers.iter().enumerate() {
        device.project(&attention.norm, &attention.qkv)?;
        match &attention.latent {
            Some(latent) => device.attend_latent(index, latent)?,
            None => device.attend(index, attention.heads.as_ref())?,
        }
        device.add_attended(&attention.output)?;

        let FeedForward { norm, router, bias, mlps, shared } = feed_forward;
        let Some(router) = router else {
            device.add_dense(norm, mlps)?;
            continue;
        };
        if let Some(shared) = shared {
            device.share(norm, shared)?;
        }
        match bias {
            Some(bias) => device.route_in_groups(norm, router, bias)?,
            None => device.route(norm, router)?,
        }
        device.add_experts(mlps)?;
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
        let Attention { norm, qkv, heads, latent, output } = &self.attention;
        let heads = match heads {
            Some(HeadNorms { query, key }) => {
                Some(HeadNorms { query: device.vector(query)?, key: device.vector(key)? })
            }
            None => None,
        };
        let latent = latent.as_ref().map(|LatentWeights { query, norm, keys, values }| {
            let query = match query {
                Some((norm, expansion)) => Some((device.vector(norm)?, device.matrix(expansion)?)),
                None => None,
            };
            let (keys, values) = (device.matrix(keys)?, device.matrix(values)?);
            Result::Ok(LatentWeights { query, norm: device.vector(norm)?, keys, values })
        });
        let attention = Attention {
            latent: latent.transpose()?,
            norm: device.vector(norm)?,
            qkv: device.matrix(qkv)?,
            heads,
            output: device.matrix(output)?,
        };
        let FeedForward { norm, router, bias, mlps, shared } = &self.feed_forward;
        let feed_forward = FeedForward {
            norm: device.vector(norm)?,
            router: router.as_ref().map(|router| device.matrix(router)).transpose()?,
            bias: bias.as_ref().map(|bias| device.vector(bias)).transpose()?,
            mlps: device.mlps(mlps)?,
            shared: shared.as_ref().map(|shared| device.mlps(shared)).transpose()?,
        };
        Ok(Layer { attention, feed_forward })
    }

    fn bytes(&self) -> u64 {
        let Attention { qkv, latent, output, .. } = &self.attention;
        let latent = latent.iter().flat_map(|LatentWeights { query, keys, values, .. }| {
            query.iter().map(|(_, expansion)| expansion).chain([keys, values])
        });
        let FeedForward { router, mlps, shared, .. } = &self.feed_forward;
        bytes([qkv, output].into_iter().chain(latent).chain(router).flatten())
            + bytes(mlps.iter().chain(shared.iter().flatten()).flat_map(MlpWeights::weights))
    }
}

fn bytes<'a>(weights: impl Iterator<Item = &'a Weight>) -> u64 {
    weights.map(|weight| (weight.values.bytes.len() + size_of_val(&*weight.scales)) as u64).sum()
}
