//! Qwen2 and Qwen2.5: Llama with a bias on queries, keys and values.

use super::{Architecture, keys};
use crate::network::Layer;

pub(super) const ARCHITECTURE: Architecture = Architecture {
    model_type: "qwen2",
    zero_centred: false,
    config: |settings| keys::decoder(&settings.or([("num_key_value_heads", 32.into())]), None),
    has_experts: |_, _| Ok(false),
    layer: |blocks| {
        Ok(Layer { attention: blocks.biased_attention()?, feed_forward: blocks.dense()? })
    },
};
