//! A model's shapes and constants, in one spelling for every architecture.

/// What a back end needs to know before it sees a weight.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// Rows of the embedding and of the head.
    pub vocab: usize,
    /// Width of the residual stream.
    pub hidden: usize,
    /// Layers, each with a KV cache of its own.
    pub layers: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads. Divides `heads`.
    pub kv_heads: usize,
    /// Channels in a head.
    pub head_dim: usize,
    /// The longest sequence that the model was trained for.
    pub max_context: usize,
    /// Added to the mean square in every RMS norm.
    pub norm_eps: f32,
    /// Radians a position for each pair of channels `(i, i + head_dim / 2)`.
    pub rotary_frequencies: Vec<f32>,
    /// Multiplies `q · k`.
    pub attention_scale: f32,
    /// Multiplies a token's embedding.
    pub embedding_scale: f32,
    /// Multiplies each block's output before it joins the residual stream.
    pub residual_scale: f32,
    /// Multiplies the head's output.
    pub logit_scale: f32,
    /// Present if any layer has experts.
    pub routing: Option<Routing>,
}

/// A softmax over the router's logits, of which the largest are kept. Ties go to the lower expert.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Routing {
    /// Experts in a layer.
    pub experts: usize,
    /// Experts that each token goes to.
    pub top_k: usize,
    /// Whether the kept weights are scaled to sum to one.
    pub normalize: bool,
}
