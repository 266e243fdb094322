//! Bad input gets an error that names the cause, as early as it can, and harms nothing else.

use std::net::TcpListener;

use baton_tests::{Cluster, Folder, Hub, Process, Reply, Seeded, Via, baton, seeded, with};
use serde_json::json;

use crate::greedy;

#[test]
fn an_unknown_model_or_a_mistyped_folder_is_named() {
    let hub = Hub::serve(Folder::of(Seeded::Llama));
    for folder in ["./no-such-folder", "/no/such/folder", "no/such/folder"] {
        Process::run(&mut hub.baton(&["up", folder]), "").failed_with(&["no folder", folder]);
    }
    assert_eq!(hub.take_asked(), [""; 0]);
    let ended = Process::run(&mut hub.baton(&["up", "tests/absent"]), "");
    ended.failed_with(&["tests/absent", "no such model"]);
}

#[test]
fn an_unknown_architecture_is_refused_before_its_weights_are_fetched() {
    let folder =
        Folder::changed(Seeded::Llama, |draft| draft.config["model_type"] = "mamba".into());
    let causes = ["mamba", "qwen3_moe"];
    Process::run(&mut baton(&["coordinator", folder.path()]), "").failed_with(&causes);

    let hub = Hub::serve(folder);
    Process::run(&mut hub.baton(&["up", Hub::MODEL]), "").failed_with(&causes);
    assert_eq!(hub.take_asked(), ["listing", "config.json"]);
}

#[test]
fn a_missing_file_ends_up_with_its_name() {
    for file in ["model-2.safetensors", "tokenizer.json", "config.json"] {
        let folder = Folder::of(Seeded::Qwen3Moe);
        std::fs::remove_file(format!("{}/{file}", folder.path())).unwrap();
        Process::run(&mut baton(&["up", folder.path(), "--groups=2"]), "").failed_with(&[file]);
    }
}

#[test]
fn a_missing_chat_template_is_reported_at_start() {
    let folder = Folder::of(Seeded::Llama);
    std::fs::remove_file(format!("{}/tokenizer_config.json", folder.path())).unwrap();
    Cluster::start(&mut baton(&["coordinator", folder.path()])).process.logged("no chat template");
}

#[test]
fn a_port_in_use_is_named_before_anything_is_fetched() {
    let hub = Hub::serve(Folder::of(Seeded::Llama));
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    for option in ["--http", "--grpc", "--internal"] {
        let ended = Process::run(&mut hub.baton(&["up", Hub::MODEL, option, &address]), "");
        ended.failed_with(&[option, &address, "in use"]);
    }
    assert_eq!(hub.take_asked(), [""; 0]);
}

#[test]
fn an_open_port_for_workers_or_an_impossible_split_is_refused_before_the_download() {
    let hub = Hub::serve(Folder::of(Seeded::Llama));
    let up = |option| Process::run(&mut hub.baton(&["up", Hub::MODEL, option]), "");
    up("--internal=0.0.0.0:0").failed_with(&["needs a secret"]);
    assert_eq!(hub.take_asked(), [""; 0]);
    up("--tensor-parallel=4").failed_with(&["cannot split over 4 ranks"]);
    assert_eq!(hub.take_asked(), ["listing", "config.json"]);
}

#[test]
fn a_context_or_a_strategy_that_cannot_be_had_is_named() {
    let folder = Folder::of(Seeded::GraniteMoe);
    let up = |option| Process::run(&mut baton(&["up", folder.path(), "--ranks=2", option]), "");
    up("--max-context=4097").failed_with(&["--max-context 4097", "4096"]);
    up("--strategy=one-sided").failed_with(&["--strategy one-sided", "sockets"]);
}

#[test]
fn without_a_gpu_cuda_is_refused_and_auto_takes_the_cpu() {
    let folder = Folder::of(Seeded::Llama);
    let up = |device| {
        let mut command = baton(&["up", folder.path(), "--device", device]);
        command.env("CUDA_VISIBLE_DEVICES", "");
        command
    };
    Process::run(&mut up("cuda"), "").failed_with(&["--device cuda"]);
    let (auto, cpu) = (Cluster::start(&mut up("auto")), Cluster::start(&mut up("cpu")));
    assert_eq!(auto.workers()[0]["device"], cpu.workers()[0]["device"]);
}

#[test]
fn impossible_requests_are_refused_and_their_neighbours_are_unharmed() {
    let folder = Folder::of(Seeded::GraniteMoe);
    let cluster = Cluster::up(folder.path(), &["--cache-tokens=256"]);
    let good = [greedy(1, 20, 30), greedy(2, 40, 30)];
    let alone = cluster.ask_alone(Via::Grpc, &good);

    let outside = seeded::VOCAB.to_string();
    let (invalid, absent) = (["InvalidArgument", "400", "400"], ["NotFound", "404", "404"]);
    let bad = [
        // It fits the model's context, and can never fit the cache.
        (greedy(3, 300, 1), invalid, "256"),
        (greedy(3, 200, 57), invalid, "256"),
        (json!({ "prompt": [5, seeded::VOCAB] }), invalid, &outside),
        (json!({ "stop_token_ids": [seeded::VOCAB] }), invalid, &outside),
        (json!({ "logit_bias": { &outside: 1 } }), invalid, &outside),
        (json!({ "structured_outputs": { "regex": "(" } }), invalid, "regex"),
        (json!({ "n": 129 }), invalid, "128"),
        (json!({ "prompt": [] }), invalid, "empty"),
        (json!({ "temperature": -1 }), invalid, "temperature"),
        (json!({ "model": "another" }), absent, "another"),
    ];
    let beside = cluster.ask_together_while(Via::HttpStream, &good, || {
        for (fields, statuses, cause) in bad {
            for (via, status) in Via::ALL.into_iter().zip(statuses) {
                let refused = cluster.try_ask(via, &with(&good[0], fields.clone())).unwrap_err();
                assert!(refused.status == status && refused.message.contains(cause), "{refused:?}");
            }
        }
    });
    Reply::assert_same(&beside, &alone, "beside bad requests");
    assert_eq!(cluster.ask(Via::Http, &greedy(3, 200, 56)).ids.len(), 56, "the largest that fits");
    cluster.returns_to_baseline();
}

#[test]
fn a_short_grammar_that_would_take_all_memory_is_refused_and_a_large_plain_one_is_not() {
    let folder = Folder::of(Seeded::Llama);
    let cluster = Cluster::up(folder.path(), &[]);
    let ask = |constraint| {
        let body = with(&greedy(1, 20, 2), json!({ "structured_outputs": constraint }));
        cluster.try_ask(Via::Http, &body)
    };
    // It doubles at each level as it is compiled.
    let either = json!([{ "type": "object" }, { "type": "object", "required": ["a"] }]);
    let schema =
        (0..28).fold(json!({}), |a, _| json!({ "anyOf": either, "properties": { "a": a } }));
    // It compiles at once, and a worker would meet its run of optional parts only later.
    let doubled: String = (0..17).map(|at| format!("A{}: A{at} A{at}\n", at + 1)).collect();
    let grammar = format!("start: B\nB: /q{{60}}/ A17 /b/\nA0: /a?/\n{doubled}");
    for constraint in [json!({ "json": schema }), json!({ "grammar": grammar })] {
        let refused = ask(constraint).unwrap_err();
        assert!(refused.status == "400" && refused.message.contains("256 MiB"), "{refused:?}");
    }
    let properties = (0..500).map(|at| (format!("p{at}"), json!({ "type": "string" })));
    ask(json!({ "json": { "properties": serde_json::Map::from_iter(properties) } })).unwrap();
    cluster.returns_to_baseline();
}

#[test]
fn a_full_queue_refuses_more_and_finishes_what_it_holds() {
    let folder = Folder::of(Seeded::Llama);
    let cluster = Cluster::up(folder.path(), &["--max-sequences=1", "--max-queue=2"]);
    let held = [1, 2, 3].map(|seed| greedy(seed, 20, 8));
    let alone = cluster.ask_alone(Via::Grpc, &held);
    let queued = cluster.ask_together_while(Via::Grpc, &held, || {
        let statuses = Via::ALL.map(|via| cluster.try_ask(via, &held[0]).unwrap_err().status);
        assert_eq!(statuses, ["ResourceExhausted", "429", "429"]);
    });
    Reply::assert_same(&queued, &alone, "after waiting");
    cluster.returns_to_baseline();
}

#[test]
fn chat_says_so_when_it_is_given_the_http_port() {
    let folder = Folder::of(Seeded::Llama);
    let cluster = Cluster::start(&mut baton(&["coordinator", folder.path()]));
    let ended = Process::run(&mut baton(&["chat", "Hello", "--grpc", &cluster.http]), "");
    ended.failed_with(&[&cluster.http, "not the HTTP address"]);
}
