//! When prefills start.

use super::*;

impl Cluster {
    /// Submits a prompt that shares nothing, and gives the ranks that are sent one as a result.
    fn sends(&mut self) -> Vec<u32> {
        self.submit(job([self.submitted as u32], None)).unwrap();
        self.sent()
    }

    fn sent(&mut self) -> Vec<u32> {
        let rank = |action| match action {
            Action::Order(worker, order::Kind::Submit(_)) => Some(worker.0),
            _ => None,
        };
        self.take_actions().into_iter().filter_map(rank).collect()
    }
}

#[test]
fn a_busy_group_holds_prompts_until_every_rank_has_one() {
    let mut cluster = Cluster::group(ranks(3), &device(64));
    assert_eq!([(); 4].map(|()| cluster.sends()), [vec![0], vec![], vec![], vec![0, 1, 2]]);
    assert_eq!(cluster.deadline(), None);
}

#[test]
fn no_prompt_is_held_past_the_bound_or_once_the_group_is_idle() {
    let mut cluster = Cluster::group(ranks(4), &device(64));
    let hold = cluster.outside.settings.prefill_hold;
    assert_eq!([cluster.sends(), cluster.sends()], [vec![0], vec![]]);
    cluster.tick(hold / 2);
    assert_eq!((cluster.sends(), cluster.deadline()), (vec![], Some(hold)));
    cluster.tick(hold);
    assert_eq!([cluster.sent(), cluster.sends()], [vec![1, 2], vec![]]);
    (0..3).for_each(|id| cluster.finish(WorkerId(id), id.into()));
    assert_eq!(cluster.sent(), [3]);
}

#[test]
fn a_held_request_is_cancelled_without_its_rank_hearing_of_it() {
    let mut cluster = Cluster::group(ranks(2), &device(64));
    assert_eq!([cluster.sends(), cluster.sends()], [vec![0], vec![]]);
    cluster.cancel(1);
    assert_eq!((cluster.take_actions(), cluster.deadline()), (vec![], None));
    assert_eq!(cluster.status().workers[1].requests, 0);
}

#[test]
fn a_group_with_one_scheduler_holds_nothing() {
    let layout = Layout { ranks: 2, parallelism: Parallelism::Tensor };
    for settings in [ranks(1), Settings { layout, ..ranks(2) }] {
        let mut cluster = Cluster::group(settings, &device(64));
        assert_eq!([cluster.sends(), cluster.sends()], [[0], [0]]);
    }
}
