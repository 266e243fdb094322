//! A seeded checkpoint in memory, and the writing of its files.

use std::collections::BTreeMap;
use std::path::Path;

use half::bf16;
use safetensors::Dtype as FileDtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use super::{Seeded, VOCAB, random, tokenizer, vector, weight};
use crate::{Dtype, SCALE_BLOCK};

/// A checkpoint that has not been written yet.
#[derive(Clone, Debug)]
pub struct Draft {
    /// `config.json`.
    pub config: Value,
    /// By name. Layer 0 goes into `model-1.safetensors` and the rest into `model-2.safetensors`.
    pub tensors: BTreeMap<String, DraftTensor>,
    pub(super) kind: Seeded,
}

/// One tensor of a [`Draft`].
#[derive(Clone, Debug)]
pub struct DraftTensor {
    /// The element type.
    pub dtype: FileDtype,
    /// The extents.
    pub shape: Vec<usize>,
    /// The elements.
    pub bytes: Vec<u8>,
}

impl Draft {
    pub(super) fn new(kind: Seeded) -> Self {
        let mut draft = Self { config: kind.config(), tensors: BTreeMap::new(), kind };
        let hidden = draft.size("hidden_size");
        let root = (hidden as f32).sqrt();
        draft.plain("model.embed_tokens", &[VOCAB, hidden], root);
        if draft.config["tie_word_embeddings"] != true {
            draft.plain("lm_head", &[VOCAB, hidden], root);
        }
        // Mixed signs keep a tied head from always predicting the token that it was just given.
        let norm = random::bell("model.norm").take(hidden).map(|x| x * 2.0 / root);
        draft.scales("model.norm", norm.collect());
        for index in 0..draft.size("num_hidden_layers") {
            draft.layer(index);
        }
        draft
    }

    /// Writes the config, the tokenizer, two shards and their index.
    pub fn write(&self, dir: &Path) -> std::io::Result<()> {
        std::fs::create_dir_all(dir)?;
        let mut files = BTreeMap::new();
        for (file, first) in [("model-1.safetensors", true), ("model-2.safetensors", false)] {
            let mut views = Vec::new();
            for (name, DraftTensor { dtype, shape, bytes }) in &self.tensors {
                if name.starts_with("model.layers.0.") == first {
                    let view = TensorView::new(*dtype, shape.clone(), bytes);
                    views.push((name, view.map_err(std::io::Error::other)?));
                    files.insert(name, file);
                }
            }
            let bytes = safetensors::serialize(views, None).map_err(std::io::Error::other)?;
            std::fs::write(dir.join(file), bytes)?;
        }
        let index =
            ("model.safetensors.index.json", json!({ "metadata": {}, "weight_map": files }));
        let mut all =
            [index, ("config.json", self.config.clone())].into_iter().chain(tokenizer::files());
        all.try_for_each(|(file, json)| std::fs::write(dir.join(file), json.to_string()))
    }

    pub(super) fn linear(&mut self, module: &str, rows: usize, cols: usize, gain: f32) {
        let scale_dtype = match self.kind {
            Seeded::Qwen3Fp8 => FileDtype::BF16,
            Seeded::Qwen3MoeFp8 | Seeded::DeepSeekV3Fp8 | Seeded::Qwen3NextFp8 => FileDtype::F32,
            _ => return self.plain(module, &[rows, cols], gain),
        };
        let made = weight(module, Dtype::Fp8, rows, cols, gain);
        let name = format!("{module}.weight");
        self.insert(&name, FileDtype::F8_E4M3, &[rows, cols], made.values.bytes.into());
        let blocks = [rows.div_ceil(SCALE_BLOCK), cols.div_ceil(SCALE_BLOCK)];
        self.floats(&format!("{name}_scale_inv"), scale_dtype, &blocks, made.scales);
    }

    pub(super) fn plain(&mut self, module: &str, shape: &[usize], gain: f32) {
        let cols = shape[shape.len() - 1];
        let made = weight(module, Dtype::Bf16, shape.iter().product::<usize>() / cols, cols, gain);
        self.insert(&format!("{module}.weight"), FileDtype::BF16, shape, made.values.bytes.into());
    }

    pub(super) fn norm(&mut self, module: &str, len: usize, mean: f32) {
        self.scales(module, vector(module, len, mean));
    }

    /// A norm that multiplies by about these.
    fn scales(&mut self, module: &str, scales: Vec<f32>) {
        let implied = f32::from(self.is_hybrid());
        let stored: Vec<_> = scales.into_iter().map(|scale| scale - implied).collect();
        self.floats(&format!("{module}.weight"), FileDtype::BF16, &[stored.len()], stored);
    }

    pub(super) fn is_hybrid(&self) -> bool {
        matches!(self.kind, Seeded::Qwen3Next | Seeded::Qwen3NextFp8)
    }

    pub(super) fn floats(
        &mut self,
        name: &str,
        dtype: FileDtype,
        shape: &[usize],
        values: Vec<f32>,
    ) {
        let bytes = match dtype {
            FileDtype::F32 => values.into_iter().flat_map(f32::to_le_bytes).collect(),
            _ => values.into_iter().flat_map(|x| bf16::from_f32(x).to_le_bytes()).collect(),
        };
        self.insert(name, dtype, shape, bytes);
    }

    fn insert(&mut self, name: &str, dtype: FileDtype, shape: &[usize], bytes: Vec<u8>) {
        self.tensors.insert(name.into(), DraftTensor { dtype, shape: shape.into(), bytes });
    }

    pub(super) fn size(&self, key: &str) -> usize {
        self.config[key].as_u64().expect("the seeded config has this size") as usize
    }
}
