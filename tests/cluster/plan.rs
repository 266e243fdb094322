//! `baton plan`, for a model of Qwen3-30B-A3B's shape of which only the config is right.

use baton_tests::{Folder, Hub, Process, Seeded, with};
use serde_json::json;

#[test]
fn a_plan_needs_only_the_config_and_more_ranks_leave_more_cache() {
    let hub = Hub::serve(Folder::changed(Seeded::Qwen3MoeFp8, |draft| {
        let shape = json!({
            "num_hidden_layers": 48, "hidden_size": 2048, "num_attention_heads": 32,
            "num_key_value_heads": 4, "moe_intermediate_size": 768, "num_experts": 128,
            "num_experts_per_tok": 8, "vocab_size": 151_936, "max_position_embeddings": 40_960,
        });
        draft.config = with(&draft.config, shape);
    }));
    let plan = |options: &[&str]| Process::run(hub.baton(&["plan", Hub::MODEL]).args(options), "");
    let figures = |options: &[&str]| {
        let ended = plan(options);
        assert!(ended.status.success(), "{ended:#?}");
        ["Weights", "Workspaces", "KV cache"].map(|label| {
            let rest = ended.stdout.split_once(label).unwrap().1;
            rest.split_whitespace().next().unwrap().parse::<f64>().unwrap()
        })
    };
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
