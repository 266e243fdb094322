//! A device that runs beside its host, as a GPU does, and hangs in a group.

use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_coordinator::{Layout, WorkerState};
use baton_model::Parallelism;
use baton_worker::Settings;
use tokio::net::TcpListener;
use tokio_stream::StreamExt;

use crate::mock::{Machine, Mock};
use crate::rig::{Rig, expected, job, spawn};

#[tokio::test]
async fn its_jobs_move_before_it_is_blamed_and_the_rank_that_waited_is_kept() {
    let (layout, worker_timeout) =
        (Layout { ranks: 2, parallelism: Parallelism::Data }, Duration::from_secs(2));
    let settings = baton_coordinator::Settings { layout, worker_timeout, ..Default::default() };
    let rig = Rig::on(TcpListener::bind("127.0.0.1:0").await.unwrap(), settings);
    let start = |group, mut gate: Option<_>| {
        let machine = Arc::new(Machine { ranks: 2, ..Machine::default() });
        [0, 1].map(|rank| {
            let engine =
                Mock { machine: machine.clone(), rank, gate: gate.take(), ..Mock::default() };
            spawn(Settings { group, rank, ..rig.settings.clone() }, Box::new(engine))
        })
    };
    let (_shut, gate) = std::sync::mpsc::channel();
    let [hung, waiting] = start(0, Some(gate));
    rig.until(|status| status.serving.is_some()).await;
    let (job, began) = (job(1, 20), Instant::now());
    let events = rig.handle.submit(job.clone()).await.unwrap();
    let _spare = start(1, None);

    let moved = rig.until(|status| status.replays == 1).await;
    println!("moved after {:?}, with a time-out of {worker_timeout:?}", began.elapsed());
    assert!(moved.workers.iter().all(|worker| worker.state != WorkerState::Failed));
    assert_eq!(events.skip(1).collect::<Vec<_>>().await, expected(&job));
    assert!(hung.await.unwrap().to_string().contains("no progress") && !waiting.is_finished());
}
