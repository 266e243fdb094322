//! The tensors of a seeded checkpoint's layers, under their published names. The layout is spelt
//! out here apart from the architectures, so that each checks the other.

use super::{Draft, FileDtype, Seeded, random, vector};

/// The size of a block's output beside the stream that it joins.
const BLOCK_GAIN: f32 = 0.5;

impl Draft {
    pub(super) fn layer(&mut self, index: usize) {
        let at = |module: &str| format!("model.layers.{index}.{module}");
        let (hidden, heads) = (self.size("hidden_size"), self.size("num_attention_heads"));
        self.norm(&at("input_layernorm"), hidden, 1.0);
        self.norm(&at("post_attention_layernorm"), hidden, 1.0);
        if matches!(
            (self.kind, index),
            (Seeded::Qwen3Next, 0 | 2 | 3) | (Seeded::Qwen3NextFp8, 0 | 2)
        ) {
            self.delta_net(&at("linear_attn"), hidden);
        } else if self.config["kv_lora_rank"].is_null() {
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
            (Seeded::Qwen3Moe, 1)
            | (Seeded::Qwen3Next, 0 | 1 | 3)
            | (Seeded::Qwen3MoeFp8 | Seeded::Qwen3NextFp8, _) => {
                let (experts, inner) =
                    (self.size("num_experts"), self.size("moe_intermediate_size"));
                self.plain(&at("mlp.gate"), &[experts, hidden], 2.0);
                for expert in 0..experts {
                    self.mlp(&at(&format!("mlp.experts.{expert}")), hidden, inner);
                }
                if self.is_hybrid() {
                    let inner = self.size("shared_expert_intermediate_size");
                    self.mlp(&at("mlp.shared_expert"), hidden, inner);
                    self.plain(&at("mlp.shared_expert_gate"), &[1, hidden], 1.5);
                }
            }
            _ => self.mlp(&at("mlp"), hidden, inner),
        }
    }

    fn attention(&mut self, module: &str, hidden: usize, heads: usize) {
        let at = |name: &str| format!("{module}.{name}");
        let normed = self.kind.name().starts_with("qwen3");
        let head = if normed { self.size("head_dim") } else { hidden / heads };
        let (queries, keys) = (heads * head, self.size("num_key_value_heads") * head);
        self.linear(
            &at("q_proj"),
            if self.is_hybrid() { 2 * queries } else { queries },
            hidden,
            1.3,
        );
        self.linear(&at("k_proj"), keys, hidden, 1.3);
        self.linear(&at("v_proj"), keys, hidden, 1.0);
        self.linear(&at("o_proj"), hidden, queries, BLOCK_GAIN);
        if self.kind == Seeded::Qwen2 {
            for (name, len) in
                [("q_proj.bias", queries), ("k_proj.bias", keys), ("v_proj.bias", keys)]
            {
                self.scattered(&at(name), len, 0.0);
            }
        }
        if normed {
            self.norm(&at("q_norm"), head, 1.3);
            self.norm(&at("k_norm"), head, 1.3);
        }
    }

    fn delta_net(&mut self, module: &str, hidden: usize) {
        let at = |name: &str| format!("{module}.{name}");
        let [key_heads, heads, key, value, taps] = [
            "num_key_heads",
            "num_value_heads",
            "key_head_dim",
            "value_head_dim",
            "conv_kernel_dim",
        ]
        .map(|key| self.size(&format!("linear_{key}")));
        let (keys, values) = (key_heads * key, heads * value);
        self.linear(&at("in_proj_qkvz"), 2 * keys + 2 * values, hidden, 1.0);
        self.plain(&at("in_proj_ba"), &[2 * heads, hidden], 1.0);
        self.plain(&at("conv1d"), &[2 * keys + values, 1, taps], 1.0);
        // States fade over tens of tokens, so that a wrong one shows for long.
        self.scattered(&at("dt_bias"), heads, -2.0);
        self.scattered(&at("A_log"), heads, -2.0);
        let norm = at("norm.weight");
        self.floats(&norm, FileDtype::BF16, &[value], vector(&norm, value, 1.0));
        self.linear(&at("out_proj"), hidden, values, BLOCK_GAIN);
    }

    fn scattered(&mut self, name: &str, len: usize, mean: f32) {
        let values = random::bell(name).take(len).map(|x| mean + x);
        self.floats(name, FileDtype::BF16, &[len], values.collect());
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
}
