//! The `config.json` of each seeded checkpoint.

use serde_json::{Value, json};

use super::{CONTEXT, EOS, Seeded, VOCAB};

impl Seeded {
    pub(super) fn config(self) -> Value {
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
            Self::Qwen2 => json!({
                "model_type": "qwen2", "num_hidden_layers": 2, "hidden_size": 256,
                "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 256,
                "rope_theta": 1e6, "sliding_window": 4096, "use_sliding_window": false,
            }),
            Self::Qwen3Next => json!({
                "model_type": "qwen3_next", "num_hidden_layers": 4, "hidden_size": 96,
                "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
                "head_dim": 40, "num_attention_heads": 4, "num_key_value_heads": 2,
                "linear_num_key_heads": 5, "linear_num_value_heads": 15, "linear_key_head_dim": 12,
                "linear_value_head_dim": 20, "linear_conv_kernel_dim": 4, "mlp_only_layers": [2],
                "intermediate_size": 256, "moe_intermediate_size": 32, "num_experts": 6,
                "num_experts_per_tok": 3, "shared_expert_intermediate_size": 48,
                "rope_parameters": {
                    "rope_type": "yarn", "rope_theta": 1e4, "partial_rotary_factor": 0.5,
                    "factor": 16.0, "original_max_position_embeddings": 256,
                },
            }),
            Self::Qwen3NextFp8 => json!({
                "model_type": "qwen3_next", "num_hidden_layers": 4, "hidden_size": 256,
                "full_attention_interval": 2, "head_dim": 256, "num_attention_heads": 8,
                "num_key_value_heads": 1, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
                "linear_key_head_dim": 128, "linear_value_head_dim": 128,
                "linear_conv_kernel_dim": 4, "intermediate_size": 256, "moe_intermediate_size": 128,
                "num_experts": 12, "num_experts_per_tok": 10, "shared_expert_intermediate_size": 128,
                "norm_topk_prob": true, "partial_rotary_factor": 0.25, "rope_theta": 1e7,
                "quantization_config": fp8,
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
