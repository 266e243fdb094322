//! The model families. Each is one short file that reads its keys of `config.json` and composes a
//! layer from the shared [`blocks`].

mod blocks;
mod granitemoe;
mod keys;
mod llama;
mod qwen3;
mod qwen3_moe;
mod rotary;

use blocks::Blocks;

use crate::checkpoint::Reader;
use crate::checkpoint::settings::{Settings, invalid};
use crate::network::{Mapped, MappedLayer, Network};
use crate::{Config, Result};

const ALL: [Architecture; 4] =
    [llama::ARCHITECTURE, granitemoe::ARCHITECTURE, qwen3::ARCHITECTURE, qwen3_moe::ARCHITECTURE];

/// What tells one family from another.
pub(crate) struct Architecture {
    model_type: &'static str,
    pub config: fn(&Settings) -> Result<Config>,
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

    /// Finds all the model's weights.
    pub fn gather(
        &self,
        settings: &Settings,
        config: &Config,
        mut reader: Reader,
    ) -> Result<Mapped> {
        let &Config { vocab, hidden, .. } = config;
        let embedding = reader.bf16("model.embed_tokens", vocab, hidden)?;
        let layers = (0..config.layers)
            .map(|index| (self.layer)(&mut Blocks { settings, config, index, reader: &mut reader }))
            .collect::<Result<_>>()?;
        let norm = reader.vector("model.norm", hidden)?;

        // As in transformers, a stored head that differs from the embedding wins over the flag.
        let tied = settings.get("tie_word_embeddings")?.unwrap_or(false);
        let stored =
            (!tied || reader.has("lm_head")).then(|| reader.bf16("lm_head", vocab, hidden));
        let head = stored.transpose()?;
        let head = head.filter(|head| !tied || head.values.bytes != embedding.values.bytes);

        reader.finish()?;
        Ok(Network { embedding: vec![embedding], layers, norm, head: head.map(|head| vec![head]) })
    }
}
