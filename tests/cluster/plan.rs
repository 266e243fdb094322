//! `baton plan`, for models of published shapes of which only the config is right.

use baton_tests::{Ended, Folder, Hub, Process, Seeded, baton, with};
use serde_json::{Value, json};

/// The GiB on the lines with these labels.
fn figures<const N: usize>(ended: &Ended, labels: [&str; N]) -> [f64; N] {
    assert!(ended.status.success(), "{ended:#?}");
    labels.map(|label| {
        let rest = ended.stdout.split_once(label).unwrap().1;
        rest.split_whitespace().next().unwrap().parse().unwrap()
    })
}

fn reshaped(kind: Seeded, shape: Value) -> Folder {
    Folder::changed(kind, |draft| draft.config = with(&draft.config, shape))
}

#[test]
fn a_plan_needs_only_the_config_and_more_ranks_leave_more_cache() {
    let shape = json!({
        "num_hidden_layers": 48, "hidden_size": 2048, "num_attention_heads": 32,
        "num_key_value_heads": 4, "moe_intermediate_size": 768, "num_experts": 128,
        "num_experts_per_tok": 8, "vocab_size": 151_936, "max_position_embeddings": 40_960,
    });
    let hub = Hub::serve(reshaped(Seeded::Qwen3MoeFp8, shape));
    let plan = |options: &[&str]| Process::run(hub.baton(&["plan", Hub::MODEL]).args(options), "");
    let figures = |options: &[&str]| figures(&plan(options), ["Weights", "Workspaces", "KV cache"]);
    let one = figures(&["--gpu-memory=40"]);
    assert_eq!(hub.take_asked(), ["listing", "config.json"]);
    let four = figures(&["--gpu-memory=40", "--ranks=4"]);
    assert!((29.0..29.1).contains(&one[0]) && (8.7..8.9).contains(&four[0]), "{one:?} {four:?}");
    for figures in [one, four] {
        assert!((37.0..40.0).contains(&figures.iter().sum()), "{figures:?}");
    }
    plan(&["--gpu-memory=24"]).failed_with(&["weights", "more ranks"]);

    for (variable, option, split) in [
        ("BATON_RANKS", "--tensor-parallel=2", "on 2 tensor-parallel ranks"),
        ("BATON_TENSOR_PARALLEL", "--ranks=2", "on 2 ranks"),
    ] {
        let ended = Process::run(hub.baton(&["plan", Hub::MODEL, option]).env(variable, "4"), "");
        assert!(ended.stdout.contains(split), "{ended:#?}");
    }
    assert_eq!(plan(&["--ranks=2", "--tensor-parallel=2"]).status.code(), Some(2));
}

#[test]
fn deepseek_r1_fits_8_h200_and_16_h100_but_not_8_h100() {
    let shape = json!({
        "num_hidden_layers": 61, "first_k_dense_replace": 3, "hidden_size": 7168,
        "num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536,
        "kv_lora_rank": 512, "intermediate_size": 18_432, "moe_intermediate_size": 2048,
        "n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4,
        "vocab_size": 129_280, "max_position_embeddings": 163_840,
    });
    let folder = reshaped(Seeded::DeepSeekV3Fp8, shape);
    let plan = |options: &[&str]| Process::run(baton(&["plan", folder.path()]).args(options), "");
    // The experts take 609 GiB in all, and each rank has 17.8 GiB of the rest.
    for (ranks, memory, strategy) in [(8.0, 140.0, "one-sided"), (16.0, 79.0, "nccl-send-recv")] {
        let ended = plan(&[&format!("--ranks={ranks}"), &format!("--gpu-memory={memory}")]);
        let [weights, workspaces, cache] = figures(&ended, ["Weights", "Workspaces", "KV cache"]);
        assert!((weights - 609.1 / ranks - 17.8).abs() < 0.1, "{ended:#?}");
        assert!((memory - 2.0..memory).contains(&(weights + workspaces + cache)), "{ended:#?}");
        assert!(ended.stdout.contains("a context of 163840") && ended.stdout.contains(strategy));
    }
    plan(&["--ranks=8"]).failed_with(&["weights take 93.91 GiB of a GPU's 79.00 GiB"]);
}

#[test]
fn qwen3_next_fits_one_h200_with_fewer_sequences_than_were_asked_for() {
    let shape = json!({
        "num_hidden_layers": 48, "full_attention_interval": 4, "hidden_size": 2048,
        "num_attention_heads": 16, "num_key_value_heads": 2, "linear_num_key_heads": 16,
        "linear_num_value_heads": 32, "moe_intermediate_size": 512, "num_experts": 512,
        "shared_expert_intermediate_size": 512, "vocab_size": 151_936,
        "max_position_embeddings": 262_144,
    });
    let folder = reshaped(Seeded::Qwen3NextFp8, shape);
    let mut plan = baton(&["plan", folder.path(), "--gpu-memory=140", "--max-sequences=2048"]);
    let ended = Process::run(&mut plan, "");
    let all @ [weights, _, cache, state] =
        figures(&ended, ["Weights", "Workspaces", "KV cache", "State"]);
    assert!((74.0..76.0).contains(&weights) && (cache - state).abs() < 0.2, "{ended:#?}");
    assert!((138.0..140.0).contains(&all.iter().sum()), "{ended:#?}");
    for said in ["a context of 262144", "sequences lowered from 2048", "state of 2048 would take"] {
        assert!(ended.stdout.contains(said), "{ended:#?}");
    }
}
