//! Leases on offered pages, and room for adopted ones.

use baton_model::{Engine, Limits, Span};
use baton_scheduler::{Loans, Output, Request};

use crate::guides::Echo;
use crate::rig::{ROOMY, Rig, reference, request};

fn last_offer(rig: &Rig) -> (u64, bool) {
    match rig.outputs[&0].last() {
        Some(&Output::Offered { lease, whole, .. }) => (lease, whole),
        other => panic!("expected an offer, found {other:?}"),
    }
}

#[test]
fn a_lease_ends_with_its_pages_and_a_parked_one_outlasts_an_abort() {
    let (mut rig, loans) = (Rig::new(ROOMY, 4, 1), Loans::default());
    rig.scheduler = rig.scheduler.lending(loans.clone());
    rig.submit(&Request { hand_off: true, ..request(0, 0..21, 1) });
    assert!(rig.turn() && rig.turn());
    let (first, whole) = last_offer(&rig);
    assert!(loans.stands(first) && !whole);

    rig.abort();
    while rig.turn() {}
    rig.abort();
    let (second, whole) = last_offer(&rig);
    assert!(!loans.stands(first) && loans.stands(second) && whole);
    assert_eq!(rig.scheduler.load().free_pages, ROOMY.pages - 11);

    rig.scheduler.release(0);
    assert!(!loans.stands(second));
    rig.drain();
}

#[test]
fn adoption_counts_transfers_and_their_growth_and_lets_nobody_overtake() {
    // Each long one holds 15 pages, and is promised 2 more.
    let mut rig = Rig::new(Limits { pages: 32, ..ROOMY }, 4, 1);
    let mut adopted = |id, length, first_in_line| {
        rig.scheduler.adopt(request(id, (0..length).map(|at| at + id as u32), 20), first_in_line);
        matches!(rig.scheduler.take_outputs()[..], [(_, Output::Adopted { .. })])
    };
    assert!(adopted(0, 29, true));
    assert!(!adopted(1, 27, false), "14 pages fit, but not the growth of both");
    assert!(!adopted(2, 1, false), "it overtook");
    assert!(adopted(2, 1, true) && adopted(3, 1, false) && adopted(4, 1, false));
    assert!(!adopted(5, 1, false), "there are four rows");
    assert_eq!((0..6).filter(|&id| rig.scheduler.release(id)).count(), 4);
    rig.drain();
}

/// A rig that has pulled a prompt's pages, their first token, and the outputs that must follow it.
fn pulled(depth: u32) -> (Rig, u32, Vec<Output>) {
    let (mut source, mut target) = (Rig::new(ROOMY, 4, 1), Rig::new(ROOMY, 4, depth));
    source.submit(&Request { hand_off: true, ..request(0, 0..9, 1) });
    while source.turn() {}
    target.scheduler.adopt(request(0, 0..9, 5), true);
    let (offers, adoptions) = (&source.outputs[&0], target.scheduler.take_outputs());
    let (
        [_, Output::Token(first), Output::Offered { pages: from, .. }],
        [(_, Output::Adopted { pages: to, .. })],
    ) = (&offers[..], &adoptions[..])
    else {
        panic!("{offers:?} and {adoptions:?} are no hand-off");
    };
    let [theirs, ours] =
        [&mut source.engine, &mut target.engine].map(|it| it.page_store().unwrap());
    let mut bytes = vec![0; from.len() * theirs.layout().head_bytes];
    theirs.read(Span { pages: from, heads: 0..1 }, &mut bytes).unwrap();
    ours.write(Span { pages: to, heads: 0..1 }, &bytes).unwrap();
    (target, first.token, reference(&request(0, 0..9, 6)).split_off(1))
}

#[test]
fn an_early_step_counts_if_the_request_is_resumed_in_time_and_is_else_taken_again() {
    for depth in [1, 2] {
        for (turns, aborts, steps) in [(0, false, 5), (1, false, 5), (1, true, 6), (9, false, 6)] {
            let (mut rig, token, rest) = pulled(depth);
            rig.scheduler.start_early(0, token);
            (0..turns).for_each(|_| _ = rig.turn());
            if aborts {
                rig.abort();
            }
            assert_eq!((rig.steps.len(), rig.outputs.len()), (turns.min(1), 0));
            assert_eq!(rig.scheduler.has_early_answer(), turns == 1 && !aborts);
            rig.scheduler.resume(0, token);
            rig.drain();
            assert_eq!((&rig.outputs[&0], rig.steps.len()), (&rest, steps), "after {turns} turns");
        }
    }
}

#[test]
fn an_early_step_on_stale_pages_holds_them_to_its_end_and_leaves_nothing() {
    for turns in 1..=2 {
        let (mut rig, request) = (Rig::new(ROOMY, 4, 2), request(0, 0..9, 5));
        rig.scheduler.adopt(request.clone(), true);
        rig.scheduler.take_outputs();
        rig.scheduler.start_early(0, 3);
        (0..turns).for_each(|_| assert!(rig.turn()));
        assert!(rig.scheduler.release(0));
        assert_eq!(rig.scheduler.load().free_rows < ROOMY.rows, turns == 1);
        assert_eq!(rig.serve(&[request]), 0);
    }
}

#[test]
fn an_early_start_ends_with_its_adoption() {
    let mut rig = Rig::new(ROOMY, 4, 2);
    rig.scheduler.adopt(request(0, 0..9, 5), true);
    rig.scheduler.start_early(0, 3);
    rig.scheduler.release(0);
    rig.scheduler.adopt(request(0, 0..9, 5), true);
    assert!(!rig.turn(), "it ran on pages that have not come");
}

#[test]
fn a_recurrent_state_or_a_guide_does_not_start_early() {
    let guide = Some(Echo::new(u32::MAX, usize::MAX) as _);
    for (mut rig, guide) in [(Rig::hybrid(ROOMY, 4, 2), None), (Rig::new(ROOMY, 4, 2), guide)] {
        rig.scheduler.adopt(Request { guide, ..request(0, 0..9, 5) }, true);
        rig.scheduler.start_early(0, 3);
        assert!(!rig.turn());
    }
}
