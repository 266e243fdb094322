//! Qwen3: Llama with a norm on each query and key head.

use super::{Architecture, keys};
use crate::network::Layer;

pub(super) const ARCHITECTURE: Architecture = Architecture {
    model_type: "qwen3",
    zero_centred: false,
    config: |settings| keys::decoder(&settings.or([("head_dim", 128.into())]), None),
    has_experts: |_, _| Ok(false),
    layer: |blocks| {
        Ok(Layer { attention: blocks.normed_attention(1.0)?, feed_forward: blocks.dense()? })
    },
};
