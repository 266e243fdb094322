//! A seeded checkpoint's tensors under their published names, and the writing of its files. The
//! layout is spelt out here apart from the architectures, so that each checks the other.

use std::collections::BTreeMap;
use std::path::Path;

use half::bf16;
use safetensors::Dtype as FileDtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use super::{Seeded, VOCAB, random, tokenizer, vector, weight};
use crate::{Dtype, SCALE_BLOCK};

/// The size of a block's output beside the stream that it joins.
const BLOCK_GAIN: f32 = 0.5;

/// A checkpoint that has not been written yet.
#[derive(Clone, Debug)]
pub struct Draft {
    /// `config.json`.
    pub config: Value,
    /// By name. Layer 0 goes into `model-1.safetensors` and the rest into `model-2.safetensors`.
    pub tensors: BTreeMap<String, DraftTensor>,
    kind: Seeded,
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
        draft.floats("model.norm.weight", FileDtype::BF16, &[hidden], norm.collect());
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

    fn layer(&mut self, index: usize) {
        let at = |module: &str| format!("model.layers.{index}.{module}");
        let (hidden, heads) = (self.size("hidden_size"), self.size("num_attention_heads"));
        self.norm(&at("input_layernorm"), hidden, 1.0);
        self.norm(&at("post_attention_layernorm"), hidden, 1.0);
        if self.config["kv_lora_rank"].is_null() {
            self.attention(&at("self_attn"), hidden, heads);
        } else {
            self.latent_attention(&at("self_attn"), hidden, heads);
        }

        let inner = self.size("intermediate_size");
        match (self.kind, index) {
            (Seeded::GraniteMoe, _) => {
                let experts = self.size("num_local_experts");
                let moe = |module: &str| at(&format!("block_sparse_moe.{module}"));
                self.plain(&moe("router.layer"), &[experts, hidden], 2.0);
                self.plain(&moe("input_linear"), &[experts, 2 * inner, hidden], 1.0);
                self.plain(&moe("output_linear"), &[experts, hidden, inner], BLOCK_GAIN);
            }
            (Seeded::Mixtral, _) => {
                let experts = self.size("num_local_experts");
                self.plain(&at("block_sparse_moe.gate"), &[experts, hidden], 2.0);
                for expert in 0..experts {
                    let name = |part| at(&format!("block_sparse_moe.experts.{expert}.{part}"));
                    self.linear(&name("w1"), inner, hidden, 1.0);
                    self.linear(&name("w2"), hidden, inner, BLOCK_GAIN);
                    self.linear(&name("w3"), inner, hidden, 1.0);
                }
            }
            (Seeded::DeepSeekV3 | Seeded::DeepSeekV3Fp8, 1..) => {
                let [experts, shared, inner] =
                    ["n_routed_experts", "n_shared_experts", "moe_intermediate_size"]
                        .map(|key| self.size(key));
                self.plain(&at("mlp.gate"), &[experts, hidden], 2.0);
                let bias = at("mlp.gate.e_score_correction_bias");
                self.floats(&bias, FileDtype::F32, &[experts], vector(&bias, experts, 1.0));
                self.mlp(&at("mlp.shared_experts"), hidden, shared * inner);
                for expert in 0..experts {
                    self.mlp(&at(&format!("mlp.experts.{expert}")), hidden, inner);
                }
            }
            (Seeded::Qwen3Moe, 1) | (Seeded::Qwen3MoeFp8, _) => {
                let (experts, inner) =
                    (self.size("num_experts"), self.size("moe_intermediate_size"));
                self.plain(&at("mlp.gate"), &[experts, hidden], 2.0);
                for expert in 0..experts {
                    self.mlp(&at(&format!("mlp.experts.{expert}")), hidden, inner);
                }
            }
            _ => self.mlp(&at("mlp"), hidden, inner),
        }
    }

    fn attention(&mut self, module: &str, hidden: usize, heads: usize) {
        let at = |name: &str| format!("{module}.{name}");
        let qwen = !matches!(self.kind, Seeded::Llama | Seeded::GraniteMoe | Seeded::Mixtral);
        let head = if qwen { self.size("head_dim") } else { hidden / heads };
        let (queries, keys) = (heads * head, self.size("num_key_value_heads") * head);
        self.linear(&at("q_proj"), queries, hidden, 1.3);
        self.linear(&at("k_proj"), keys, hidden, 1.3);
        self.linear(&at("v_proj"), keys, hidden, 1.0);
        self.linear(&at("o_proj"), hidden, queries, BLOCK_GAIN);
        if qwen {
            self.norm(&at("q_norm"), head, 1.3);
            self.norm(&at("k_norm"), head, 1.3);
        }
    }

    fn latent_attention(&mut self, module: &str, hidden: usize, heads: usize) {
        let at = |name: &str| format!("{module}.{name}");
        let [rank, plain, turned, value] =
            ["kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"]
                .map(|key| self.size(key));
        if self.config["q_lora_rank"].is_null() {
            self.linear(&at("q_proj"), heads * (plain + turned), hidden, 1.3);
        } else {
            let rank = self.size("q_lora_rank");
            self.linear(&at("q_a_proj"), rank, hidden, 1.0);
            self.norm(&at("q_a_layernorm"), rank, 1.0);
            self.linear(&at("q_b_proj"), heads * (plain + turned), rank, 1.3);
        }
        self.linear(&at("kv_a_proj_with_mqa"), rank + turned, hidden, 1.3);
        self.norm(&at("kv_a_layernorm"), rank, 1.0);
        self.linear(&at("kv_b_proj"), heads * (plain + value), rank, 1.0);
        self.linear(&at("o_proj"), hidden, heads * value, BLOCK_GAIN);
    }

    fn mlp(&mut self, module: &str, hidden: usize, inner: usize) {
        self.linear(&format!("{module}.gate_proj"), inner, hidden, 1.0);
        self.linear(&format!("{module}.up_proj"), inner, hidden, 1.0);
        self.linear(&format!("{module}.down_proj"), hidden, inner, BLOCK_GAIN);
    }

    fn linear(&mut self, module: &str, rows: usize, cols: usize, gain: f32) {
        let scale_dtype = match self.kind {
            Seeded::Qwen3Fp8 => FileDtype::BF16,
            Seeded::Qwen3MoeFp8 | Seeded::DeepSeekV3Fp8 => FileDtype::F32,
            _ => return self.plain(module, &[rows, cols], gain),
        };
        let made = weight(module, Dtype::Fp8, rows, cols, gain);
        let name = format!("{module}.weight");
        self.insert(&name, FileDtype::F8_E4M3, &[rows, cols], made.values.bytes.into());
        let blocks = [rows.div_ceil(SCALE_BLOCK), cols.div_ceil(SCALE_BLOCK)];
        self.floats(&format!("{name}_scale_inv"), scale_dtype, &blocks, made.scales);
    }

    fn plain(&mut self, module: &str, shape: &[usize], gain: f32) {
        let cols = shape[shape.len() - 1];
        let made = weight(module, Dtype::Bf16, shape.iter().product::<usize>() / cols, cols, gain);
        self.insert(&format!("{module}.weight"), FileDtype::BF16, shape, made.values.bytes.into());
    }

    fn norm(&mut self, module: &str, len: usize, mean: f32) {
        self.floats(
            &format!("{module}.weight"),
            FileDtype::BF16,
            &[len],
            vector(module, len, mean),
        );
    }

    fn floats(&mut self, name: &str, dtype: FileDtype, shape: &[usize], values: Vec<f32>) {
        let bytes = match dtype {
            FileDtype::F32 => values.into_iter().flat_map(f32::to_le_bytes).collect(),
            _ => values.into_iter().flat_map(|x| bf16::from_f32(x).to_le_bytes()).collect(),
        };
        self.insert(name, dtype, shape, bytes);
    }

    fn insert(&mut self, name: &str, dtype: FileDtype, shape: &[usize], bytes: Vec<u8>) {
        self.tensors.insert(name.into(), DraftTensor { dtype, shape: shape.into(), bytes });
    }

    fn size(&self, key: &str) -> usize {
        self.config[key].as_u64().expect("the seeded config has this size") as usize
    }
}
