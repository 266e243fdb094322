//! The prefix cache of a hybrid model. The fake engine checks the position of every state.

use baton_model::Limits;
use baton_scheduler::{Output, Request};

use crate::rig::{ROOMY, Rig, reference, request};

const LIMITS: Limits = Limits { snapshots: 4, ..ROOMY };

fn with_answer(first: &Request) -> Vec<u32> {
    let answer = reference(first).into_iter().filter_map(|output| match output {
        Output::Token(picked) => Some(picked.token),
        _ => None,
    });
    first.prompt.iter().copied().chain(answer).collect()
}

#[test]
fn an_ordinary_prompt_takes_its_snapshot_in_its_one_step() {
    let mut rig = Rig::hybrid(LIMITS, 4, 2);
    assert_eq!(rig.serve(&[request(0, 0..11, 1)]), 0);
    assert_eq!(rig.serve(&[request(1, 0..11, 1)]), 10);
    assert_eq!(rig.shapes(), [[11], [1]]);
}

#[test]
fn a_second_turn_skips_the_first_with_its_answer_or_without() {
    // Two slots hold a prompt and an answer of any length, with one more to write to.
    let (mut rig, first) =
        (Rig::hybrid(Limits { snapshots: 3, ..ROOMY }, 4, 1), request(0, 0..7, 30));
    rig.serve(std::slice::from_ref(&first));
    assert_eq!(rig.serve(&[request(1, with_answer(&first).into_iter().chain(0..3), 1)]), 36);
    assert_eq!(rig.serve(&[request(2, (0..7).chain([99; 4]), 1)]), 6);
}

#[test]
fn pages_without_a_state_are_computed_again_and_leave_one_where_the_prompts_part() {
    let mut rig = Rig::hybrid(LIMITS, 4, 2);
    let cached =
        [20, 30, 40].map(|own| rig.serve(&[request(own.into(), (0..6).chain(own..own + 5), 1)]));
    assert_eq!(cached, [0, 0, 6]);
    assert_eq!(rig.shapes(), [[11], [6], [5], [5]]);
}

#[test]
fn a_state_whose_pages_have_gone_is_not_used() {
    let mut rig = Rig::hybrid(Limits { pages: 8, ..LIMITS }, 4, 1);
    rig.serve(&[request(0, 0..9, 1)]);
    rig.serve(&[request(1, 20..31, 1)]);
    assert_eq!(rig.serve(&[request(2, 0..9, 1)]), 0);
}

#[test]
fn the_cache_changes_nothing_at_any_chunk_size_or_count_of_slots() {
    for (step_tokens, snapshots) in (1..=13).flat_map(|size| [0, 1, 4].map(|slots| (size, slots))) {
        let mut rig = Rig::hybrid(Limits { rows: 1, step_tokens, snapshots, ..ROOMY }, 4, 2);
        rig.serve(&[request(0, 0..13, 1)]);
        assert_eq!(rig.serve(&[request(1, 0..14, 3)]), if snapshots > 0 { 12 } else { 0 });
        (2..14).for_each(|length| _ = rig.serve(&[request(length.into(), 0..length, 2)]));
    }
}

#[test]
fn a_hand_off_says_what_its_state_covers_and_adoption_needs_no_snapshot() {
    let mut rig = Rig::hybrid(ROOMY, 4, 2);
    rig.submit(&Request { hand_off: true, ..request(0, 0..19, 1) });
    while rig.turn() {}
    let states = rig.outputs[&0].iter().filter_map(|output| match output {
        Output::Offered { state, .. } => Some(state.map(|(_, tokens)| tokens)),
        _ => None,
    });
    assert_eq!(states.collect::<Vec<_>>(), [None, Some(19)]);
    rig.scheduler.adopt(request(1, 0..19, 1), true);
    assert!(matches!(rig.scheduler.take_outputs()[..], [(1, Output::Adopted { present: 9, .. })]));
}
