//! Random requests, cancels, aborts and limits. The rig checks limits and leases at every turn, and
//! progress and conservation at the end.

use std::cell::Cell;

use baton_model::Limits;
use baton_scheduler::{Ending, Output, Rejected, Request};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::fake::VOCAB;
use crate::guides::Echo;
use crate::rig::{Rig, reference, request};

const CONTEXT: u32 = 24;

#[derive(Clone, Debug)]
enum Move {
    /// With whether it is steered.
    Submit(Request, bool),
    Abort,
    /// Counted back from the newest request.
    Cancel(usize),
    Turns(usize),
}

fn limits() -> impl Strategy<Value = Limits> {
    (1..6u32, CONTEXT / 2..CONTEXT, 0..10u32, 0..4u32, 0..6u32).prop_map(
        |(rows, pages, tokens, reads, snapshots)| Limits {
            rows,
            pages,
            context: CONTEXT,
            step_tokens: rows + tokens,
            step_reads: rows + reads,
            snapshots,
        },
    )
}

/// Prompts are mostly zeros, so that they share prefixes.
fn requests() -> impl Strategy<Value = Request> {
    let prompt = vec(prop_oneof![5 => Just(0), 1 => 0..VOCAB], 1..12);
    let logprobs = || option::weighted(0.3, 0..3u8);
    (
        prompt,
        0..14u32,
        0..2u64,
        vec(0..VOCAB, 0..2),
        logprobs(),
        logprobs(),
        prop_oneof![4 => Just(0), 1 => -1..2],
    )
        .prop_map(
            |(prompt, max_tokens, seed, stop_tokens, logprobs, prompt_logprobs, priority)| {
                Request {
                    priority,
                    stop_tokens,
                    logprobs,
                    prompt_logprobs,
                    ..request(seed, prompt, max_tokens)
                }
            },
        )
}

fn moves() -> impl Strategy<Value = Vec<Move>> {
    let any = prop_oneof![
        15 => (requests(), proptest::bool::weighted(0.3)).prop_map(|(request, steered)| Move::Submit(request, steered)),
        1 => Just(Move::Abort),
        3 => (0..4usize).prop_map(Move::Cancel),
        12 => (1..12usize).prop_map(Move::Turns),
    ];
    vec(any, 1..40)
}

/// Plays the moves to the end, and gives the requests that were taken with whether each was
/// cancelled.
fn play(rig: &mut Rig, moves: Vec<Move>) -> Vec<(Request, bool)> {
    let mut taken: Vec<(Request, bool)> = Vec::new();
    for next in moves {
        match next {
            Move::Abort => rig.abort(),
            Move::Submit(request, steered) => {
                let guide = steered.then(|| Echo::new(u32::MAX, usize::MAX) as _);
                let request = Request { id: taken.len() as u64, guide, ..request };
                match rig.scheduler.submit(request.clone()) {
                    Ok(()) => taken.push((request, false)),
                    Err(rejected) => assert!(matches!(rejected, Rejected::QueueFull(_))),
                }
            }
            Move::Cancel(back) => {
                if let Some((request, cancelled)) = taken.iter_mut().nth_back(back) {
                    rig.scheduler.cancel(request.id);
                    *cancelled = true;
                }
            }
            Move::Turns(turns) => (0..turns).for_each(|_| _ = rig.turn()),
        }
    }
    rig.drain();
    taken
}

fn each_request_ends_once_with_the_outputs_it_has_alone(
    rig: fn(Limits, u32, u32) -> Rig,
    depth: u32,
) {
    let config = Config { cases: 500, rng_seed: RngSeed::Fixed(1), ..Config::default() };
    let mut runner = TestRunner::new(Config { failure_persistence: None, ..config });
    let [preempted, hit, cut_short] = [(); 3].map(|()| Cell::new(0));
    let outcome = runner.run(&(limits(), 1..8u32, moves()), |(limits, mixed, moves)| {
        let mut rig = rig(limits, mixed, depth);
        for (request, cancelled) in play(&mut rig, moves) {
            match &rig.outputs[&request.id][..] {
                [before @ .., Output::Ended(Ending::Cancelled)] if cancelled => {
                    let made = before.get(1..).unwrap_or_default();
                    let whole = reference(&request);
                    assert!(whole.starts_with(made) && made.len() < whole.len());
                    cut_short.update(|count| count + u64::from(!made.is_empty()));
                }
                _ => hit.update(|count| count + u64::from(rig.assert_right(&request) > 0)),
            }
        }
        preempted.update(|count| count + rig.scheduler.load().preemptions);
        Ok(())
    });
    outcome.unwrap();
    let seen = [preempted, hit, cut_short].map(Cell::into_inner);
    assert!(seen.iter().all(|&count| count >= 50), "the cases are too tame: {seen:?}");
}

#[test]
fn outputs_are_those_of_the_run_alone() {
    each_request_ends_once_with_the_outputs_it_has_alone(Rig::new, 1);
}

#[test]
fn outputs_are_those_of_the_run_alone_when_steps_overlap() {
    each_request_ends_once_with_the_outputs_it_has_alone(Rig::new, 2);
}

#[test]
fn outputs_are_those_of_the_run_alone_with_a_recurrent_state() {
    each_request_ends_once_with_the_outputs_it_has_alone(Rig::hybrid, 1);
    each_request_ends_once_with_the_outputs_it_has_alone(Rig::hybrid, 2);
}
