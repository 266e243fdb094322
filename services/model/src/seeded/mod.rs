//! Small seeded checkpoints for tests, behind the `seeded` feature. Their bytes are the same on
//! every machine, so only what transformers computes from them is kept in the repository.
//!
//! - [`Seeded::ALL`] lists them. `Seeded::Qwen3MoeFp8.write(dir)` writes one in a few hundredths
//!   of a second, with a tokenizer and a chat template, ready to be served.
//! - [`Seeded::recorded`] gives a prompt and transformers' log-probabilities for it.
//! - [`Seeded::draft`] gives the config and tensors to be changed before they are written.
//! - [`weight`] and [`vector`] make single weights of any shape, for kernel tests.
//! - [`peers`] joins ranks that are threads of one process.
//!
//! All have [`VOCAB`] tokens, a context of [`CONTEXT`], and end a sequence with [`EOS`].

mod draft;
mod peers;
mod random;
mod tokenizer;

use std::path::Path;

pub use draft::{Draft, DraftTensor};
pub use peers::peers;
pub use random::{vector, weight};
pub use safetensors::Dtype as FileDtype;
use serde_json::{Value, json};

/// Tokens in the vocabulary: three special ones, the 256 bytes, and 256 pairs of letters.
pub const VOCAB: usize = 515;
/// The id of `</s>`.
pub const EOS: u32 = 1;
/// The longest sequence.
pub const CONTEXT: usize = 4096;

/// One seeded checkpoint. Every size suits the GPU, but for DeepSeek's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seeded {
    /// Heads of 64 in groups of three, Llama 3 rotary scaling and a tied head.
    Llama,
    /// Heads of 64, fused experts, all four multipliers and a tied head.
    GraniteMoe,
    /// Heads of 128, with the config spelt as transformers 5 writes it.
    Qwen3,
    /// Heads of 64, experts in one layer of four, and routing weights that are not normalised.
    Qwen3Moe,
    /// FP8 with bf16 scales, and heads of 128.
    Qwen3Fp8,
    /// FP8 with f32 scales, heads of 128 in groups of eight, and experts in every layer.
    Qwen3MoeFp8,
    /// Heads of 64, and YaRN rotary scaling.
    Mixtral,
    /// Latent attention with plain queries and a gain on the rotary channels, at odd sizes.
    DeepSeekV3,
    /// FP8 with R1's heads, compressed queries and a partial block.
    DeepSeekV3Fp8,
}

/// What transformers computes in f32 from a checkpoint, FP8 weights being widened first.
#[derive(Clone, Debug, serde::Deserialize)]
pub struct Recorded {
    /// Random ids.
    pub prompt: Vec<u32>,
    /// For each token of the prompt but the first, its log-probability.
    pub prompt_logprobs: Vec<f32>,
    /// The greedy continuation, which does not stop at [`EOS`].
    pub token_ids: Vec<u32>,
    /// Their log-probabilities.
    pub logprobs: Vec<f32>,
    /// By how much each beat the runner-up.
    pub margins: Vec<f32>,
}

impl Seeded {
    /// Every checkpoint.
    pub const ALL: [Self; 9] = [
        Self::Llama,
        Self::GraniteMoe,
        Self::Qwen3,
        Self::Qwen3Moe,
        Self::Qwen3Fp8,
        Self::Qwen3MoeFp8,
        Self::Mixtral,
        Self::DeepSeekV3,
        Self::DeepSeekV3Fp8,
    ];

    /// A name for its folder.
    pub fn name(self) -> &'static str {
        match self {
            Self::Llama => "llama",
            Self::GraniteMoe => "granitemoe",
            Self::Qwen3 => "qwen3",
            Self::Qwen3Moe => "qwen3_moe",
            Self::Qwen3Fp8 => "qwen3_fp8",
            Self::Qwen3MoeFp8 => "qwen3_moe_fp8",
            Self::Mixtral => "mixtral",
            Self::DeepSeekV3 => "deepseek_v3",
            Self::DeepSeekV3Fp8 => "deepseek_v3_fp8",
        }
    }

    /// Writes the checkpoint into `dir`, which is made if need be.
    pub fn write(self, dir: &Path) -> std::io::Result<()> {
        self.draft().write(dir)
    }

    /// The checkpoint in memory.
    pub fn draft(self) -> Draft {
        Draft::new(self)
    }

    /// Reads the recording from the repository's `tests/fixtures/seeded`.
    pub fn recorded(self) -> crate::Result<Recorded> {
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/seeded");
        crate::read_json(&fixtures.join(self.name()).with_extension("json"))
    }

    fn config(self) -> Value {
        let fp8 = json!({
            "quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
        });
        let mut config = match self {
            Self::Llama => json!({
                "model_type": "llama", "num_hidden_layers": 2, "hidden_size": 192,
                "num_attention_heads": 3, "num_key_value_heads": 1, "intermediate_size": 320,
                "tie_word_embeddings": true, "rope_theta": 50_000,
                "rope_scaling": {
                    "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0,
                    "high_freq_factor": 4.0, "original_max_position_embeddings": 64,
                },
            }),
            Self::GraniteMoe => json!({
                "model_type": "granitemoe", "num_hidden_layers": 2, "hidden_size": 256,
                "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 64,
                "num_local_experts": 10, "num_experts_per_tok": 4, "tie_word_embeddings": true,
                "rope_theta": 1.5e6, "attention_multiplier": 0.2, "embedding_multiplier": 1.5,
                "residual_multiplier": 0.75, "logits_scaling": 1.25,
            }),
            Self::Qwen3 => json!({
                "model_type": "qwen3", "num_hidden_layers": 2, "hidden_size": 192, "head_dim": 128,
                "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 256,
                "rope_parameters": { "rope_type": "default", "rope_theta": 1e6 },
            }),
            Self::Qwen3Moe => json!({
                "model_type": "qwen3_moe", "num_hidden_layers": 4, "hidden_size": 128,
                "head_dim": 64, "num_attention_heads": 4, "num_key_value_heads": 2,
                "intermediate_size": 192, "moe_intermediate_size": 64, "num_experts": 7,
                "num_experts_per_tok": 3, "norm_topk_prob": false, "decoder_sparse_step": 2,
                "mlp_only_layers": [3], "rope_theta": 1e6,
            }),
            Self::Qwen3Fp8 => json!({
                "model_type": "qwen3", "num_hidden_layers": 2, "hidden_size": 256, "head_dim": 128,
                "num_attention_heads": 4, "num_key_value_heads": 1, "intermediate_size": 384,
                "rope_theta": 1e6, "quantization_config": fp8,
            }),
            Self::Qwen3MoeFp8 => json!({
                "model_type": "qwen3_moe", "num_hidden_layers": 2, "hidden_size": 256,
                "head_dim": 128, "num_attention_heads": 8, "num_key_value_heads": 1,
                "intermediate_size": 256, "moe_intermediate_size": 128, "num_experts": 12,
                "num_experts_per_tok": 4, "norm_topk_prob": true, "rope_theta": 1e6,
                "quantization_config": fp8,
            }),
            Self::Mixtral => json!({
                "model_type": "mixtral", "num_hidden_layers": 2, "hidden_size": 256, "head_dim": 64,
                "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 128,
                "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": null,
                "rope_scaling": { "type": "yarn", "factor": 8.0, "original_max_position_embeddings": 512 },
            }),
            Self::DeepSeekV3 => json!({
                "model_type": "deepseek_v3", "num_hidden_layers": 3, "hidden_size": 96,
                "num_attention_heads": 5, "num_key_value_heads": 5, "q_lora_rank": null,
                "kv_lora_rank": 40, "qk_nope_head_dim": 24, "qk_rope_head_dim": 12, "v_head_dim": 20,
                "first_k_dense_replace": 1, "intermediate_size": 256, "moe_intermediate_size": 48,
                "n_routed_experts": 12, "n_shared_experts": 2, "num_experts_per_tok": 3,
                "n_group": 4, "topk_group": 2, "norm_topk_prob": false, "routed_scaling_factor": 0.5,
                "rope_scaling": {
                    "type": "yarn", "factor": 16.0, "original_max_position_embeddings": 256,
                    "mscale": 1.0, "mscale_all_dim": 0.5,
                },
            }),
            Self::DeepSeekV3Fp8 => json!({
                "model_type": "deepseek_v3", "num_hidden_layers": 2, "hidden_size": 128,
                "num_attention_heads": 12, "num_key_value_heads": 12, "q_lora_rank": 128,
                "kv_lora_rank": 256, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
                "v_head_dim": 128, "first_k_dense_replace": 1, "intermediate_size": 384,
                "moe_intermediate_size": 128, "n_routed_experts": 16, "n_shared_experts": 1,
                "num_experts_per_tok": 4, "n_group": 4, "topk_group": 2, "norm_topk_prob": true,
                "routed_scaling_factor": 2.5, "quantization_config": fp8,
                "rope_scaling": {
                    "type": "yarn", "factor": 8.0, "original_max_position_embeddings": 512,
                    "mscale": 1.0, "mscale_all_dim": 1.0,
                },
            }),
        };
        config["vocab_size"] = VOCAB.into();
        config["max_position_embeddings"] = CONTEXT.into();
        config["rms_norm_eps"] = 1e-5.into();
        config["bos_token_id"] = 0.into();
        config["eos_token_id"] = EOS.into();
        config
    }
}
