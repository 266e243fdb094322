//! Models by hub name, from a hub that the test runs.

use std::process::Command;

use baton_tests::{Cluster, Folder, Hub, Process, Reply, Seeded, Via};

use crate::by_hand::becomes;
use crate::greedy;
use crate::handoff::alone;

const TEXT: [&str; 5] =
    ["listing", "config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json"];
const WEIGHTS: [&str; 3] =
    ["model.safetensors.index.json", "model-1.safetensors", "model-2.safetensors"];

/// The command that needs least of a model.
fn plan(hub: &Hub) -> Command {
    hub.baton(&["plan", Hub::MODEL])
}

#[track_caller]
fn succeeds(command: &mut Command) {
    let ended = Process::run(command, "");
    assert!(ended.status.success(), "{ended:#?}");
}

#[test]
fn only_the_needed_files_are_fetched_and_only_once() {
    let folder = Folder::of(Seeded::Llama);
    std::fs::write(format!("{}/consolidated.safetensors", folder.path()), "unused").unwrap();
    let hub = Hub::serve(folder);

    Cluster::start(&mut hub.baton(&["up", Hub::MODEL, "--groups=2"]));
    assert_eq!(hub.take_asked(), [&TEXT[..], &WEIGHTS].concat());
    let cluster = Cluster::start(&mut hub.baton(&["up", Hub::MODEL]));
    assert_eq!(hub.take_asked(), [""; 0]);
    assert_eq!(cluster.get("/v1/models").1["data"][0]["id"], Hub::MODEL);
}

#[test]
fn a_coordinator_leaves_the_weights_to_its_workers() {
    let hub = Hub::serve(Folder::of(Seeded::Llama));
    let cluster = Cluster::start(&mut hub.baton(&["coordinator", Hub::MODEL]));
    assert_eq!(hub.take_asked(), TEXT);

    let _worker = Process::spawn(&mut hub.baton(&["worker", "--coordinator", &cluster.internal]));
    becomes(&cluster, true);
    assert_eq!(hub.take_asked(), [&["listing"][..], &WEIGHTS].concat());
}

#[test]
fn a_broken_download_goes_on_where_it_stopped() {
    let (folder, request) = (Folder::of(Seeded::Llama), [greedy(1, 20, 8)]);
    let from_folder = Cluster::up(folder.path(), &[]).ask_alone(Via::Grpc, &request);
    let (hub, file) = (Hub::serve(folder), WEIGHTS[2]);
    let from = |byte| format!("{file} from {byte}");

    // The third attempt gets no further than the second.
    [1000, 1001, 1].into_iter().for_each(|bytes| hub.cut(file, bytes));
    Process::run(&mut hub.baton(&["up", Hub::MODEL]), "").failed_with(&["download", file]);
    assert!(hub.take_asked().ends_with(&[file.into(), from(999), from(1999)]));
    let cluster = Cluster::start(&mut hub.baton(&["up", Hub::MODEL]));
    assert_eq!(hub.take_asked(), ["listing", &from(1999)]);
    Reply::assert_same(&cluster.ask_alone(Via::Grpc, &request), &from_folder, "from the hub");
}

#[test]
fn a_default_that_cannot_be_applied_is_refused_before_the_weights_are_fetched() {
    let folder = Folder::of(Seeded::Llama);
    let defaults = format!("{}/generation_config.json", folder.path());
    std::fs::write(defaults, r#"{ "num_beams": 4 }"#).unwrap();
    let hub = Hub::serve(folder);
    let ended = Process::run(&mut hub.baton(&["up", Hub::MODEL]), "");
    ended.failed_with(&["num_beams", "key removed"]);
    assert_eq!(hub.take_asked(), TEXT[..4]);
}

#[test]
fn a_revision_reaches_the_workers_and_is_cached_beside_main() {
    let (hub, other) = (Hub::serve(Folder::of(Seeded::Llama)), Folder::of(Seeded::Qwen2));
    let (commit, request) = (hub.publish("refs/pr/1", &other), [greedy(1, 20, 8)]);
    let expected = alone(&other, &request);
    succeeds(&mut plan(&hub));
    for (revision, fetches) in [("refs/pr/1", true), ("refs/pr/1", false), (&commit, false)] {
        hub.take_asked();
        let cluster = Cluster::start(&mut hub.baton(&["up", Hub::MODEL, "--revision", revision]));
        assert_eq!(hub.take_asked().is_empty(), !fetches);
        Reply::assert_same(&cluster.ask_alone(Via::Grpc, &request), &expected, revision);
        assert_eq!(cluster.get("/v1/models").1["data"][0]["id"], Hub::MODEL);
    }
    let refs = hub.home().join("hub/models--tests--seeded/refs");
    assert_ne!(std::fs::read_to_string(refs.join("main")).unwrap(), commit);

    Process::run(plan(&hub).arg("--revision=v9"), "").failed_with(&["revision `v9`"]);
    Process::run(plan(&hub).arg("--revision=../v9"), "").failed_with(&["no branch"]);
    Process::run(&mut hub.baton(&["plan", other.path(), "--revision=v9"]), "")
        .failed_with(&["is a folder"]);
}

#[test]
fn a_gated_model_needs_a_token_and_the_variable_wins_over_the_saved_one() {
    let hub = Hub::serve(Folder::of(Seeded::Llama));
    hub.gate("right");
    Process::run(&mut plan(&hub), "").failed_with(&["config.json", "401", "HF_TOKEN"]);
    std::fs::write(hub.home().join("token"), "right\n").unwrap();
    Process::run(plan(&hub).env("HF_TOKEN", "wrong"), "").failed_with(&["401"]);
    succeeds(plan(&hub).env("HF_TOKEN", ""));
    std::fs::remove_file(hub.home().join("token")).unwrap();
    Cluster::start(hub.baton(&["up", Hub::MODEL]).env("HF_TOKEN", "right"));
}

#[test]
fn offline_the_hub_is_not_asked_and_what_the_cache_lacks_is_named() {
    let hub = Hub::serve(Folder::of(Seeded::Llama));
    Process::run(plan(&hub).env("HF_HUB_OFFLINE", "1"), "")
        .failed_with(&["HF_HUB_OFFLINE", "config.json"]);
    succeeds(plan(&hub).env("HF_HUB_OFFLINE", "0"));
    assert_eq!(hub.take_asked(), TEXT[..2]);
    succeeds(plan(&hub).env("HF_HUB_OFFLINE", "True"));
    Process::run(hub.baton(&["up", Hub::MODEL]).env("HF_HUB_OFFLINE", "1"), "")
        .failed_with(&["HF_HUB_OFFLINE", "tokenizer.json"]);
    assert_eq!(hub.take_asked(), [""; 0]);
}

#[test]
fn the_cache_is_where_the_standard_variables_say() {
    let hub = Hub::serve(Folder::of(Seeded::Llama));
    for (variable, within) in [
        ("HOME", ".cache/huggingface/hub"),
        ("XDG_CACHE_HOME", "huggingface/hub"),
        ("HF_HUB_CACHE", ""),
    ] {
        let (mut command, place) = (plan(&hub), hub.home().join(variable));
        command.env_remove("HF_HOME").env_remove("XDG_CACHE_HOME").env("HOME", hub.home());
        succeeds(command.env(variable, &place));
        assert!(place.join(within).join("models--tests--seeded/refs/main").exists(), "{variable}");
    }
}

#[test]
fn defaults_that_another_client_did_not_fetch_come_from_the_commit_that_it_did() {
    let (folder, hub) = (Folder::of(Seeded::Llama), Hub::serve(Folder::of(Seeded::Qwen2)));
    let (commit, model) =
        (hub.publish("old", &folder), hub.home().join("hub/models--tests--seeded"));
    let snapshot = model.join("snapshots").join(&commit);
    std::fs::create_dir_all(&snapshot).unwrap();
    std::fs::create_dir_all(model.join("refs")).unwrap();
    std::fs::write(model.join("refs/main"), commit).unwrap();
    for file in ["config.json", "tokenizer_config.json", "tokenizer.json"] {
        let blob = format!("{}/{file}", folder.path());
        std::os::unix::fs::symlink(blob, snapshot.join(file)).unwrap();
    }
    let coordinator = || hub.baton(&["coordinator", Hub::MODEL]);
    Cluster::start(coordinator().env("HF_HUB_OFFLINE", "1"));
    for asked in [&["listing", "generation_config.json"][..], &[]] {
        Cluster::start(&mut coordinator());
        assert_eq!(hub.take_asked(), asked);
    }
}

#[test]
fn a_quantisation_that_only_a_file_of_its_own_tells_of_is_refused_before_the_weights() {
    let folder = Folder::of(Seeded::Llama);
    let described = r#"{ "quantization": { "quant_algo": "NVFP4" } }"#;
    std::fs::write(format!("{}/hf_quant_config.json", folder.path()), described).unwrap();
    let hub = Hub::serve(folder);
    Process::run(&mut hub.baton(&["up", Hub::MODEL]), "").failed_with(&["ModelOpt", "NVFP4"]);
    assert_eq!(hub.take_asked(), ["listing", "hf_quant_config.json", "config.json"]);
}
