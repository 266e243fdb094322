//! Groups that come and go while others serve.

use baton_proto::v1::cluster::{Cache, Heads, Paired, paired};

use super::*;

impl Cluster {
    /// Adds a named group of one whose cache has this format, and lets it pair with those it can.
    fn bring(&mut self, id: u32, role: &str, format: &str) {
        let (role, group_name) = (role.into(), format!("pod-{id}"));
        self.join(WorkerId(id), Hello { role, group_name, ..hello(0, 0) });
        let heads = Some(Heads { start: 0, end: 2 });
        let cache =
            Cache { heads, format: format.into(), incarnation: id.into(), ..Cache::default() };
        let seen = self.play(|_, order| match sound(order, &device(64))? {
            answer::Kind::Reserved(reserved) => {
                Some(answer::Kind::Reserved(Reserved { cache: Some(cache.clone()), ..reserved }))
            }
            answer => Some(answer),
        });
        for action in seen {
            let Action::Order(to, order::Kind::Pair(peer)) = action else { continue };
            let state = Some(paired::State::Transport("grpc".into()));
            self.report(to, report::Kind::Paired(Paired { incarnation: peer.incarnation, state }));
        }
    }

    fn routable(&self) -> Vec<u32> {
        self.status().workers.iter().filter(|it| it.routable).map(|it| it.id).collect()
    }

    fn ask_to_leave(&mut self, id: WorkerId) {
        self.report(id, report::Kind::Draining(Nothing {}));
    }
}

#[test]
fn workers_with_a_new_cache_format_are_routable_only_as_a_pair_and_then_take_over() {
    for sides in [["prefill", "generation"], ["generation", "prefill"]] {
        let mut cluster = Cluster::new(Settings { local_prefill_tokens: 0, ..Settings::default() });
        cluster.bring(0, "prefill", "bf16");
        cluster.bring(1, "generation", "bf16");
        cluster.bring(2, sides[0], "fp8");
        assert_eq!(cluster.routable(), [0, 1]);
        cluster.bring(3, sides[1], "fp8");
        assert_eq!(cluster.routable(), [0, 1, 2, 3]);

        // The old prefill worker has no partner left.
        cluster.ask_to_leave(B);
        assert_eq!(cluster.routable(), [2, 3]);
        let (source, id) = cluster.place_of(job(0..9, None));
        cluster.say(source, id, [output::Kind::Started(0)]);
        let [Action::Order(target, order::Kind::Adopt(_))] = cluster.take_actions()[1..] else {
            panic!("expected an adoption");
        };
        assert_eq!([source.0, target.0], if sides[0] == "prefill" { [2, 3] } else { [3, 2] });
    }
}

#[test]
fn the_last_group_drains_while_new_requests_wait_for_the_next() {
    let mut cluster = Cluster::of(&[64]);
    let (_, old) = cluster.place_of(job([1], None));
    cluster.ask_to_leave(A);
    let (new, _) = cluster.submit(job([2], None)).unwrap();
    assert_eq!((cluster.take_actions(), cluster.status().serving), (vec![], None));
    cluster.finish(A, old);
    assert!(matches!(cluster.take_actions()[..], [Action::Event(..), Action::Close(A)]));
    let seen = cluster.add(B, 64);
    assert!(matches!(seen.last(), Some(Action::Order(B, order::Kind::Submit(it))) if it.id == new));
}

#[test]
fn a_waiting_request_with_no_limit_of_its_own_takes_a_smaller_context_unless_it_has_begun() {
    let mut cluster = Cluster::of(&[64]);
    let (_, begun) = cluster.place_of(job([1], None));
    cluster.say(A, begun, [output::Kind::Token(Default::default())]);
    cluster.leave(A);
    cluster.outside.settings.queue = 4;
    let jobs = [job([1], Some(40)), job(0..32, None), job([1], None)];
    let [_, _, open] = jobs.map(|job| cluster.submit(job).unwrap().0);
    let Some(Action::Order(B, order::Kind::Submit(sent))) = cluster.add(B, 32).pop() else {
        panic!("expected a placement");
    };
    assert_eq!((sent.id, sent.max_tokens, cluster.status().queued), (open, 31, 3));
}

#[test]
fn a_standbys_request_with_no_limit_of_its_own_takes_the_leaders_smaller_context() {
    let office = crate::Office::Standby { leader: None };
    let mut standby = Cluster::new(Settings { office, ..Settings::default() });
    standby.news(Default::default(), Some(Cluster::of(&[64]).status()));
    standby.submit(job([1], None)).unwrap();
    let (_, submit) = standby.placed();
    let open_ended = submit.forwarded.as_ref().unwrap().open_ended;
    assert_eq!(Cluster::of(&[32]).admit(submit.into(), open_ended), Ok((0, 31)));
}

#[test]
fn a_stalled_groups_requests_move_before_any_rank_is_blamed() {
    let mut cluster = Cluster::group(ranks(2), &device(64));
    let (_, id) = cluster.place_of(job([1], None));
    (0..2).for_each(|rank| cluster.join(WorkerId(2 + rank), hello(1, rank)));
    cluster.play(|_, order| sound(order, &device(64)));
    cluster.report(B, report::Kind::Stalled("it hangs".into()));
    let (worker, submit) = cluster.placed();
    assert_eq!((worker, submit.id, cluster.status().workers.len()), (WorkerId(2), id, 4));
}

#[test]
fn a_named_group_takes_the_lowest_free_number() {
    let mut cluster = Cluster::new(ranks(2));
    let seats = [("", 0), ("b", 0), ("a", 1), ("b", 1)];
    for (id, (name, rank)) in (0..).zip(seats) {
        cluster.join(WorkerId(id), Hello { group_name: name.into(), ..hello(0, rank) });
    }
    cluster.join(WorkerId(4), hello(2, 0));
    assert!(
        matches!(cluster.take_actions().pop(), Some(Action::Dismiss(_, why)) if why.contains("`a`"))
    );
    let groups: Vec<_> = cluster.status().workers.iter().map(|worker| worker.group).collect();
    assert_eq!(groups, [0, 1, 2, 1]);
}

#[test]
fn a_worker_that_calls_again_takes_the_place_of_its_own_stream() {
    let mut cluster = Cluster::of(&[64]);
    let (_, id) = cluster.place_of(job([1], None));
    cluster.join(B, hello(0, 0));
    let seen = cluster.play(|_, order| sound(order, &device(64)));
    assert!(matches!(seen[0], Action::Close(A)));
    assert!(matches!(seen.last(), Some(Action::Order(B, order::Kind::Submit(it))) if it.id == id));
}
