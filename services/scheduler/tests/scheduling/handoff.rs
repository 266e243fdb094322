//! Leases on offered pages, and room for adopted ones.

use baton_model::Limits;
use baton_scheduler::{Loans, Output, Request};

use crate::rig::{ROOMY, Rig, request};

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
