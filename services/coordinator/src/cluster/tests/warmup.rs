//! A group's way to serving, and back to it.

use baton_model::Strategy;
use baton_proto::v1::cluster::{Cause, Setback};
use order::Kind as Order;

use super::*;
use crate::WorkerState;

fn setback(cause: Cause) -> Option<answer::Kind> {
    Some(answer::Kind::Setback(Setback { cause: cause.into(), reason: "bad luck".into() }))
}

fn orders(actions: &[Action], to: WorkerId) -> impl Iterator<Item = &Order> {
    actions.iter().filter_map(move |action| match action {
        Action::Order(id, order) if *id == to => Some(order),
        _ => None,
    })
}

fn strategies(actions: &[Action]) -> Vec<&str> {
    let tried = orders(actions, A).filter_map(|order| match order {
        Order::Connect(connect) => Some(connect.strategy.as_str()),
        _ => None,
    });
    tried.collect()
}

impl Cluster {
    fn errors(&self) -> Vec<Option<String>> {
        self.status().workers.into_iter().map(|worker| worker.error).collect()
    }

    /// Has serving ranks say that their epoch has ended, and plays on.
    fn interrupt(&mut self, ranks: &[WorkerId]) -> Vec<Action> {
        for &id in ranks {
            self.report(id, report::Kind::Answer(Answer { kind: setback(Cause::Aborted) }));
        }
        self.play(|_, order| sound(order, &device(64)))
    }
}

#[test]
fn one_rank_tunes_for_all_and_none_is_ready_until_all_have_run_the_last_shape() {
    let mut cluster = Cluster::gathered(ranks(2));
    let last = Order::WarmUp(SHAPES[1]);
    let actions =
        cluster.play(|id, order| sound(order, &device(64)).filter(|_| (id, order) != (B, &last)));
    let tunes = |id| orders(&actions, id).filter(|order| matches!(order, Order::Tune(_))).count();
    assert_eq!([tunes(A), tunes(B)], [1, 0]);
    assert!(orders(&actions, B).any(|order| *order == Order::SetTactics(vec![7])));
    assert_eq!(cluster.status().workers[0].progress, crate::Progress { done: 1, total: 2 });
    assert_eq!(cluster.submit(job([1], None)), Err(Refusal::NotReady));

    cluster.report(B, report::Kind::Answer(Answer { kind: sound(&last, &device(64)) }));
    assert_eq!(
        (cluster.status().serving, cluster.deadline()),
        (Some(Serving { context: 64 }), None)
    );
}

#[test]
fn a_time_out_names_the_late_rank_and_not_those_that_waited_for_it() {
    let mut cluster = Cluster::gathered(ranks(3));
    let mut worker = |id, order: &Order| match order {
        Order::WarmUp(_) => None,
        Order::Abort(_) if id != B => setback(Cause::Aborted),
        order => sound(order, &device(64)),
    };
    cluster.play(&mut worker);
    while let Some(deadline) = cluster.deadline() {
        cluster.tick(deadline);
        cluster.play(&mut worker);
    }
    let late = "rank 1 did not finish the warmup shape of 1 × 8 tokens within 600s";
    assert_eq!(cluster.errors(), [None, Some(late.into()), None]);
}

#[test]
fn a_probe_that_hangs_is_passed_over() {
    let mut cluster = Cluster::gathered(ranks(2));
    let mut worker = |_, order: &Order| match order {
        Order::Connect(connect) if connect.strategy == "one-sided" => None,
        Order::Abort(_) => setback(Cause::Aborted),
        order => sound(order, &device(64)),
    };
    cluster.play(&mut worker);
    cluster.tick(cluster.deadline().unwrap());
    assert_eq!(strategies(&cluster.play(&mut worker)), ["nccl-send-recv"]);
    assert!(cluster.status().serving.is_some());
}

#[test]
fn a_forced_strategy_has_no_fallback() {
    for (forced, cause) in [
        (Strategy::NcclSendRecv, "no strategy works; nccl-send-recv: rank 1: bad luck"),
        (Strategy::Sockets, "--strategy sockets is not among this device's"),
    ] {
        let mut cluster = Cluster::gathered(Settings { strategy: Some(forced), ..ranks(2) });
        cluster.play(|id, order| match order {
            Order::Connect(_) => setback(if id == B { Cause::Strategy } else { Cause::Aborted }),
            order => sound(order, &device(64)),
        });
        let errors = cluster.errors();
        assert!(errors.iter().all(|error| error.as_ref().unwrap().contains(cause)), "{errors:?}");
    }
}

#[test]
fn shapes_are_halved_until_they_fit_and_the_limits_follow() {
    for (fits, served) in [(7, Some((2, 4))), (1, Some((1, 1))), (0, None)] {
        let mut cluster = Cluster::gathered(ranks(2));
        cluster.play(|id, order| match order {
            Order::WarmUp(shape) if shape.sequences * shape.tokens > fits => {
                setback(if id == B { Cause::OutOfMemory } else { Cause::Aborted })
            }
            order => sound(order, &device(64)),
        });
        let limits = cluster.groups.get(&GROUP).and_then(|group| group.warmup.served);
        assert_eq!(limits.map(|limits| (limits.rows, limits.step_tokens)), served);
        assert_eq!(cluster.errors()[0].is_some(), served.is_none());
    }
}

#[test]
fn an_abort_while_serving_keeps_the_requests_unless_nothing_comes_of_several() {
    let mut cluster = Cluster::group(ranks(2), &device(64));
    let (worker, id) = cluster.place_of(job([1], None));
    for epoch in 2..8 {
        let actions = cluster.interrupt(&[A, B]);
        assert!(matches!(orders(&actions, A).last(), Some(Order::Serve(serve)) if serve.resume));
        assert!(!orders(&actions, A).any(|order| matches!(order, Order::WarmUp(_))));
        assert_eq!((cluster.status().workers[0].epoch, cluster.status().replays), (epoch, 0));
        cluster.say(worker, id, [output::Kind::Token(Default::default())]);
    }
    (0..4).for_each(|_| drop(cluster.interrupt(&[A, B])));
    assert_eq!(cluster.status().queued, 1);
    assert!(cluster.errors()[0].as_ref().unwrap().contains("keep ending"));
}

#[test]
fn a_group_that_loses_a_rank_waits_and_re_forms_with_what_it_has_learnt() {
    let mut cluster = Cluster::gathered(ranks(2));
    cluster.play(|_, order| match order {
        Order::Connect(connect) if connect.strategy == "one-sided" => setback(Cause::Strategy),
        order => sound(order, &device(64)),
    });
    cluster.leave(B);
    let actions = cluster.interrupt(&[A]);
    assert!(orders(&actions, A).eq(&[Order::Abort(Nothing {}), Order::Disconnect(Nothing {})]));
    let status = cluster.status();
    assert_eq!((status.serving, status.workers[0].state), (None, WorkerState::Warming));
    assert_eq!(cluster.groups[&GROUP].deadline, None);

    cluster.join(WorkerId(2), hello(0, 1));
    let actions = cluster.play(|_, order| sound(order, &device(32)));
    assert_eq!(strategies(&actions), ["nccl-send-recv"]);
    assert!(matches!(orders(&actions, A).last(), Some(Order::Serve(serve)) if !serve.resume));
    assert_eq!(cluster.status().serving, Some(Serving { context: 64 }), "the plan stands");
}

#[test]
fn a_death_during_a_probe_is_not_held_against_the_strategy() {
    let mut cluster = Cluster::gathered(ranks(2));
    cluster.play(|id, order| match order {
        Order::Connect(_) => setback(Cause::Strategy).filter(|_| id == A),
        order => sound(order, &device(64)),
    });
    cluster.leave(B);
    cluster.join(WorkerId(2), hello(0, 1));
    assert_eq!(strategies(&cluster.play(|_, order| sound(order, &device(64)))), ["one-sided"]);
}
