//! Models by hub name, from a hub that the test runs.

use baton_tests::{Cluster, Folder, Hub, Process, Reply, Seeded, Via};

use crate::by_hand::becomes;
use crate::greedy;

const TEXT: [&str; 5] =
    ["listing", "config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json"];
const WEIGHTS: [&str; 3] =
    ["model.safetensors.index.json", "model-1.safetensors", "model-2.safetensors"];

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
    let size = std::fs::metadata(format!("{}/{}", folder.path(), WEIGHTS[2])).unwrap().len();
    let hub = Hub::serve(folder);

    hub.cut_once(WEIGHTS[2]);
    Process::run(&mut hub.baton(&["up", Hub::MODEL]), "").failed_with(&["download", WEIGHTS[2]]);
    hub.take_asked();
    let cluster = Cluster::start(&mut hub.baton(&["up", Hub::MODEL]));
    assert_eq!(hub.take_asked(), ["listing", &format!("{} from {}", WEIGHTS[2], size / 2 - 1)]);
    Reply::assert_same(&cluster.ask_alone(Via::Grpc, &request), &from_folder, "from the hub");
}

#[test]
fn a_default_that_cannot_be_applied_is_refused_before_the_weights_are_fetched() {
    let folder = Folder::of(Seeded::Llama);
    let defaults = format!("{}/generation_config.json", folder.path());
    std::fs::write(defaults, r#"{ "repetition_penalty": 1.1 }"#).unwrap();
    let hub = Hub::serve(folder);
    let ended = Process::run(&mut hub.baton(&["up", Hub::MODEL]), "");
    ended.failed_with(&["repetition_penalty", "key removed"]);
    assert_eq!(hub.take_asked(), TEXT[..4]);
}
