//! What goes into each step.

use baton_model::{Input, Limits};
use baton_scheduler::{Ending, Output, Rejected, Request};

use crate::rig::{ROOMY, Rig, reference, request};

#[test]
fn a_prompt_alone_takes_whole_steps_and_none_is_run_past_max_tokens() {
    for depth in [1, 2] {
        let mut rig = Rig::new(ROOMY, 4, depth);
        rig.serve(&[request(0, 0..40, 3)]);
        assert_eq!(rig.shapes(), [[16], [16], [8], [1], [1]]);
    }
}

#[test]
fn a_prompt_rides_in_short_steps_while_another_sequence_generates() {
    let mut rig = Rig::new(ROOMY, 4, 2);
    rig.serve(&[request(0, 0..2, 3), request(1, 100..140, 1)]);
    assert_eq!(rig.shapes(), [&[2, 14][..], &[1, 3], &[1, 3], &[16], &[4]]);
}

#[test]
fn chunks_beside_a_stream_shorten_as_their_context_grows() {
    let mut rig = Rig::new(ROOMY, 13, 1).with_keys_per_token(10);
    rig.serve(&[request(0, 0..16, 9), request(1, 100..127, 1)]);
    assert_eq!(rig.shapes()[..6], [&[16][..], &[1, 9], &[1, 6], &[1, 5], &[1, 4], &[1, 3]]);
}

#[test]
fn steps_with_decodes_grow_with_a_backlog_and_only_so_far() {
    for (waiting, tokens) in [(4, 6), (16, 12), (28, 18), (39, 18)] {
        let mut rig = Rig::new(
            Limits { rows: 40, pages: 999, step_tokens: 40, step_reads: 40, ..ROOMY },
            6,
            1,
        );
        rig.submit(&request(0, [1], 9));
        rig.turn();
        (1..=waiting).for_each(|id| rig.submit(&request(id, [id as u32; 30], 1)));
        rig.turn();
        rig.turn();
        assert_eq!(rig.shapes()[1], [1, tokens - 1], "{waiting} waiting");
    }
}

#[test]
fn a_prompt_advances_when_decodes_alone_fill_the_short_step() {
    let mut rig = Rig::new(ROOMY, 1, 1);
    rig.serve(&[request(0, [1], 9), request(1, [2], 9), request(2, 100..120, 1)]);
    assert_eq!(rig.shapes()[1], [1, 1, 1]);
}

#[test]
fn scoring_is_cut_to_the_reads_that_a_step_may_have() {
    let mut rig = Rig::new(ROOMY, 4, 2);
    rig.serve(&[Request { prompt_logprobs: Some(2), ..request(0, 0..11, 0) }]);
    assert_eq!(rig.shapes(), [[4], [4], [2]]);
}

#[test]
fn the_next_step_is_launched_before_its_token_is_known() {
    let mut rig = Rig::new(ROOMY, 4, 2);
    rig.submit(&request(0, 0..3, 9));
    rig.turn();
    rig.turn();
    assert_eq!(rig.outputs[&0], [Output::Started { cached_tokens: 0 }]);
    assert_eq!(rig.steps[1].chunks[0].input, Input::Sampled);
}

#[test]
fn a_token_drawn_after_a_stop_is_discarded() {
    let endless = request(0, 0..3, 9);
    let Output::Token(first) = &reference(&endless)[0] else { unreachable!() };
    let mut rig = Rig::new(ROOMY, 4, 2);
    rig.serve(&[Request { stop_tokens: vec![first.token], ..endless }]);
    assert_eq!(rig.shapes(), [[3], [1]]);
    assert_eq!(rig.outputs[&0][2..], [Output::Ended(Ending::Stop)]);
}

#[test]
fn what_cannot_run_or_wait_is_rejected_and_the_rest_runs() {
    let mut rig = Rig::new(Limits { rows: 1, ..ROOMY }, 4, 2);
    let longest = request(0, 0..60, 4);
    let too_long = Rejected::TooLong { length: 65, context: 64 };
    assert_eq!(rig.scheduler.submit(request(1, 0..60, 5)), Err(too_long));
    assert_eq!(rig.scheduler.submit(request(2, [], 5)), Err(Rejected::EmptyPrompt));
    rig.submit(&longest);
    assert_eq!(rig.scheduler.submit(request(3, [1], 1)), Err(Rejected::QueueFull(1)));
    rig.drain();
    rig.assert_right(&longest);
    assert_eq!(rig.outputs.len(), 1);
}
