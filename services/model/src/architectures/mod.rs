//! The model families. Each is one short file that reads its keys of `config.json` and composes a
//! layer from the shared [`blocks`].

mod attention;
mod blocks;
mod deepseek_v3;
mod delta;
mod granitemoe;
mod keys;
mod latent;
mod llama;
mod mixtral;
mod qwen2;
mod qwen3;
mod qwen3_moe;
mod qwen3_next;
mod rotary;

use blocks::Blocks;

use crate::checkpoint::Reader;
use crate::checkpoint::settings::{Settings, invalid};
use crate::network::{Mapped, MappedLayer, Network};
use crate::split::Split;
use crate::{Config, Result, Routing, SCALE_BLOCK, Shard};

const ALL: [Architecture; 8] = [
    llama::ARCHITECTURE,
    granitemoe::ARCHITECTURE,
    mixtral::ARCHITECTURE,
    qwen2::ARCHITECTURE,
    qwen3::ARCHITECTURE,
    qwen3_moe::ARCHITECTURE,
    qwen3_next::ARCHITECTURE,
    deepseek_v3::ARCHITECTURE,
];

/// What tells one family from another.
pub(crate) struct Architecture {
    model_type: &'static str,
    /// Whether its norms scale by one more than they store.
    zero_centred: bool,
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
        keys::refuse_layer_types(settings, &whole)?;
        for index in 0..whole.all_layers() {
            whole.expert_layers += usize::from((self.has_experts)(settings, index)?);
        }
        if whole.expert_layers < whole.all_layers() {
            whole.dense_inner = settings.size("intermediate_size")?;
        }
        Split::new(whole, shard, is_fp8(settings)?)
    }

    /// The bytes of the matrices and scales that [`gather`](Self::gather) finds in a checkpoint
    /// that is quantised, and tied, as its config says.
    pub fn weight_bytes(&self, settings: &Settings, split: &Split) -> Result<u64> {
        let Split { whole, dense, experts, .. } = split;
        let (fp8, own) = (is_fp8(settings)?, split.config());
        let linear = |[rows, cols]: [usize; 2]| {
            let blocks = rows.div_ceil(SCALE_BLOCK) * cols.div_ceil(SCALE_BLOCK);
            if fp8 { rows * cols + 4 * blocks } else { 2 * rows * cols }
        };
        let bf16 = |rows: usize| 2 * rows * whole.hidden;
        let mlp = |inner| 3 * linear([inner, whole.hidden]);
        let routed = |to: Routing| {
            bf16(to.experts + usize::from(whole.shared_gated)) + experts.len() * mlp(to.inner)
        };
        let bytes = bf16(whole.vocab) * if is_tied(settings)? { 1 } else { 2 }
            + own.mixer_size(linear)
            + own.recurrent.map_or(0, |part| part.layers * bf16(2 * part.value_heads))
            + (whole.all_layers() - whole.expert_layers) * mlp(dense.len())
            + whole.expert_layers * (whole.routing.map_or(0, routed) + mlp(whole.shared_inner));
        Ok(bytes as u64)
    }

    /// Checks all the model's weights, and finds the rank's.
    pub fn gather(&self, settings: &Settings, split: &Split, mut reader: Reader) -> Result<Mapped> {
        let Config { vocab, hidden, .. } = split.whole;
        reader.zero_centred = self.zero_centred;
        let embedding = reader.bf16("model.embed_tokens", vocab, hidden)?;
        let layers: Vec<_> = (0..split.whole.all_layers())
            .map(|index| (self.layer)(&mut Blocks { settings, split, index, reader: &mut reader }))
            .collect::<Result<_>>()?;
        let norm = reader.norm("model.norm", hidden)?;

        // As in transformers, a stored head that differs from the embedding wins over the flag.
        let tied = is_tied(settings)?;
        let stored =
            (!tied || reader.has("lm_head.weight")).then(|| reader.bf16("lm_head", vocab, hidden));
        let head = stored.transpose()?;
        let head = head.filter(|head| !tied || head.values.bytes != embedding.values.bytes);

        let predicting: usize = settings
            .get("num_nextn_predict_layers")?
            .or(settings.get("num_mtp_layers")?)
            .unwrap_or(0);
        reader.finish(layers.len()..layers.len().saturating_add(predicting))?;
        Ok(Network { embedding: vec![embedding], layers, norm, head: head.map(|head| vec![head]) })
    }
}

fn is_fp8(settings: &Settings) -> Result<bool> {
    Ok(settings.get::<Settings>("quantization_config")?.is_some())
}

fn is_tied(settings: &Settings) -> Result<bool> {
    Ok(settings.get("tie_word_embeddings")?.unwrap_or(false))
}
