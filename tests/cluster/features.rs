//! What a request may ask for holds alike over each protocol, across a hand-off and across a replay.

use std::time::Duration;

use baton_tests::{Cluster, Folder, Metrics, Reply, Seeded, Signal, Via};
use baton_tests::{eventually, random_ids, seeded, signal, with};
use serde_json::{Value, json};

use crate::greedy;
use crate::handoff::{alone, split};

const SIDES: [&str; 2] = ["--prefill=1", "--generation=1"];
/// The id of the letter `z` in a seeded checkpoint.
const Z: u32 = 3 + b'z' as u32;

/// All have one id, which is the client's own and must confuse nothing.
fn sampled(seed: u64, more: Value) -> Value {
    with(
        &with(
            &greedy(seed, 40, 60),
            json!({ "temperature": 1, "seed": seed, "request_id": "one" }),
        ),
        more,
    )
}

fn with_tools(choice: Value) -> Value {
    let tool = |name: &str| {
        let parameters = json!({ "properties": { name: { "enum": [1, 2] } }, "required": [name],
                                 "additionalProperties": false });
        json!({ "type": "function", "function": { "name": name, "parameters": parameters } })
    };
    json!({ "messages": [{ "role": "user", "content": "Hello" }], "tools": [tool("up"), tool("down")],
            "tool_choice": choice, "max_tokens": 1000, "seed": 1, "logprobs": 1 })
}

#[test]
fn each_setting_has_its_effect_and_the_same_one_however_the_request_travels() {
    let folder = Folder::of(Seeded::Qwen3);
    let eager = json!({ "ignore_eos": false, "logit_bias": { seeded::EOS.to_string(): 100 } });
    let schema =
        json!({ "type": "array", "items": { "type": "boolean" }, "minItems": 2, "maxItems": 2 });
    let requests = [
        greedy(1, 40, 60),
        sampled(1, json!({ "min_p": 1 })),
        sampled(1, json!({ "temperature": 1e-4 })),
        sampled(2, json!({ "logit_bias": { Z.to_string(): 100 } })),
        sampled(3, with(&eager, json!({ "min_tokens": 5 }))),
        with(&greedy(1, 40, 60), json!({ "presence_penalty": -2, "frequency_penalty": -2 })),
        with(&greedy(1, 40, 60), json!({ "repetition_penalty": 0.1 })),
        sampled(4, json!({ "structured_outputs": { "regex": "[a-p]{9}é" } })),
        sampled(5, json!({ "structured_outputs": { "json": schema }, "max_tokens": 500 })),
        sampled(
            6,
            json!({ "structured_outputs": { "grammar": r#"root ::= "(" root ")" | "x""# } }),
        ),
        with_tools(json!("required")),
        with_tools(json!({ "type": "function", "function": { "name": "down" } })),
    ];
    let replies = alone(&folder, &requests);
    let [plain, narrow, cold, biased, held, added, scaled, regex, json, nested, required, named] =
        &replies[..]
    else {
        unreachable!()
    };
    assert_eq!([&narrow.ids, &cold.ids], [&plain.ids; 2]);
    assert_eq!(biased.text, "z".repeat(60));
    assert_eq!((held.ids.len(), &*held.finish), (6, "stop"));
    assert!(added.ids != plain.ids && scaled.ids != plain.ids);
    assert!(regex.text.len() == 11 && regex.text.ends_with('é') && regex.finish == "stop");
    serde_json::from_str::<[bool; 2]>(&json.text).unwrap();
    assert_eq!(nested.text.trim_matches(['(', ')']), "x");
    assert_eq!(
        [&*required.finish, &*named.finish, &named.calls[0][0]],
        ["tool_calls", "stop", "down"]
    );
    for [name, arguments] in required.calls.iter().chain(&named.calls) {
        assert!(serde_json::from_str::<Value>(arguments).unwrap()[name].is_number());
    }
    assert!(replies.iter().all(|reply| reply.scores.len() == reply.ids.len()));

    let cluster = split(folder.path(), &SIDES);
    for via in Via::ALL {
        Reply::assert_same(&cluster.ask_together(via, &requests), &replies, "after a hand-off");
    }
    assert!(cluster.handoffs("done") > 0 && cluster.handoffs("recomputes") == 0);
    cluster.returns_to_baseline();
}

#[test]
fn choices_are_drawn_apart_from_one_prefill_and_their_prompt_counts_once() {
    let folder = Folder::of(Seeded::Llama);
    let one = sampled(1, json!({ "prompt": random_ids(1, 161), "max_tokens": 8 }));
    let four = with(&one, json!({ "n": 4 }));
    let mut expected = None;
    for cluster in [Cluster::up(folder.path(), &[]), split(folder.path(), &SIDES)] {
        let cold = cluster.ask(Via::Http, &four);
        assert_eq!([cold.prompt_tokens, cold.cached_tokens, cold.completion_tokens], [161, 0, 32]);
        Metrics::of(&cluster).has(&[("prefix_cache_hits_total", 3 * 160)]);
        let draws: std::collections::HashSet<_> =
            cold.choices().map(|choice| &choice.ids).collect();
        assert_eq!(draws.len(), 4);
        assert_eq!(cluster.ask(Via::Grpc, &one).ids, cold.ids);

        let warm = expected.get_or_insert(Reply { cached_tokens: 160, ..cold });
        Via::ALL.into_iter().for_each(|via| assert_eq!(&cluster.ask(via, &four), warm));
        let salted = with(&one, json!({ "cache_salt": "mine" }));
        assert_eq!(Via::ALL.map(|via| cluster.ask(via, &salted).cached_tokens), [0, 160, 160]);
        cluster.returns_to_baseline();
    }
}

#[test]
fn a_batch_gives_what_its_prompts_give_alone() {
    let folder = Folder::of(Seeded::Llama);
    let cluster = split(folder.path(), &SIDES);
    let prompts = json!([random_ids(1, 30), "Some text", random_ids(2, 2)]);
    let ask = |via, prompt: &Value| {
        cluster.ask(
            via,
            &sampled(1, json!({ "prompt": prompt, "n": 2, "echo": true, "max_tokens": 4 })),
        )
    };
    let each =
        |reply: &Reply| Vec::from_iter(reply.choices().map(|c| (c.text.clone(), c.scores.clone())));
    let singly: Vec<_> = (0..3).flat_map(|at| each(&ask(Via::Grpc, &prompts[at]))).collect();
    Via::ALL.into_iter().for_each(|via| assert_eq!(each(&ask(via, &prompts)), singly));
    cluster.returns_to_baseline();
}

#[test]
fn choices_a_grammar_and_penalties_go_on_unchanged_after_their_worker_is_killed() {
    let folder = Folder::of(Seeded::Llama);
    let rules = json!({ "n": 3, "structured_outputs": { "regex": "([q-z]{3}[0-9]){150}" },
                        "frequency_penalty": 1, "max_tokens": 700 });
    let request = [sampled(1, rules)];
    let expected = alone(&folder, &request);
    let cluster = split(folder.path(), &SIDES);
    let generated = || Metrics::of(&cluster).sum("generation_tokens_total");
    let worker = cluster.each_of("generation", "pid")[0];
    signal(worker, Signal::STOP);
    std::thread::scope(|scope| {
        let asking = scope.spawn(|| cluster.ask_alone(Via::HttpStream, &request));
        eventually("every choice has its first token", || (generated() == 3.0).then_some(()));
        // It runs only between looks, so that it cannot finish unseen.
        eventually("every choice is under way", || {
            signal(worker, Signal::CONT);
            std::thread::sleep(Duration::from_millis(1));
            signal(worker, Signal::STOP);
            (cluster.handoffs("done") == 3 && generated() > 60.0).then_some(())
        });
        signal(worker, Signal::KILL);
        Reply::assert_same(&asking.join().unwrap(), &expected, "after a replay");
    });
    assert_eq!(cluster.get("/v1/cluster").1["replays"], 3);
    assert!(
        expected[0].choices().all(|choice| choice.text.len() == 600 && choice.finish == "stop")
    );
    cluster.returns_to_baseline();
}

#[test]
fn a_request_of_higher_priority_leaves_the_queue_first() {
    let folder = Folder::of(Seeded::Llama);
    let cluster = Cluster::up(folder.path(), &["--max-sequences=1"]);
    let (worker, same) = (cluster.each("pid")[0], greedy(1, 33, 1));
    signal(worker, Signal::STOP);
    let requests = [greedy(2, 8, 1), same.clone(), with(&same, json!({ "priority": -1 }))];
    let replies = requests.map(|request| cluster.begin(&request));
    signal(worker, Signal::CONT);
    // Of two with one prompt, the later to run finds it cached.
    let cached = replies.map(|mut reply| {
        std::iter::from_fn(|| cluster.next(&mut reply)).last().unwrap().usage.unwrap().cached_tokens
    });
    assert_eq!(cached, [0, 32, 0]);
}
