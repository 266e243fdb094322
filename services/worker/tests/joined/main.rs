//! Workers joined to a real coordinator.

mod fabric;
#[path = "../../../scheduler/tests/scheduling/fake.rs"]
mod fake;
mod groups;
mod handoff;
mod mock;
mod rig;
mod rules;
mod stalls;
mod succession;

use std::time::Duration;

use baton_coordinator::{
    Event, Failure, Progress, Refusal, StartError, Status, WorkerState, check_port,
};
use baton_model::Engine;
use baton_worker::{Error, Settings};
use tokio::net::{TcpListener, TcpSocket};
use tokio_stream::StreamExt;

use rig::{Rig, engine, expected, gated_engine, job, spawn, worker_settings};

#[tokio::test]
async fn many_jobs_over_two_workers_equal_their_runs_alone_even_if_read_late() {
    let rig = Rig::start(None).await;
    let _workers = [rig.add(0, engine()).await, rig.add(1, engine()).await];
    let mut streams = Vec::new();
    for job in (0..40).map(|seed| job(seed, seed as u32)) {
        streams.push((expected(&job), rig.handle.submit(job).await.unwrap()));
    }
    // The last goes first, so that the others are all stalled readers.
    for (expected, events) in streams.into_iter().rev() {
        assert_eq!(events.skip(1).collect::<Vec<_>>().await, expected);
    }
    assert!(rig.until_idle().await.workers.iter().all(|worker| worker.placed > 0));
}

#[tokio::test]
async fn dropping_a_stream_stops_its_job() {
    let rig = Rig::start(None).await;
    let (engine, gate) = gated_engine();
    let _worker = rig.add(0, engine).await;
    let mut events = rig.handle.submit(job(1, 50)).await.unwrap();
    gate.send(()).unwrap();
    events.next().await;
    drop(events);
    let steps = 1 + rig.step_until(&gate, |worker| worker.requests == 0).await;
    assert!(steps < 50, "the job ran to its end");
}

#[tokio::test]
async fn a_job_outlives_its_device_if_there_is_another_worker() {
    let rig = Rig::start(None).await;
    let (doomed, gate) = gated_engine();
    let doomed = rig.add(0, doomed).await;
    let job = job(3, 20);
    let events = rig.handle.submit(job.clone()).await.unwrap();
    let _other = rig.add(1, engine()).await;
    (0..8).for_each(|_| gate.send(()).unwrap());
    drop(gate);
    assert_eq!(events.skip(1).collect::<Vec<_>>().await, expected(&job));
    assert_eq!(doomed.await.unwrap().to_string(), "the device fell over");
    assert_eq!(rig.until(|_| true).await.replays, 1);
}

#[tokio::test]
async fn a_job_ends_with_an_error_when_the_only_worker_vanishes_for_too_long() {
    let restart_wait = Duration::ZERO;
    let rig = Rig::with(baton_coordinator::Settings { restart_wait, ..Default::default() }).await;
    let (engine, _gate) = gated_engine();
    let worker = rig.add(0, engine).await;
    let events = rig.handle.submit(job(1, 5)).await.unwrap();
    worker.abort();
    let last = events.collect::<Vec<_>>().await.pop();
    assert_eq!(last, Some(Event::End(Err(Failure::WorkerLost))));
    assert_eq!(rig.handle.submit(job(1, 5)).await.unwrap_err(), Refusal::NotReady);
}

#[tokio::test]
async fn a_job_outlives_a_device_that_never_finishes_its_step() {
    let worker_timeout = Duration::from_secs(2);
    let settings = baton_coordinator::Settings { worker_timeout, ..Default::default() };
    let rig = Rig::on(TcpListener::bind("127.0.0.1:0").await.unwrap(), settings);
    let ((stuck, _gate), job) = (gated_engine(), job(3, 20));
    let stuck = rig.add(0, stuck).await;
    let events = rig.handle.submit(job.clone()).await.unwrap();
    assert!(stuck.await.unwrap().to_string().contains("a step made no progress for 2s"));
    let _again = rig.add(0, engine()).await;
    assert_eq!(events.skip(1).collect::<Vec<_>>().await, expected(&job));
}

#[tokio::test]
async fn a_load_reports_its_progress_and_its_failure() {
    let rig = Rig::start(None).await;
    let error = baton_worker::run(rig.settings.clone(), |model, _, progress| {
        progress(3, 7);
        Err::<Box<dyn Engine>, _>(format!("{model} lacks a shard"))
    });
    assert_eq!(error.await.unwrap_err().to_string(), "the/model lacks a shard");
    let worker = rig.until(|_| true).await.workers.remove(0);
    assert_eq!(worker.state, WorkerState::Failed);
    assert_eq!(worker.error.as_deref(), Some("the/model lacks a shard"));
    assert_eq!(worker.progress, Progress { done: 3, total: 7 });
}

#[tokio::test]
async fn only_a_worker_with_the_secret_joins() {
    let rig = Rig::start(Some("sesame")).await;
    for secret in [None, Some("sesam".into()), Some("Sesame".into())] {
        let error = spawn(Settings { secret, ..rig.settings.clone() }, engine()).await.unwrap();
        assert!(matches!(&error, Error::Refused(why) if why.contains("secret")), "{error}");
    }
    assert_eq!(rig.until(|_| true).await.workers, []);
    rig.add(0, engine()).await;
}

#[test]
fn a_port_beyond_loopback_needs_a_secret() {
    let check = |secret| check_port(([0, 0, 0, 0], 0).into(), secret);
    for secret in [None, Some("")] {
        assert!(matches!(check(secret), Err(StartError::NeedsSecret(_))));
    }
    assert!(check(Some("sesame")).is_ok());
}

#[tokio::test]
async fn a_refused_worker_is_told_why() {
    let rig = Rig::start(None).await;
    let error = spawn(Settings { rank: 1, ..rig.settings.clone() }, engine()).await.unwrap();
    assert!(matches!(&error, Error::Refused(why) if why.contains("rank 1")), "{error}");
}

#[tokio::test]
async fn a_worker_waits_for_its_coordinator_and_outlives_it() {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let worker = spawn(worker_settings(socket.local_addr().unwrap(), None), engine());
    // Long enough for a first try to be refused. The test holds however long that takes.
    tokio::time::sleep(Duration::from_millis(30)).await;
    let rig = Rig::on(socket.listen(1).unwrap(), Default::default());
    rig.until(|status: &Status| status.serving.is_some()).await;
    drop(rig.coordinator);
    assert_eq!(rig.handle.submit(job(1, 5)).await.unwrap_err(), Refusal::NotReady);
    assert!(!worker.is_finished());
}
