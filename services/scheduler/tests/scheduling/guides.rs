//! Steered requests.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use baton_model::Steering;
use baton_scheduler::{Ending, Guide, Output, Request};

use crate::fake::VOCAB;
use crate::rig::{ROOMY, Rig, request};

/// Forces a token that depends on all that it has taken, so one taken late or twice shows.
#[derive(Debug)]
pub struct Echo {
    taken: Mutex<Vec<u32>>,
    ready: AtomicU32,
    /// Tokens after which it fails.
    lasts: usize,
}

impl Echo {
    pub fn new(ready: u32, lasts: usize) -> Arc<Self> {
        Arc::new(Self { taken: Mutex::default(), ready: ready.into(), lasts })
    }

    pub fn after(output: &[u32]) -> Steering {
        let token = output.iter().fold(1, |sum, token| (sum * 5 + token + 1) % 1009) % VOCAB;
        Steering { allowed: vec![1 << token], ..Steering::default() }
    }
}

impl Guide for Echo {
    fn is_ready(&self, length: u32) -> bool {
        length <= self.ready.load(SeqCst)
    }

    fn take(&self, token: u32) {
        self.taken.lock().unwrap().push(token);
    }

    fn steering(&self) -> Result<Steering, String> {
        let taken = self.taken.lock().unwrap();
        if taken.len() < self.lasts { Ok(Self::after(&taken)) } else { Err("too hard".into()) }
    }
}

#[test]
fn a_steered_request_overlaps_its_steps_and_only_steps_that_it_draws_in_are_steered() {
    let mut rig = Rig::new(ROOMY, 4, 2);
    let guided = Request { guide: Some(Echo::new(u32::MAX, 99)), ..request(0, 0..20, 3) };
    rig.submit(&guided);
    (0..5).for_each(|_| _ = rig.turn());
    assert_eq!(rig.steps.len(), 3, "a launch waited for a token");
    rig.serve(&[request(1, 5..7, 6)]);
    rig.assert_right(&guided);
    let steered: Vec<_> = rig.steps.iter().map(|step| step.steered).collect();
    assert_eq!(steered[..5], [false, true, true, true, false]);
}

#[test]
fn a_request_whose_guide_is_not_ready_sits_steps_out_and_holds_nobody_up() {
    let (mut rig, guide) = (Rig::new(ROOMY, 4, 2), Echo::new(0, 99));
    let guided = Request { guide: Some(guide.clone()), ..request(0, 0..3, 4) };
    rig.submit(&guided);
    for (ready, tokens) in [(0, 0), (3, 1), (4, 2)] {
        guide.ready.store(ready, SeqCst);
        let plain = request(10 + u64::from(ready), 5..7, 6);
        rig.submit(&plain);
        while rig.turn() {}
        rig.assert_right(&plain);
        assert_eq!(rig.outputs[&0].len(), 1 + tokens);
    }
    guide.ready.store(u32::MAX, SeqCst);
    rig.drain();
    rig.assert_right(&guided);
}

#[test]
fn a_guide_that_fails_ends_only_its_own_request() {
    for depth in [1, 2] {
        let mut rig = Rig::new(ROOMY, 8, depth);
        rig.submit(&Request { guide: Some(Echo::new(u32::MAX, 2)), ..request(0, 0..3, 9) });
        rig.serve(&[Request { guide: Some(Echo::new(u32::MAX, 99)), ..request(1, 0..3, 9) }]);
        assert_eq!(rig.outputs[&0][3..], [Output::Ended(Ending::Stuck("too hard".into()))]);
    }
}
