//! Rows, pages, the prefix cache and preemption.

use baton_model::{Input, Limits};
use baton_scheduler::{Output, Request};

use crate::rig::{ROOMY, Rig, reference, request};

#[test]
fn a_repeated_prompt_skips_all_whole_pages_but_computes_its_last_token() {
    let mut rig = Rig::new(ROOMY, 4, 2);
    assert_eq!(rig.serve(&[request(0, 0..8, 2)]), 0);
    assert_eq!(rig.serve(&[request(1, 0..8, 2)]), 6);
    assert_eq!(rig.serve(&[request(2, 0..9, 2)]), 8);
}

#[test]
fn a_page_matches_only_after_the_same_prefix() {
    let mut rig = Rig::new(ROOMY, 4, 2);
    rig.serve(&[request(0, [1, 1, 2, 2, 9], 1), request(1, [3, 3, 4, 4, 9], 1)]);
    assert_eq!(rig.serve(&[request(2, [1, 1, 4, 4, 9], 1)]), 2);
}

#[test]
fn a_second_turn_reuses_what_the_first_generated() {
    let first = request(0, 0..4, 5);
    let answer = reference(&first).into_iter().filter_map(|output| match output {
        Output::Token(picked) => Some(picked.token),
        _ => None,
    });
    let second = request(1, (0..4).chain(answer).chain(0..3), 1);
    let mut rig = Rig::new(ROOMY, 4, 2);
    rig.serve(&[first]);
    assert_eq!(rig.serve(&[second]), 8);
}

#[test]
fn a_prompt_that_is_scored_skips_nothing() {
    let mut rig = Rig::new(ROOMY, 4, 2);
    rig.serve(&[request(0, 0..9, 1)]);
    assert_eq!(rig.serve(&[Request { prompt_logprobs: Some(0), ..request(1, 0..9, 1) }]), 0);
}

#[test]
fn a_step_that_is_cancelled_in_flight_keeps_its_leases_and_publishes_nothing() {
    let mut rig = Rig::new(ROOMY, 4, 2);
    rig.submit(&request(0, 0..9, 1));
    rig.turn();
    rig.scheduler.cancel(0);
    let load = rig.scheduler.load();
    assert_eq!((load.free_pages, load.free_rows), (ROOMY.pages - 5, ROOMY.rows - 1));
    rig.drain();
    assert_eq!(rig.serve(&[request(1, 0..9, 1)]), 0);
}

#[test]
fn the_prefix_unused_for_longest_is_evicted_first_from_its_end() {
    let mut rig = Rig::new(Limits { pages: 6, ..ROOMY }, 4, 1);
    rig.serve(&[request(0, 0..5, 1)]);
    rig.serve(&[request(1, 10..15, 1)]);
    assert_eq!(rig.serve(&[request(2, 0..5, 1)]), 4);
    rig.serve(&[request(3, 20..25, 1)]);
    assert_eq!(rig.serve(&[request(4, 0..5, 1)]), 4);
    assert_eq!(rig.serve(&[request(5, 10..15, 1)]), 2);
}

#[test]
fn a_request_waits_for_a_row() {
    let mut rig = Rig::new(Limits { rows: 1, ..ROOMY }, 4, 2);
    let (first, second) = (request(0, 0..3, 2), request(1, 10..14, 2));
    rig.submit(&first);
    rig.turn();
    rig.serve(&[second]);
    rig.assert_right(&first);
    assert_eq!(rig.shapes(), [[3], [1], [4], [1]]);
}

#[test]
fn a_request_that_fits_only_until_the_others_grow_waits_instead() {
    let mut rig = Rig::new(Limits { pages: 9, ..ROOMY }, 4, 2);
    rig.serve(&[request(0, 0..8, 3), request(1, 10..18, 3)]);
    assert_eq!(rig.scheduler.load().preemptions, 0);
    assert_eq!(rig.shapes(), [[8], [1], [1], [8], [1], [1]]);
}

#[test]
fn preemption_changes_no_output_and_spares_the_oldest() {
    for depth in [1, 2] {
        let mut rig = Rig::new(Limits { pages: 14, ..ROOMY }, 4, depth);
        let scored = |id| Request {
            logprobs: Some(1),
            prompt_logprobs: Some(1),
            ..request(id, [id as u32; 3], 24)
        };
        rig.serve(&[scored(0), scored(1), scored(2)]);
        assert!(rig.scheduler.load().preemptions >= 2);
        let oldest = rig.steps[0].chunks[0].row;
        let decodes = rig.steps[1..24].iter().map(|step| &step.chunks[0]);
        assert!(decodes.map(|chunk| (chunk.row, chunk.cached)).eq((3..26).map(|at| (oldest, at))));
    }
}

#[test]
fn an_abort_at_any_turn_changes_no_output_and_publishes_no_unwritten_page() {
    for turns in 0..24 {
        let mut rig = Rig::new(ROOMY, 6, 2);
        let scored = Request { prompt_logprobs: Some(1), ..request(1, 3..12, 4) };
        let stopped = Request { stop_tokens: (0..6).collect(), ..request(2, 0..5, 9) };
        let requests = [request(0, 0..11, 8), scored, stopped];
        requests.iter().for_each(|request| rig.submit(request));
        (0..turns).for_each(|_| _ = rig.turn());
        rig.abort();
        rig.drain();
        requests.iter().for_each(|request| _ = rig.assert_right(request));
    }
}

#[test]
fn requests_share_a_prefix_only_under_one_salt() {
    let mut rig = Rig::new(ROOMY, 4, 2);
    let mut id = 0..;
    let mut cached = |salt: Option<&str>, prompt: &[u32]| {
        let plain = request(id.next().unwrap(), prompt.to_vec(), 1);
        rig.serve(&[Request { cache_salt: salt.map(Into::into), ..plain }])
    };
    let salts = [None, Some(""), Some("a"), Some("b")];
    assert_eq!(salts.map(|salt| cached(salt, &[1, 2, 3, 4, 5])), [0; 4]);
    assert_eq!(salts.map(|salt| cached(salt, &[1, 2, 3, 4, 5])), [4; 4]);
    // This salt has the bytes of the first page above.
    assert_eq!(cached(Some("\x01\0\0\0\x02\0\0\0"), &[3, 4, 5]), 0);
}

#[test]
fn priority_orders_admission_and_then_arrival_does() {
    let mut rig = Rig::new(Limits { step_tokens: 4, ..ROOMY }, 4, 1);
    let ranked = |(id, priority)| Request { priority, ..request(id, [id as u32; 4], 1) };
    rig.serve(&[(0, 5), (1, 0), (2, -1), (3, 0)].map(ranked));
    let firsts = rig.steps.iter().map(|step| step.chunks[0].input.clone());
    assert!(firsts.eq([2, 1, 3, 0].map(|id| Input::Tokens(vec![id; 4]))));
}

#[test]
fn the_least_urgent_is_preempted_even_if_it_is_the_oldest() {
    let mut rig = Rig::new(Limits { pages: 14, ..ROOMY }, 4, 2);
    let old = Request { priority: 1, ..request(0, [0; 3], 24) };
    rig.submit(&old);
    rig.turn();
    rig.submit(&request(1, [1; 3], 24));
    while !matches!(rig.outputs.get(&1).and_then(|all| all.last()), Some(Output::Ended(_))) {
        rig.turn();
    }
    assert!(rig.scheduler.load().preemptions > 0 && rig.outputs[&0].len() < 24);
    rig.drain();
    rig.assert_right(&old);
}
