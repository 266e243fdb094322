//! Pairing, and the line for room on the generation side.

use baton_proto::v1::cluster::{
    Adopted, Cache, Heads, Offered, Paired, Picked, Pulled, Rows, State, paired,
};
use output::Kind::{Saturated, Started, Token};

use super::*;

fn cache() -> Cache {
    Cache { heads: Some(Heads { start: 0, end: 2 }), page_tokens: 2, ..Cache::default() }
}

impl Cluster {
    /// A prefills, and B generates with this cache.
    fn sides(generation: Cache) -> Self {
        let mut cluster = Self::new(Settings { local_prefill_tokens: 0, ..Settings::default() });
        cluster.join(A, Hello { role: "prefill".into(), ..hello(0, 0) });
        cluster.join(B, Hello { role: "generation".into(), ..hello(0, 0) });
        let seen = cluster.play(|id, order| match sound(order, &device(64))? {
            answer::Kind::Reserved(reserved) => {
                let cache = Some(if id == A { cache() } else { generation.clone() });
                Some(answer::Kind::Reserved(Reserved { cache, ..reserved }))
            }
            answer => Some(answer),
        });
        if seen.iter().any(|action| matches!(action, Action::Order(B, order::Kind::Pair(_)))) {
            let state = Some(paired::State::Transport("grpc".into()));
            cluster.report(B, report::Kind::Paired(Paired { incarnation: 0, state }));
        }
        cluster
    }

    /// The adoptions ordered since the last call.
    fn asked(&mut self) -> Vec<(RequestId, bool)> {
        let asked = self.take_actions().into_iter().filter_map(|action| match action {
            Action::Order(B, order::Kind::Adopt(adopt)) => {
                Some((adopt.submit?.id, adopt.first_in_line))
            }
            _ => None,
        });
        asked.collect()
    }
}

#[test]
fn caches_that_differ_are_named_and_get_no_traffic() {
    for (other, field) in [
        (Cache { format: "fp8".into(), ..cache() }, "cache format"),
        (Cache { page_tokens: 4, ..cache() }, "tokens a page: 2 for prefill, 4 for generation"),
        (Cache { head_bytes: 9, ..cache() }, "bytes a head"),
        (
            Cache { state: Some(Cache { head_bytes: 9, ..cache() }.into()), ..cache() },
            "head of state",
        ),
    ] {
        let mut cluster = Cluster::sides(other);
        assert!(cluster.status().links[0].error.as_ref().unwrap().contains(field));
        assert_eq!(cluster.place_of(job(0..9, None)).0, B);
    }
}

#[test]
fn a_saturated_rank_is_asked_again_only_once_it_frees_a_row_and_in_order() {
    let mut cluster = Cluster::sides(cache());
    let ids = [(); 2].map(|()| cluster.place_of(job(0..2, None)).1);
    assert_eq!(cluster.asked(), [], "neither has been admitted");
    ids.iter().for_each(|&id| cluster.say(A, id, [Started(0)]));
    assert_eq!(cluster.asked(), [(ids[0], true), (ids[1], false)]);

    ids.iter().for_each(|&id| cluster.say(B, id, [Saturated(0)]));
    cluster.report(B, report::Kind::Stepped(Stepped::default()));
    assert_eq!(cluster.asked(), []);
    assert_eq!(
        cluster.status().handoffs,
        Handoffs { waiting: 2, retries: 2, ..Handoffs::default() }
    );

    cluster.report(B, report::Kind::Stepped(Stepped { releases: 1, ..Stepped::default() }));
    assert_eq!(cluster.asked(), [(ids[0], true), (ids[1], false)]);
}

#[test]
fn a_cancelled_target_is_released_only_when_its_pull_has_been_answered() {
    let mut cluster = Cluster::sides(cache());
    let (_, id) = cluster.place_of(job(0..4, None));
    let offered =
        output::Kind::Offered(Offered { lease: 1, pages: vec![5, 6], whole: true, state: None });
    cluster.say(A, id, [Started(0), Token(Picked::default()), offered]);
    cluster.say(B, id, [output::Kind::Adopted(Adopted { pages: vec![8, 9], present: 1, row: 0 })]);
    let Some(Action::Order(B, order::Kind::Pull(pull))) = cluster.take_actions().pop() else {
        panic!("no pull")
    };
    assert_eq!((pull.from, pull.to), (vec![6], vec![9]));

    cluster.cancel(id);
    let release = |worker| Action::Order(worker, order::Kind::Release(id));
    assert_eq!(cluster.take_actions(), [release(A), Action::Order(B, order::Kind::StopPull(id))]);
    cluster.report(B, report::Kind::Pulled(Pulled { request: id, ..Pulled::default() }));
    assert_eq!(cluster.take_actions(), [release(B)]);
    assert!(cluster.status().workers.iter().all(|worker| worker.requests == 0));
}

#[test]
fn a_state_is_pulled_only_if_it_covers_exactly_the_prompt() {
    for (tokens, pulled) in [(4, Some(Rows { from: 1, to: 7 })), (3, None)] {
        let mut cluster = Cluster::sides(cache());
        let (_, id) = cluster.place_of(job(0..4, None));
        cluster.say(A, id, [Started(0), Token(Picked::default())]);
        cluster.say(
            B,
            id,
            [output::Kind::Adopted(Adopted { pages: vec![8, 9], present: 2, row: 7 })],
        );
        let state = Some(State { row: 1, tokens });
        cluster.say(
            A,
            id,
            [output::Kind::Offered(Offered { lease: 1, pages: vec![5, 6], whole: true, state })],
        );
        let state = match cluster.take_actions().pop() {
            Some(Action::Order(B, order::Kind::Pull(pull))) => pull.state,
            _ => None,
        };
        assert_eq!(state, pulled);
        assert_eq!(cluster.status().handoffs.recomputes, u64::from(pulled.is_none()));
    }
}
