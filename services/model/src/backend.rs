//! What a device must do. Operations are coarse, so that a GPU can fuse behind them.
//!
//! A back end holds the activations of the step that it is running. Each operation reads what the
//! one before it left; `norm` is always the weight of an RMS norm of the residual stream. In a
//! group, those that add to the stream exchange or all-reduce through the back end's
//! [`Link`](crate::Link).

use std::sync::Arc;

use crate::{
    ExpertLoad, Limits, MlpWeights, PageStore, Peers, Picked, Profile, Result, Shape, Steering,
    Step, Strategy, Weight,
};

/// A sequence of operations. It must be the same for every step, as a back end may record it once
/// and replay it.
pub type Forward<'a, B> = &'a dyn Fn(&mut B) -> Result<()>;

/// Weights of the RMS norms applied to each query and key head before rotation.
#[derive(Debug)]
pub struct HeadNorms<V> {
    /// For queries.
    pub query: V,
    /// For keys.
    pub key: V,
}

/// What latent attention needs after the first projection.
#[derive(Clone, Debug)]
pub struct LatentWeights<V, M> {
    /// The norm and the expansion of a compressed query.
    pub query: Option<(V, M)>,
    /// The norm of the compressed keys and values.
    pub norm: V,
    /// A part for each head, from a query's plain channels to the compressed ones.
    pub keys: M,
    /// A part for each head, from the compressed channels to its value.
    pub values: M,
}

/// A Gated DeltaNet layer, up to its output projection. For each token and value head, with `S` the
/// state and `q`, `k` and `v` the SiLU of the convolution:
///
/// 1. `q` and `k` are divided by `sqrt(their sum of squares + 1e-6)`, and `q` by `sqrt(key_dim)`.
/// 2. `S *= exp(decay * softplus(a + bias))`
/// 3. `S += k ⊗ sigmoid(b) * (v - kS)`
/// 4. The result is `qS`, normed and multiplied by `silu(z)`.
#[derive(Clone, Debug)]
pub struct DeltaWeights<V, M> {
    /// For each key head its `q` and `k`, its value heads' `v`, and then their `z`.
    pub projection: M,
    /// In bf16. For each key head its value heads' `b`, and then their `a`.
    pub gates: M,
    /// Each channel's taps, the current token's last. Channels run all `q`, all `k`, all `v`.
    pub convolution: V,
    /// For each value head. Below zero.
    pub decay: V,
    /// For each value head.
    pub bias: V,
    /// The RMS norm of each value head's result.
    pub norm: V,
}

/// A device, made for one [`Config`](crate::Config).
pub trait Backend: Send + Sized {
    /// A norm's weight.
    type Vector: Send;
    /// A linear layer or an embedding.
    type Matrix: Send;
    /// The rank's experts in a layer and then the shared one, if any, which every rank holds whole.
    /// Or its part of the one dense MLP.
    type Mlps: Send;

    /// Takes in a vector.
    fn vector(&mut self, values: &[f32]) -> Result<Self::Vector>;

    /// Takes in weights of one type and width as one matrix, stacked by rows.
    fn matrix(&mut self, parts: &[Weight]) -> Result<Self::Matrix>;

    /// Takes in MLPs of one type. All but a shared expert have one shape.
    fn mlps(&mut self, mlps: &[MlpWeights]) -> Result<Self::Mlps>;

    /// See [`Engine::profile`](crate::Engine::profile).
    fn profile(&self) -> Profile;

    /// See [`Engine::workspace_bytes`](crate::Engine::workspace_bytes).
    fn workspace_bytes(&self, limits: &Limits, strategy: Option<Strategy>) -> u64;

    /// See [`Engine::connect`](crate::Engine::connect). `strategy` is one of the profile's.
    fn connect(&mut self, strategy: Strategy, limits: &Limits, peers: Arc<dyn Peers>)
    -> Result<()>;

    /// See [`Engine::disconnect`](crate::Engine::disconnect).
    fn disconnect(&mut self);

    /// See [`Engine::reserve`](crate::Engine::reserve).
    fn reserve(&mut self, limits: &Limits) -> Result<()>;

    /// See [`Engine::page_store`](crate::Engine::page_store).
    fn page_store(&mut self) -> Result<Arc<dyn PageStore>>;

    /// See [`Engine::state_store`](crate::Engine::state_store).
    fn state_store(&mut self) -> Result<Arc<dyn PageStore>>;

    /// See [`Engine::expert_load`](crate::Engine::expert_load).
    fn expert_load(&self) -> Option<Arc<dyn ExpertLoad>>;

    /// See [`Engine::tune`](crate::Engine::tune).
    fn tune(&mut self) -> Result<Vec<u8>>;

    /// See [`Engine::set_tactics`](crate::Engine::set_tactics).
    fn set_tactics(&mut self, tactics: &[u8]) -> Result<()>;

    /// See [`Engine::warmup_shapes`](crate::Engine::warmup_shapes).
    fn warmup_shapes(&self, limits: &Limits) -> Vec<Shape>;

    /// Queues `forward` over `step`, which the caller has checked against the limits.
    fn launch(&mut self, step: &Step, forward: Forward<Self>) -> Result<()>;

    /// See [`Engine::steer`](crate::Engine::steer). The caller has checked them, and their reads rise.
    fn steer(&mut self, steerings: &[Steering]) -> Result<()>;

    /// See [`Engine::finish`](crate::Engine::finish).
    fn finish(&mut self) -> Result<Vec<Picked>>;

    /// See [`Engine::cache_checksum`](crate::Engine::cache_checksum).
    fn cache_checksum(&mut self) -> Result<u64>;

    /// The residual stream after the step last finished, a row for each of its tokens in order, by
    /// which back ends are compared. Only for a `forward` that does not sample.
    fn residual(&mut self) -> Result<Vec<f32>>;

    /// Starts the residual stream from the tokens' rows of `table`, which is bf16.
    fn embed(&mut self, table: &Self::Matrix) -> Result<()>;

    /// Projects the normed stream to queries, keys and values, in that order.
    fn project(&mut self, norm: &Self::Vector, qkv: &Self::Matrix) -> Result<()>;

    /// Adds a bias to what was just projected.
    fn add_bias(&mut self, bias: &Self::Vector) -> Result<()>;

    /// Norms and rotates the heads, writes keys and values to `layer`'s cache, and attends.
    fn attend(&mut self, layer: usize, norms: Option<&HeadNorms<Self::Vector>>) -> Result<()>;

    /// The same for a [`Latent`](crate::Latent) model, which projects queries and then the cached head.
    fn attend_latent(
        &mut self,
        layer: usize,
        weights: &LatentWeights<Self::Vector, Self::Matrix>,
    ) -> Result<()>;

    /// In place of projecting and attending: takes the normed stream through the `layer`th of the
    /// [`Recurrent`](crate::Recurrent) layers.
    fn recur(
        &mut self,
        layer: usize,
        norm: &Self::Vector,
        weights: &DeltaWeights<Self::Vector, Self::Matrix>,
    ) -> Result<()>;

    /// Projects what was attended and adds it to the stream.
    fn add_attended(&mut self, output: &Self::Matrix) -> Result<()>;

    /// Adds one MLP of the normed stream to the stream.
    fn add_dense(&mut self, norm: &Self::Vector, mlp: &Self::Mlps) -> Result<()>;

    /// Norms the stream and picks each token's experts: by [`ExpertGroups`](crate::ExpertGroups) if
    /// there is a `bias`.
    fn route(
        &mut self,
        norm: &Self::Vector,
        router: &Self::Matrix,
        bias: Option<&Self::Vector>,
    ) -> Result<()>;

    /// Adds the weighted outputs of the picked experts to the stream, and the shared expert's.
    fn add_experts(&mut self, experts: &Self::Mlps) -> Result<()>;

    /// Computes logits for the step's reads and answers them.
    fn sample(&mut self, norm: &Self::Vector, head: &Self::Matrix) -> Result<()>;
}
