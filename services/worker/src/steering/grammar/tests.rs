//! Slow masks beside quick ones.

use super::*;
use crate::steering::tests::LETTERS;

#[test]
fn steps_are_planned_ahead_of_quick_masks_but_not_of_slow_ones() {
    for (slow, ahead) in [(Duration::MAX, true), (Duration::ZERO, false)] {
        let library = Arc::new(Library { slow, ..Library::new(Path::new(LETTERS), 12) });
        let follower = Follower::start(&library, "start: /a+/".into(), 3, &[]);
        futures::executor::block_on(library.bell.notified());
        assert!(follower.is_ready(3));
        for length in 4..7 {
            follower.take(0);
            follower.next().unwrap();
            assert_eq!([length, length + 1].map(|at| follower.is_ready(at)), [true, ahead]);
        }
    }
}

/// A mask never ends while its follower's progress is locked here.
#[test]
fn slow_masks_leave_threads_for_a_new_grammar_and_for_quick_masks() {
    let library =
        Arc::new(Library { slow: Duration::ZERO, ..Library::new(Path::new(LETTERS), 12) });
    let slowed = || {
        let follower = Follower::start(&library, "start: /a+/".into(), 3, &[]);
        while !follower.is_ready(3) {
            futures::executor::block_on(library.bell.notified());
        }
        follower.take(0);
        while follower.is_ready(5) {
            std::thread::yield_now();
        }
        follower
    };
    let slow: Vec<_> = (0..rayon::current_num_threads()).map(|_| slowed()).collect();
    let _endless: Vec<_> = slow.iter().map(|follower| lock(&follower.progress)).collect();
    slow.iter().for_each(|follower| follower.take(0));
    assert!(slowed().is_ready(4));
}
