//! On the CPU a reply depends on its request alone: not on its company, its chunks, the prefix
//! cache, preemption or its worker. Tokens and log-probabilities are compared bit for bit.

use baton_tests::{Cluster, Folder, Golden, Reply, Seeded, Via, with};
use serde_json::{Value, json};

use crate::greedy;

/// More than the CPU takes in one step by default.
const LONG: usize = 300;

#[test]
fn every_architecture_answers_alike_however_it_is_scheduled() {
    for kind in Seeded::ALL {
        println!("{}", kind.name());
        let folder = Folder::of(kind);
        chunks_company_and_cache_change_nothing(folder.path());
        preemption_changes_nothing(folder.path(), 400);
    }
}

#[test]
fn smollm2_answers_alike_however_it_is_scheduled() {
    chunks_company_and_cache_change_nothing(&Golden::smollm2().model);
    preemption_changes_nothing(&Golden::smollm2().model, 100);
}

#[test]
fn granite_answers_alike_however_it_is_scheduled() {
    chunks_company_and_cache_change_nothing(&Golden::granite().model);
    preemption_changes_nothing(&Golden::granite().model, 100);
}

#[test]
fn two_groups_share_the_work_and_answer_as_one_does() {
    let folder = Folder::of(Seeded::Qwen3Moe);
    let alone = Cluster::up(folder.path(), &[]).ask_alone(Via::Grpc, &mixture());

    let cluster = Cluster::up(folder.path(), &["--groups=2", "--max-sequences=2"]);
    let pids = cluster.each("pid");
    assert_eq!(cluster.each("group"), [0, 1]);
    assert!(pids[0] != pids[1] && !pids.contains(&cluster.process.pid()));
    Reply::assert_same(&cluster.ask_together(Via::HttpStream, &mixture()), &alone, "in two groups");
    assert!(cluster.each("placed").iter().all(|&placed| placed >= 2));
    cluster.returns_to_baseline();
}

/// Prompts on either side of a page, greedy and sampled. The last one is also scored.
pub fn mixture() -> Vec<Value> {
    vec![
        greedy(1, 1, 8),
        sampled(2, 15, 8),
        greedy(3, 16, 8),
        sampled(4, 17, 8),
        greedy(5, LONG, 8),
        with(&greedy(6, 70, 2), json!({ "echo": true })),
    ]
}

fn sampled(seed: u64, prompt: usize, output: usize) -> Value {
    let draw = json!({ "temperature": 0.9, "top_k": 50, "top_p": 0.95, "seed": seed });
    with(&greedy(seed, prompt, output), draw)
}

/// The most tokens that the cluster planned for a step. A device refuses a larger one.
fn step_tokens(cluster: &Cluster) -> usize {
    let line = cluster.process.logged(" tokens a step;");
    let (before, _) = line.split_once(" tokens a step;").unwrap();
    before.rsplit(' ').next().unwrap().parse().unwrap()
}

fn chunks_company_and_cache_change_nothing(model: &str) {
    // A step has room for a token of each sequence, so many sequences make for large steps.
    let roomy = Cluster::up(model, &["--log=info", "--max-sequences=320"]);
    assert!(step_tokens(&roomy) >= LONG, "the reference is chunked");
    let alone = roomy.ask_alone(Via::Grpc, &mixture());
    assert!(alone.iter().all(|reply| reply.cached_tokens == 0));
    drop(roomy);

    let cluster = Cluster::up(model, &["--log=info"]);
    assert!(step_tokens(&cluster) < LONG, "nothing is chunked");
    let together = cluster.ask_together(Via::Http, &mixture());
    Reply::assert_same(&together, &alone, "in chunks and in company");

    let again = cluster.ask_together(Via::HttpStream, &mixture());
    assert_eq!([3, 4].map(|index| again[index].cached_tokens), [16, 288], "whole pages are reused");
    Reply::assert_same(&again, &alone, "from the prefix cache");
    cluster.returns_to_baseline();
}

/// Two requests that are admitted together, and that the cache can hold only one at a time.
fn preemption_changes_nothing(model: &str, output: usize) {
    let requests = [sampled(7, 20, output), sampled(8, 27, output)];
    let cache = format!("--cache-tokens={}", output + 92);
    let cluster = Cluster::up(model, &[&cache]);
    let together = cluster.ask_together(Via::Grpc, &requests);
    assert_ne!(cluster.each("preemptions"), [0]);
    cluster.returns_to_baseline();

    let alone = Cluster::up(model, &[]).ask_alone(Via::Grpc, &requests);
    Reply::assert_same(&together, &alone, "after preemption");
}
