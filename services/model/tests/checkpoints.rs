//! Checkpoints as they are shipped: the spellings that must agree, and the faults that must be
//! named.

use std::path::Path;

use baton_model::seeded::{Draft, DraftTensor, Seeded};
use baton_model::{Checkpoint, Config, Shard, read_json};
use safetensors::Dtype;
use serde_json::{Value, json};
use tempfile::TempDir;

const INDEX: &str = "model.safetensors.index.json";

fn written(draft: &Draft) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    draft.write(dir.path()).unwrap();
    dir
}

/// Reads `base` with some keys replaced, from a folder with no weights.
fn config(base: &Value, changes: Value) -> baton_model::Result<Config> {
    let (dir, mut keys) = (tempfile::tempdir().unwrap(), base.as_object().unwrap().clone());
    keys.extend(changes.as_object().unwrap().clone());
    std::fs::write(dir.path().join("config.json"), Value::from(keys).to_string()).unwrap();
    Config::read(dir.path())
}

#[track_caller]
fn assert_names<T>(result: baton_model::Result<T>, cause: &str) {
    let message = result.err().unwrap_or_else(|| panic!("`{cause}` was accepted")).to_string();
    assert!(message.contains(cause), "`{message}` lacks `{cause}`");
}

fn edit_index(dir: &Path, edit: impl FnOnce(&mut Value)) {
    let mut index: Value = read_json(&dir.join(INDEX)).unwrap();
    edit(&mut index["weight_map"]);
    std::fs::write(dir.join(INDEX), index.to_string()).unwrap();
}

#[test]
fn every_spelling_gives_one_config() {
    let llama = Seeded::Llama.draft().config;
    let expected = config(&llama, json!({})).unwrap();
    let mut rope = llama["rope_scaling"].clone();
    rope["rope_theta"] = llama["rope_theta"].clone();
    let new = json!({ "rope_parameters": rope, "rope_scaling": null, "rope_theta": null });
    assert_eq!(config(&llama, new).unwrap(), expected);
    assert_eq!(
        config(&json!({ "hidden_size": 8 }), json!({ "text_config": llama })).unwrap(),
        expected
    );

    for key in ["dtype", "torch_dtype"] {
        assert_eq!(config(&llama, json!({ key: "float16" })).unwrap(), expected);
    }

    let moe = Seeded::Qwen3Moe.draft().config;
    let renamed = json!({
        "num_experts": null, "num_local_experts": 7, "partial_rotary_factor": 1.0,
        "sliding_window": 4096, "use_sliding_window": false,
    });
    assert_eq!(config(&moe, renamed).unwrap(), config(&moe, json!({})).unwrap());
}

/// The gains and frequencies are those of transformers 5.17.
#[test]
fn yarn_is_read_with_each_of_its_keys() {
    let (base, original) = (Seeded::Qwen3.draft().config, "original_max_position_embeddings");
    for (mut rope, context, gain, frequencies) in [
        (
            json!({ "factor": 4.0, original: 32768 }),
            131_072,
            1.138_629,
            [1.333_521e-2, 1.848_277e-3, 1.798_412e-4],
        ),
        (json!({ "factor": 2.0 }), 81_920, 1.069_315, [1.333_521e-2, 2.092_389e-3, 2.728_624e-4]),
        (
            json!({
                "factor": 40, original: 4096, "mscale": 1.0, "mscale_all_dim": 0.7,
                "beta_fast": 16, "beta_slow": 2,
            }),
            163_840,
            1.087_955,
            [9.434_664e-3, 5.928_435e-5, 1.054_241e-5],
        ),
        (
            json!({ "factor": 32.0, original: 4096, "truncate": false, "attention_factor": 1.2 }),
            131_072,
            1.2,
            [8.477_576e-3, 3.628_458e-4, 1.317_802e-5],
        ),
    ] {
        (rope["rope_type"], rope["rope_theta"]) = ("yarn".into(), 1e6.into());
        let changes = json!({ "rope_parameters": rope, "max_position_embeddings": 40_960 });
        let config = config(&base, changes).unwrap();
        assert_eq!(config.max_context, context);
        let got = [20, 28, 36].map(|pair| config.rotary_frequencies[pair]);
        let scale = (config.attention_scale, gain * gain / 128f32.sqrt());
        for (got, expected) in got.into_iter().zip(frequencies).chain([scale]) {
            assert!((got / expected - 1.0).abs() < 1e-5, "{rope} gives {got}, not {expected}");
        }
    }
}

#[test]
fn a_key_that_would_change_the_answer_is_refused_by_name() {
    let base = Seeded::Qwen3Moe.draft().config;
    let quantized = |keys| json!({ "quantization_config": keys });
    for (changes, cause) in [
        (json!({ "model_type": "mamba" }), "\"mamba\"; the supported architectures are llama"),
        (json!({ "rope_scaling": { "type": "dynamic", "factor": 4 } }), "dynamic"),
        (json!({ "rope_scaling": { "type": "yarn", "beta_slow": 40 } }), "below `beta_slow`"),
        (json!({ "rope_parameters": { "rope_type": "llama3" } }), "`factor` is missing"),
        (json!({ "partial_rotary_factor": 0.5 }), "partial_rotary_factor"),
        (json!({ "attention_bias": true }), "attention_bias"),
        (json!({ "mlp_bias": true }), "mlp_bias"),
        (json!({ "use_sliding_window": true }), "use_sliding_window"),
        (json!({ "sliding_window": 512 }), "`sliding_window`"),
        (json!({ "layer_types": ["full_attention", "sliding_attention"] }), "sliding_attention"),
        (json!({ "hidden_act": "gelu" }), "gelu"),
        (quantized(json!({ "quant_method": "awq" })), "awq"),
        (json!({ "quantization": { "bits": 4 } }), "`quantization` is {\"bits\":4}"),
        (quantized(json!({ "quant_method": "fp8" })), "weight_block_size"),
        (quantized(json!({ "quant_method": "fp8", "weight_block_size": [1, 32] })), "[1,32]"),
        (json!({ "hidden_size": null }), "`hidden_size` is missing"),
        (json!({ "hidden_size": "128" }), "`hidden_size` is malformed"),
        (json!({ "num_attention_heads": 0 }), "`num_attention_heads` is 0"),
        (json!({ "num_key_value_heads": 3 }), "does not divide"),
        (json!({ "head_dim": 63 }), "`head_dim` is 63"),
        (json!({ "rope_theta": -1 }), "`rope_theta` is -1"),
        (json!({ "num_experts_per_tok": 8 }), "only 7 experts"),
    ] {
        assert_names(config(&base, changes), cause);
    }
}

#[test]
fn deepseeks_own_variants_are_refused_by_name() {
    let base = Seeded::DeepSeekV3.draft().config;
    for (changes, cause) in [
        (json!({ "scoring_func": "softmax" }), "scoring_func"),
        (json!({ "topk_method": "greedy" }), "topk_method"),
        (json!({ "moe_layer_freq": 2 }), "moe_layer_freq"),
        (json!({ "rope_interleave": false }), "rope_interleave"),
        (json!({ "qk_rope_head_dim": 7 }), "`qk_rope_head_dim` is 7"),
        (json!({ "n_shared_experts": 1 << 24 }), "n_shared_experts"),
        (json!({ "rope_theta": 1 }), "yarn needs more than 1"),
        (json!({ "rope_scaling": { "type": "yarn", "factor": 1e-44 } }), "not finite"),
        (
            json!({ "rope_scaling": { "type": "yarn", "factor": 4, "mscale_all_dim": 1e30 } }),
            "not finite",
        ),
        (json!({ "n_group": 5 }), "`n_group` is 5"),
        (json!({ "n_group": 12 }), "`n_group` is 12"),
        (json!({ "topk_group": 5 }), "`topk_group` is 5, not between 1 and 4"),
        (json!({ "topk_group": 1, "num_experts_per_tok": 4 }), "not between 2 and 4"),
    ] {
        assert_names(config(&base, changes), cause);
    }
}

#[test]
fn qwen3_nexts_spellings_agree_and_its_variants_are_refused_by_name() {
    let base = Seeded::Qwen3NextFp8.draft().config;
    let kinds = ["linear_attention", "full_attention"];
    let new = json!({
        "full_attention_interval": null, "layer_types": kinds.repeat(2), "head_dim": null,
        "partial_rotary_factor": null, "rope_parameters": { "partial_rotary_factor": 0.25 },
    });
    assert_eq!(config(&base, new).unwrap(), config(&base, json!({})).unwrap());
    for (changes, cause) in [
        (json!({ "layer_types": kinds }), "lists 2 of 4"),
        (json!({ "layer_types": ([kinds, ["mamba"; 2]].concat()) }), "mamba"),
        (json!({ "full_attention_interval": 5 }), "leaves no attention"),
        (json!({ "partial_rotary_factor": 1.5 }), "`partial_rotary_factor` is 1.5"),
        (json!({ "linear_num_key_heads": 3 }), "does not divide"),
        (json!({ "linear_key_head_dim": 1 << 24 }), "a state of over"),
        (json!({ "linear_conv_kernel_dim": 0 }), "`linear_conv_kernel_dim` is 0"),
        (
            json!({ "model_type": "qwen3_moe", "partial_rotary_factor": 1, "layer_types": kinds }),
            "linear_attention",
        ),
    ] {
        assert_names(config(&base, changes), cause);
    }
}

#[test]
fn only_the_prediction_layers_that_the_config_counts_are_skipped() {
    let mut draft = Seeded::DeepSeekV3.draft();
    let spare = draft.tensors["model.norm.weight"].clone();
    draft.tensors.insert("model.layers.3.eh_proj.bias".into(), spare);
    assert_names(Checkpoint::open(written(&draft).path(), Shard::ALONE), "eh_proj.bias` is a bias");
    draft.config["num_nextn_predict_layers"] = 1.into();
    assert!(Checkpoint::open(written(&draft).path(), Shard::ALONE).is_ok());
}

#[test]
fn json_may_have_a_byte_order_mark_and_pythons_bare_words() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("config.json");
    let text = r#"{"limit": [-Infinity, Infinity, NaN], "NaN": "\"Infinity\\", "é": NaN}"#;
    std::fs::write(&path, format!("\u{feff}{text}")).unwrap();
    let expected = json!({ "limit": [-1e308, 1e308, "NaN"], "NaN": "\"Infinity\\", "é": "NaN" });
    assert_eq!(read_json::<Value>(&path).unwrap(), expected);

    let llama = Seeded::Llama.draft().config.to_string();
    std::fs::write(&path, llama.replace("50000", "NaN")).unwrap();
    assert_names(Config::read(dir.path()), "`rope_theta` is malformed");

    std::fs::write(&path, "{\n\"cut\":").unwrap();
    assert_names(read_json::<Value>(&path), "config.json: EOF while parsing a value at line 2");
}

#[test]
fn a_missing_or_cut_shard_is_named() {
    let dir = written(&Seeded::Llama.draft());
    let shard = dir.path().join("model-2.safetensors");
    let bytes = std::fs::read(&shard).unwrap();
    std::fs::write(&shard, &bytes[..bytes.len() - 1]).unwrap();
    assert_names(
        Checkpoint::open(dir.path(), Shard::ALONE),
        "model-2.safetensors: it is damaged or cut short",
    );
    std::fs::remove_file(&shard).unwrap();
    assert_names(Checkpoint::open(dir.path(), Shard::ALONE), "model-2.safetensors: No such file");
}

#[test]
fn the_index_decides_where_a_tensor_comes_from() {
    let (mut draft, name) = (Seeded::Llama.draft(), "model.norm.weight");
    let good = written(&draft);
    draft.tensors.get_mut(name).unwrap().shape = vec![2, 96];
    let dir = written(&draft);
    std::fs::copy(good.path().join("model-2.safetensors"), dir.path().join("fresh")).unwrap();
    assert_names(
        Checkpoint::open(dir.path(), Shard::ALONE),
        "is [2, 96], but config.json implies [192]",
    );

    edit_index(dir.path(), |files| files[name] = "fresh".into());
    assert!(Checkpoint::open(dir.path(), Shard::ALONE).is_ok());
    edit_index(dir.path(), |files| files[name] = "model-1.safetensors".into());
    assert_names(
        Checkpoint::open(dir.path(), Shard::ALONE),
        "`model.norm.weight` in model-1.safetensors",
    );
}

#[test]
fn a_single_file_needs_no_index() {
    let mut draft = Seeded::Llama.draft();
    draft.config["num_hidden_layers"] = 1.into();
    let dir = tempfile::tempdir().unwrap();
    let views = draft.tensors.iter().map(|(name, DraftTensor { dtype, shape, bytes })| {
        (name, safetensors::tensor::TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
    std::fs::write(dir.path().join("config.json"), draft.config.to_string()).unwrap();
    assert_names(Checkpoint::open(dir.path(), Shard::ALONE), "model.safetensors: No such file");
    safetensors::serialize_to_file(views, None, &dir.path().join("model.safetensors")).unwrap();
    assert_eq!(Checkpoint::open(dir.path(), Shard::ALONE).unwrap().config().layers, 1);
}

#[test]
fn granites_experts_may_have_the_names_of_transformers_5() {
    let mut draft = Seeded::GraniteMoe.draft();
    let renamed = |name: String| {
        name.replace("router.layer", "router")
            .replace("input_linear.weight", "experts.gate_up_proj")
            .replace("output_linear.weight", "experts.down_proj")
    };
    draft.tensors = draft.tensors.into_iter().map(|(name, it)| (renamed(name), it)).collect();
    assert!(Checkpoint::open(written(&draft).path(), Shard::ALONE).is_ok());
}

#[test]
fn a_missing_weight_scale_or_untied_head_is_named() {
    let whole = Seeded::Qwen3MoeFp8.draft();
    for name in [
        "model.layers.1.mlp.experts.11.down_proj.weight",
        "model.layers.0.self_attn.k_proj.weight_scale_inv",
        "lm_head.weight",
    ] {
        let mut draft = whole.clone();
        draft.tensors.remove(name);
        assert_names(
            Checkpoint::open(written(&draft).path(), Shard::ALONE),
            &format!("`{name}` is missing"),
        );
    }
}

#[test]
fn the_nested_config_decides_whether_the_head_is_tied() {
    for (top, nested) in [(false, true), (true, false)] {
        let mut draft = Seeded::Llama.draft();
        draft.config["tie_word_embeddings"] = top.into();
        draft.config["text_config"] = json!({ "tie_word_embeddings": nested });
        assert_eq!(Checkpoint::open(written(&draft).path(), Shard::ALONE).is_ok(), nested);
    }
}

#[test]
fn a_tensor_that_would_change_the_answer_is_refused_and_a_spare_one_is_not() {
    let whole = Seeded::Qwen3Fp8.draft();
    let open = |name: &str, dtype, shape: &[usize]| {
        let bytes = vec![0; shape.iter().product::<usize>() * Dtype::bitsize(&dtype) / 8];
        let mut draft = whole.clone();
        draft.tensors.insert(name.into(), DraftTensor { dtype, shape: shape.into(), bytes });
        Checkpoint::open(written(&draft).path(), Shard::ALONE)
    };
    let key = "model.layers.0.self_attn.k_proj";
    assert_names(open(&format!("{key}.bias"), Dtype::BF16, &[128]), "k_proj.bias` is a bias");
    assert_names(open(&format!("{key}.weight"), Dtype::I8, &[128, 256]), "weight` is I8");
    assert_names(open(&format!("{key}.weight"), Dtype::BF16, &[128, 256]), "mixes bf16 and FP8");
    assert_names(open(&format!("{key}.weight_scale_inv"), Dtype::F32, &[2, 1]), "implies [1, 2]");
    assert_names(open("lm_head.weight", Dtype::F8_E4M3, &[515, 256]), "is F8_E4M3");
    assert!(open("mtp.fc.weight", Dtype::F16, &[4]).is_ok());
}
