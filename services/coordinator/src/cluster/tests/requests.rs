//! Membership, and a request's life, among groups of one.

use baton_model::Picked;

use super::*;

fn picked(token: u32) -> Picked {
    Picked { token, logprob: None, top: Vec::new() }
}

impl Cluster {
    /// Ready workers with these contexts and two rows each, behind a queue of one.
    pub(super) fn of(contexts: &[u32]) -> Self {
        let mut cluster = Self::new(Settings { queue: 1, ..Settings::default() });
        (0..).zip(contexts).for_each(|(id, &context)| drop(cluster.add(WorkerId(id), context)));
        cluster
    }

    pub(super) fn add(&mut self, id: WorkerId, context: u32) -> Vec<Action> {
        self.join(id, hello(id.0, 0));
        self.play(|_, order| sound(order, &device(context)))
    }
}

#[test]
fn a_worker_that_does_not_belong_is_refused_by_name() {
    for (hello, cause) in [
        (Hello { role: "cook".into(), ..hello(1, 0) }, "role `cook`"),
        (Hello { rank: 3, ..hello(1, 0) }, "rank 3"),
        (Hello { protocol: 0, ..hello(1, 0) }, "protocol 0"),
        (Hello { pid: 9, ..hello(0, 0) }, "process 70"),
    ] {
        let mut cluster = Cluster::of(&[64]);
        cluster.join(B, hello);
        let actions = cluster.take_actions();
        assert!(
            matches!(&actions[..], [Action::Dismiss(B, why)] if why.contains(cause)),
            "{cause}"
        );
        assert_eq!(cluster.status().workers.len(), 1);
    }
}

#[test]
fn a_failed_worker_shows_its_cause_until_it_is_replaced() {
    let mut cluster = Cluster::of(&[64]);
    cluster.report(A, report::Kind::Failed("on fire".into()));
    cluster.leave(A);
    assert_eq!(cluster.status().workers[0].error.as_deref(), Some("on fire"));
    assert_eq!(cluster.status().serving, None);
    cluster.join(B, hello(0, 0));
    assert!(cluster.status().workers.iter().map(|worker| worker.id).eq([B.0]));
}

#[test]
fn a_job_must_fit_the_context_and_by_default_fills_it() {
    let mut cluster = Cluster::of(&[64]);
    let too_long = |prompt, output| Err(Refusal::TooLong { prompt, output, context: 64 });
    assert_eq!(cluster.submit(job(0..60, Some(5))), too_long(60, 5));
    assert_eq!(cluster.submit(job(0..60, Some(u32::MAX))), too_long(60, u32::MAX));
    assert_eq!(cluster.submit(job(0..64, None)), too_long(64, 1));
    assert_eq!(cluster.submit(job([], None)), Err(Refusal::EmptyPrompt));
    cluster.submit(job(0..60, None)).unwrap();
    assert_eq!(cluster.placed().1.max_tokens, 4);
}

#[test]
fn a_full_queue_refuses_and_moves_when_a_row_frees() {
    let mut cluster = Cluster::of(&[64]);
    let [first, _, queued] = [(); 3].map(|()| cluster.submit(job([1], None)).unwrap().0);
    assert_eq!(cluster.submit(job([1], None)), Err(Refusal::QueueFull { limit: 1 }));
    cluster.finish(A, first);
    assert_eq!(cluster.placed().1.id, queued);
    assert_eq!((cluster.status().queued, cluster.requests.len()), (0, 2));
}

#[test]
fn a_cancelled_request_is_forgotten_without_an_ending_and_never_replayed() {
    let mut cluster = Cluster::of(&[64]);
    let ids = [(); 3].map(|()| cluster.submit(job([1], None)).unwrap().0);
    cluster.add(B, 8);
    ids.iter().chain(&ids).for_each(|&id| cluster.cancel(id));
    cluster.finish(A, ids[0]);
    cluster.leave(A);
    let cancels = [ids[0], ids[1]].map(|id| Action::Order(A, order::Kind::Cancel(id)));
    assert_eq!(cluster.take_actions(), cancels);
    assert!(cluster.requests.is_empty() && cluster.queue.len() == 0);
}

#[test]
fn placement_spreads_load_unless_a_long_prefix_is_cached() {
    let mut cluster = Cluster::of(&[2048, 2048]);
    assert_eq!(cluster.place_of(job(0..1000, Some(1))).0, A);
    let (worker, short) = cluster.place_of(job(0..64, Some(1)));
    assert_eq!(worker, B);
    cluster.finish(B, short);
    assert_eq!(cluster.place_of(job(0..1100, Some(1))).0, A);
    assert_eq!(cluster.place_of(job(0..1100, Some(1))).0, B, "A has no row left");
}

#[test]
fn a_lost_workers_request_goes_on_elsewhere_and_its_reader_cannot_tell() {
    use output::Kind::{Score, Started, Token};
    let mut cluster = Cluster::of(&[64, 64, 64]);
    let (_, id) = cluster.place_of(Job { prompt_logprobs: Some(0), ..job([1, 2, 3], Some(5)) });
    cluster.say(A, id, [Started(0), Score(picked(2).into())]);
    assert_eq!(cluster.take_actions(), [Action::Event(id, Event::Started { cached_tokens: 0 })]);

    cluster.leave(A);
    assert_eq!(cluster.placed().1.prompt_logprobs, Some(0));
    let [two, three, nine] = [2, 3, 9].map(|token| picked(token).into());
    cluster.say(B, id, [Started(0), Score(two), Score(three), Token(nine)]);
    let events = [Event::Scores(vec![picked(2), picked(3)]), Event::Token(picked(9))];
    assert_eq!(cluster.take_actions(), events.map(|event| Action::Event(id, event)));

    cluster.leave(B);
    let Submit { prompt, max_tokens, prompt_logprobs, .. } = cluster.placed().1;
    assert_eq!((prompt, max_tokens, prompt_logprobs), (vec![1, 2, 3, 9], 4, None));
}
