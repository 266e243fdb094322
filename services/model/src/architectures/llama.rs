//! Llama and its kin, such as SmolLM2: attention and a dense MLP.

use super::{Architecture, keys};
use crate::network::Layer;

pub(super) const ARCHITECTURE: Architecture = Architecture {
    model_type: "llama",
    zero_centred: false,
    config: |settings| keys::decoder(settings, None),
    has_experts: |_, _| Ok(false),
    layer: |blocks| Ok(Layer { attention: blocks.attention()?, feed_forward: blocks.dense()? }),
};
