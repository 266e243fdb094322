//! Two coordinators, of which one leads at a time.

use std::time::Duration;

use baton_coordinator::{Event, Failure, Office, Refusal, Status};
use baton_worker::Settings;
use tokio_stream::StreamExt;

use crate::rig::{Rig, engine, expected, gated_engine, job, spawn};

fn behind(leader: &Rig) -> Office {
    Office::Standby { leader: Some(leader.settings.coordinator.clone()) }
}

/// A leader in its first term, and its standby.
async fn pair(own: baton_coordinator::Settings) -> (Rig, Rig) {
    let own = baton_coordinator::Settings { secret: Some("sesame".into()), ..own };
    let office = Office::Leader { term: 1 };
    let leader = Rig::with(baton_coordinator::Settings { office, ..own.clone() }).await;
    let standby = Rig::with(baton_coordinator::Settings { office: behind(&leader), ..own }).await;
    (leader, standby)
}

#[tokio::test]
async fn a_standby_sends_workers_and_jobs_on_to_the_leader() {
    let (leader, standby) = pair(Default::default()).await;
    let _worker = standby.add(0, engine()).await;
    assert!(leader.coordinator.has_standby() && !standby.coordinator.has_standby());
    let mut streams = Vec::new();
    for job in (0..20).map(|seed| job(seed, seed as u32)) {
        streams.push((expected(&job), standby.handle.submit(job).await.unwrap()));
    }
    drop(streams.drain(15..));
    for (expected, events) in streams {
        assert_eq!(events.skip(1).collect::<Vec<_>>().await, expected);
    }
    assert!(leader.until_idle().await.workers[0].placed >= 15);
    leader.until(|status| status.coordinator.requests == 0).await;
}

#[tokio::test]
async fn the_jobs_of_both_go_on_when_they_change_places() {
    let (first, second) = pair(Default::default()).await;
    let (engine, gate) = gated_engine();
    let _worker = second.add(0, engine).await;
    let jobs = [job(3, 30), job(4, 30)];
    let mut streams = Vec::new();
    for (rig, job) in [&first, &second].into_iter().zip(&jobs) {
        streams.push((rig.handle.submit(job.clone()).await.unwrap(), Vec::new()));
    }
    first.until(|status| status.workers[0].requests == 2).await;
    first.step_until(&gate, |worker| worker.free_rows + 2 == worker.total_rows).await;
    (0..8).for_each(|_| gate.send(()).unwrap());
    for (events, seen) in &mut streams {
        seen.extend(events.take(3).collect::<Vec<_>>().await);
    }
    assert_eq!(first.until(|_| true).await.workers[0].requests, 2, "a job has already ended");

    first.coordinator.appoint(behind(&second));
    second.coordinator.appoint(Office::Leader { term: 2 });
    second.until(|status| status.coordinator.leads && status.workers.len() == 1).await;
    (0..200).for_each(|_| gate.send(()).unwrap());
    for ((events, mut seen), job) in streams.into_iter().zip(&jobs) {
        seen.extend(events.collect::<Vec<_>>().await);
        assert_eq!(seen[1..], expected(job));
    }
}

#[tokio::test]
async fn a_standby_refuses_when_the_leaders_queue_is_full_and_passes_on_its_failures() {
    let restart_wait = Duration::ZERO;
    let own = baton_coordinator::Settings {
        queue: 1,
        max_sequences: Some(1),
        restart_wait,
        ..Default::default()
    };
    let ((_leader, standby), (engine, gate)) = (pair(own).await, gated_engine());
    let _worker = standby.add(0, engine).await;
    let running = standby.handle.submit(job(1, 5)).await.unwrap();
    let _queued = standby.handle.submit(job(2, 5)).await.unwrap();
    standby.until(|status| status.queued == 1).await;
    assert_eq!(
        standby.handle.submit(job(4, 5)).await.unwrap_err(),
        Refusal::QueueFull { limit: 1 }
    );
    drop(gate);
    assert_eq!(running.collect::<Vec<_>>().await.pop(), Some(Event::End(Err(Failure::WorkerLost))));
}

#[tokio::test]
async fn a_worker_never_goes_back_to_an_older_term() {
    let (newer, older) = pair(Default::default()).await;
    newer.coordinator.appoint(Office::Leader { term: 3 });
    let _worker = older.add(0, engine()).await;
    older.coordinator.appoint(Office::Leader { term: 2 });
    older.until(|status| status.coordinator.leads).await;
    drop(newer);

    // One that has seen no term joins, and by then the other has had time to try.
    tokio::time::sleep(Duration::from_millis(300)).await;
    let _fresh = spawn(Settings { group: 1, ..older.settings.clone() }, engine());
    let groups = |status: Status| status.workers.iter().map(|it| it.group).collect::<Vec<_>>();
    assert_eq!(groups(older.until(|status| status.serving.is_some()).await), [1]);
    older.coordinator.appoint(Office::Leader { term: 4 });
    older.until(|status| status.workers.len() == 2).await;
}
