//! From events to deltas.

use std::sync::Arc;

use baton_coordinator::{self as coordinator, Event, Failure, Job};
use baton_model::Picked;
use serde_json::{Value, json};

use super::checkpoint::*;
use crate::Model;
use crate::delta::{Delta, Finish, Stop, Usage};
use crate::error::Error;
use crate::request::{Tokenized, Valid};
use crate::transcript::Transcript;

const LENGTH: Event = Event::End(Ok(coordinator::Finish::Length));

fn picked(&token: &u32) -> Picked {
    Picked { token, logprob: Some(-1.0), top: Vec::new() }
}

fn tokens(ids: &[u32], last: Event) -> Vec<Event> {
    ids.iter().map(picked).map(Event::Token).chain([last]).collect()
}

pub fn begin(model: &Arc<Model>, body: &Value) -> Transcript {
    let Valid { mut prompts, job, style, .. } = validate(model, body).unwrap();
    let Tokenized { ids, text } = prompts.remove(0);
    Transcript::new(model.clone(), style, &Job { prompt: ids, ..job }, text.as_deref())
}

/// The deltas that a reader gets who looks after each event for which `looks` says so.
pub fn read(
    mut transcript: Transcript,
    events: Vec<Event>,
    mut looks: impl FnMut() -> bool,
) -> Vec<Delta> {
    let mut deltas = Vec::new();
    for event in events {
        transcript.apply(event);
        if transcript.ended() || looks() {
            deltas.extend(std::iter::from_fn(|| transcript.take()).map(Result::unwrap));
        }
        if transcript.ended() {
            break;
        }
    }
    deltas
}

pub fn joined(deltas: Vec<Delta>) -> Delta {
    let mut whole = Delta::default();
    deltas.into_iter().for_each(|delta| whole.append(delta));
    whole
}

fn reply(body: Value, events: Vec<Event>) -> Delta {
    joined(read(begin(&model().into(), &body), events, || true))
}

fn offsets(delta: &Delta) -> Vec<usize> {
    delta.prompt_scores.iter().chain(&delta.scores).map(|score| score.offset).collect()
}

#[test]
fn a_stop_string_ends_the_reply_at_the_token_that_completes_it() {
    let reply = reply(json!({ "prompt": [1], "stop": "END" }), tokens(&ids("aEnENDzz"), LENGTH));
    assert_eq!((&*reply.said.text, reply.finish), ("aEn", Some(Finish::Stop)));
    assert_eq!((reply.ids, reply.usage.completion), (ids("aEnEND"), 6));
}

#[test]
fn the_length_limit_releases_held_text_and_half_a_character() {
    let reply = reply(json!({ "prompt": [1], "stop": "END" }), tokens(&[69, 78, 0xc3], LENGTH));
    assert_eq!((&*reply.said.text, reply.finish), ("EN\u{fffd}", Some(Finish::Length)));
}

#[test]
fn special_unknown_and_stop_tokens_have_ids_but_no_text() {
    let generated = [BOS, THINK, VOCAB - 1, 97, 98];
    let events = tokens(&generated, Event::End(Ok(coordinator::Finish::Stop)));
    let reply = reply(json!({ "prompt": [1], "stop_token_ids": [98] }), events);
    assert_eq!((&*reply.said.text, &*reply.ids), ("<think>a", &generated[..]));
}

#[test]
fn a_request_may_keep_special_tokens_and_its_stop_and_is_told_which_that_was() {
    let body = json!({ "prompt": [1], "stop": "ab", "stop_token_ids": [99], "skip_special_tokens": false,
                       "include_stop_str_in_output": true });
    for (generated, text, stop) in [
        ([BOS, 97, 98], "<s>ab", Some(Stop::Text("ab".into()))),
        ([BOS, 97, 99], "<s>ac", Some(Stop::Token(99))),
        ([BOS, 97, EOS], "<s>a</s>", None),
    ] {
        let events = tokens(&generated, Event::End(Ok(coordinator::Finish::Stop)));
        let reply = reply(body.clone(), events);
        assert_eq!((&*reply.said.text, reply.stop), (text, stop));
    }
}

#[test]
fn a_stop_string_counts_only_after_the_least_number_of_tokens() {
    let body = json!({ "prompt": [1], "stop": ".", "min_tokens": 2 });
    assert_eq!(reply(body, tokens(&ids("a.b.c"), LENGTH)).said.text, "a.b");
}

#[test]
fn an_echo_is_the_text_as_sent_and_scores_all_but_its_first_token() {
    let mut events = vec![Event::Started { cached_tokens: 0 }];
    events.push(Event::Scores(ids("éa").iter().map(picked).collect()));
    events.extend(tokens(&ids("bc"), LENGTH));
    let reply = reply(json!({ "prompt": "éa", "echo": true, "logprobs": 0 }), events);
    assert_eq!((&*reply.echo, &*reply.said.text), ("éa", "bc"));
    assert_eq!(offsets(&reply), [0, 0, 0, 1, 2, 3]);
    assert_eq!((reply.prompt_scores[0].id, reply.prompt_scores[0].logprob), (BOS, None));
    assert_eq!(reply.usage, Usage { prompt: 4, completion: 2, cached: 0 });
}

#[test]
fn a_long_echo_and_a_long_backlog_come_in_bounded_deltas() {
    let (prompt, generated) = (vec![97; 2500], vec![98; 1500]);
    let body = json!({ "prompt": prompt, "echo": true, "logprobs": 0 });
    let mut events = vec![Event::Scores(prompt[1..].iter().map(picked).collect())];
    events.extend(tokens(&generated, LENGTH));
    let deltas = read(begin(&model().into(), &body), events, || false);
    let sizes: Vec<_> =
        deltas.iter().map(|delta| (delta.prompt_scores.len(), delta.scores.len())).collect();
    assert_eq!(sizes, [(1024, 0), (1024, 0), (452, 0), (0, 1024), (0, 476)]);
    assert_eq!(offsets(&joined(deltas)), Vec::from_iter(0..4000));
}

#[test]
fn a_failure_follows_the_tokens_before_it() {
    let mut transcript = begin(&model().into(), &json!({ "prompt": [1] }));
    tokens(&[97], Event::End(Err(Failure::WorkerLost)))
        .into_iter()
        .for_each(|e| transcript.apply(e));
    assert_eq!(transcript.take().unwrap().unwrap().said.text, "a");
    assert!(matches!(transcript.take(), Some(Err(Error::Unavailable(_)))));
    assert_eq!(transcript.take(), None);
}

#[test]
fn a_stream_joined_equals_the_plain_reply_whenever_it_is_read() {
    let (model, mut rng) = (Arc::new(model()), fastrand::Rng::with_seed(3));
    let alphabet = [97, 98, 0xc3, 0xa9, 0xf0, 0x9f, BOS, VOCAB - 1];
    for _ in 0..1000 {
        let generated: Vec<_> = (0..rng.usize(1..16)).map(|_| alphabet[rng.usize(..8)]).collect();
        let stop = ["", "ab", "éa", "bbb", "\u{fffd}"][rng.usize(..5)];
        let body = json!({ "prompt": [120], "stop": stop, "echo": rng.bool() });
        let run = |looks: &mut dyn FnMut() -> bool| {
            read(begin(&model, &body), tokens(&generated, LENGTH), looks)
        };
        let (plain, stream) = (joined(run(&mut || false)), run(&mut || rng.bool()));
        assert_eq!(stream.iter().filter(|delta| delta.finish.is_some()).count(), 1);
        assert_eq!(joined(stream), plain);

        let bytes: Vec<u8> = generated.iter().filter_map(|&id| id.try_into().ok()).collect();
        let text = String::from_utf8_lossy(&bytes);
        let end = text.find(stop).filter(|_| !stop.is_empty()).unwrap_or(text.len());
        assert_eq!(plain.said.text, text[..end]);
        assert_eq!(plain.echo, if body["echo"] == true { "x" } else { "" });
    }
}
