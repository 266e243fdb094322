//! The model families. Each is one short file that reads its keys of `config.json` and composes a
//! layer from the shared [`blocks`].

mod blocks;
mod granitemoe;
mod keys;
mod llama;
mod mixtral;
mod qwen3;
mod qwen3_moe;
mod rotary;

use blocks::Blocks;

use crate::checkpoint::Reader;
use crate::checkpoint::settings::{Settings, invalid};
use crate::network::{Mapped, MappedLayer, Network};
use crate::split::Split;
use crate::{Config, Result, Routing, SCALE_BLOCK, Shard};

const ALL: [Architecture; 5] = [
    llama::ARCHITECTURE,
    granitemoe::ARCHITECTURE,
    mixtral::ARCHITECTURE,
    qwen3::ARCHITECTURE,
    qwen3_moe::ARCHITECTURE,
];

/// What tells one family from another.
pub(crate) struct Architecture {
    model_type: &'static str,
    config: fn(&Settings) -> Result<Config>,
    /// Whether a layer has experts in place of a dense MLP.
    has_experts: fn(&Settings, usize) -> Result<bool>,
    layer: fn(&mut Blocks) -> Result<MappedLayer>,
}

impl Architecture {
    pub fn of(settings: &Settings) -> Result<Self> {
        let name: String = settings.require("model_type")?;
        ALL.into_iter().find(|known| known.model_type == name).ok_or_else(|| {
            let known = ALL.map(|known| known.model_type).join(", ");
            invalid("model_type", format!("is \"{name}\"; the supported architectures are {known}"))
        })
    }

    /// One rank's part of the model.
    pub fn split(&self, settings: &Settings, shard: Shard) -> Result<Split> {
        let mut whole = (self.config)(settings)?;
        if self.expert_layers(settings, &whole)? < whole.layers {
            whole.dense_inner = settings.size("intermediate_size")?;
        }
        Split::new(whole, shard, is_fp8(settings)?)
    }

    /// The bytes of the matrices and scales that [`gather`](Self::gather) finds in a checkpoint
    /// that is quantised, and tied, as its config says.
    pub fn weight_bytes(&self, settings: &Settings, split: &Split) -> Result<u64> {
        let Split { whole, queries, keys, dense, experts, .. } = split;
        let (fp8, expert_layers) = (is_fp8(settings)?, self.expert_layers(settings, whole)?);
        // One side of every matrix is the hidden size.
        let bf16 = |side: usize| 2 * side * whole.hidden;
        let blocks = |side: usize| side.div_ceil(SCALE_BLOCK) * whole.hidden.div_ceil(SCALE_BLOCK);
        let linear = |side| if fp8 { side * whole.hidden + 4 * blocks(side) } else { bf16(side) };
        let routed = |to: Routing| bf16(to.experts) + experts.len() * 3 * linear(to.inner);
        let bytes = bf16(whole.vocab) * if is_tied(settings)? { 1 } else { 2 }
            + whole.layers * 2 * (linear(queries.len()) + linear(keys.len()))
            + (whole.layers - expert_layers) * 3 * linear(dense.len())
            + expert_layers * whole.routing.map_or(0, routed);
        Ok(bytes as u64)
    }

    fn expert_layers(&self, settings: &Settings, config: &Config) -> Result<usize> {
        (0..config.layers).map(|index| (self.has_experts)(settings, index).map(usize::from)).sum()
    }

    /// Checks all the model's weights, and finds the rank's.
    pub fn gather(&self, settings: &Settings, split: &Split, mut reader: Reader) -> Result<Mapped> {
        let Config { vocab, hidden, layers, .. } = split.whole;
        let embedding = reader.bf16("model.embed_tokens", vocab, hidden)?;
        let layers = (0..layers)
            .map(|index| (self.layer)(&mut Blocks { settings, split, index, reader: &mut reader }))
            .collect::<Result<_>>()?;
        let norm = reader.vector("model.norm", hidden)?;

        // As in transformers, a stored head that differs from the embedding wins over the flag.
        let tied = is_tied(settings)?;
        let stored =
            (!tied || reader.has("lm_head.weight")).then(|| reader.bf16("lm_head", vocab, hidden));
        let head = stored.transpose()?;
        let head = head.filter(|head| !tied || head.values.bytes != embedding.values.bytes);

        reader.finish()?;
        Ok(Network { embedding: vec![embedding], layers, norm, head: head.map(|head| vec![head]) })
    }
}

fn is_fp8(settings: &Settings) -> Result<bool> {
    Ok(settings.get::<Settings>("quantization_config")?.is_some())
}

fn is_tied(settings: &Settings) -> Result<bool> {
    Ok(settings.get("tie_word_embeddings")?.unwrap_or(false))
}
