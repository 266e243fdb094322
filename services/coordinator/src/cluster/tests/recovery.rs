//! Requests that wait for a restart, and requests that kill workers.

use super::*;

fn submitted(actions: &[Action]) -> Vec<RequestId> {
    let ids = actions.iter().filter_map(|action| match action {
        Action::Order(_, order::Kind::Submit(submit)) => Some(submit.id),
        _ => None,
    });
    ids.collect()
}

impl Cluster {
    /// Loses A and brings it back, and gives the requests that it is sent.
    fn restart(&mut self) -> Vec<RequestId> {
        self.take_actions();
        self.leave(A);
        submitted(&self.add(A, 64))
    }

    fn draw(&mut self, id: RequestId, tokens: usize) {
        (0..tokens).for_each(|_| self.say(A, id, [output::Kind::Token(Default::default())]));
    }
}

#[test]
fn old_and_new_requests_wait_for_a_restart() {
    let mut cluster = Cluster::of(&[64]);
    cluster.leave(A);
    let (id, _) = cluster.submit(job([1], None)).unwrap();
    assert_eq!(cluster.status().serving, None);
    assert_eq!(submitted(&cluster.add(A, 64)), [id]);
    assert_eq!((cluster.restart(), cluster.deadline()), (vec![id], None));
}

#[test]
fn the_wait_is_bounded_unless_a_request_has_a_deadline_and_holds_up_no_other() {
    let mut cluster = Cluster::of(&[64, 8]);
    let [plain, timed] = [false, true]
        .map(|has_deadline| cluster.place_of(Job { has_deadline, ..job(0..20, Some(1)) }).1);
    cluster.leave(A);
    assert_eq!(cluster.take_actions(), []);
    assert_eq!(cluster.place_of(job([1], None)).0, B);

    assert_eq!(cluster.deadline(), Some(Settings::default().restart_wait));
    cluster.tick(Settings::default().restart_wait);
    let lost = Action::Event(plain, Event::End(Err(Failure::WorkerLost)));
    assert_eq!(cluster.take_actions(), [lost]);
    assert_eq!(submitted(&cluster.add(A, 64)), [timed]);
}

#[test]
fn a_request_that_kills_workers_is_given_up_and_its_neighbour_is_not() {
    let mut cluster = Cluster::of(&[64]);
    let [neighbour, killer] = [(); 2].map(|()| cluster.place_of(job([1], None)).1);
    assert_eq!(cluster.restart(), [neighbour, killer]);
    cluster.draw(killer, 1);
    assert_eq!(cluster.restart(), [neighbour]);
    cluster.draw(neighbour, 4);
    assert_eq!(cluster.placed().1.id, killer);

    cluster.leave(A);
    let given_up = Action::Event(killer, Event::End(Err(Failure::KillsWorkers(3))));
    assert_eq!(cluster.take_actions(), [given_up]);
    assert_eq!(submitted(&cluster.add(A, 64)), [neighbour]);
}

#[test]
fn a_request_that_advances_between_losses_outlives_any_number() {
    let mut cluster = Cluster::of(&[64]);
    let (_, id) = cluster.place_of(job([1], None));
    for _ in 0..10 {
        assert_eq!(cluster.restart(), [id]);
        cluster.draw(id, 4);
    }
}

#[test]
fn a_replacement_with_another_checkpoint_is_refused_while_requests_wait_for_it() {
    let mut cluster = Cluster::of(&[64]);
    let (_, id) = cluster.place_of(job([1], None));
    cluster.leave(A);
    let is_refused = |cluster: &mut Cluster| {
        cluster.join(B, hello(0, 0));
        let kind = Some(answer::Kind::Loaded("other".into()));
        cluster.report(B, report::Kind::Answer(Answer { kind }));
        cluster.status().workers[0].error.is_some()
    };
    assert!(is_refused(&mut cluster));
    cluster.cancel(id);
    assert!(!is_refused(&mut cluster));
}

#[test]
fn waiting_requests_go_by_priority_and_then_by_age() {
    let mut cluster = Cluster::of(&[64]);
    cluster.leave(A);
    let ids = [0, -1, 1, -1]
        .map(|priority| cluster.admit(Job { priority, ..job([1], None) }, true).unwrap().0);
    assert_eq!(submitted(&cluster.add(A, 64)), [ids[1], ids[3]]);
}
