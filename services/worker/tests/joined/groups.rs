//! Groups of mock ranks, with two steps in flight, under a real coordinator.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use baton_coordinator::{Layout, Status};
use baton_model::{Parallelism, Strategy};
use baton_worker::{Error, Settings};
use tokio::task::JoinHandle;
use tokio_stream::StreamExt;

use crate::mock::{Fault, Machine, Mock};
use crate::rig::{Rig, expected, job, spawn};
use crate::rules;

const RANKS: u32 = 3;
const BOTH: [Parallelism; 2] = [Parallelism::Data, Parallelism::Tensor];

struct Group {
    rig: Rig,
    machine: Arc<Machine>,
    workers: Vec<JoinHandle<Error>>,
}

impl Group {
    async fn start(
        parallelism: Parallelism,
        strategy: Option<Strategy>,
        fault: Option<Fault>,
    ) -> Self {
        let (layout, secret) = (Layout { ranks: RANKS, parallelism }, Some("sesame".into()));
        let settings =
            baton_coordinator::Settings { layout, strategy, secret, ..Default::default() };
        let machine = Arc::new(Machine { ranks: RANKS, fault, ..Machine::default() });
        let mut group = Self { rig: Rig::with(settings).await, machine, workers: Vec::new() };
        group.workers = (0..RANKS).map(|rank| group.spawn(0, rank)).collect();
        group.rig.until(|status| status.serving.is_some()).await;
        group
    }

    fn spawn(&self, group: u32, rank: u32) -> JoinHandle<Error> {
        let engine = Mock { machine: self.machine.clone(), rank, ..Mock::default() };
        spawn(Settings { group, rank, ..self.rig.settings.clone() }, Box::new(engine))
    }

    /// Checks so many jobs at once against their runs alone, and that no worker has stopped.
    async fn serves(&self, jobs: u64) -> Status {
        let mut streams = Vec::new();
        for job in (0..jobs).map(|seed| job(seed, 40 - seed as u32 % 20)) {
            streams.push((expected(&job), self.rig.handle.submit(job).await.unwrap()));
        }
        for (expected, events) in streams {
            assert_eq!(events.skip(1).collect::<Vec<_>>().await, expected);
        }
        assert!(!self.workers.iter().any(JoinHandle::is_finished));
        self.rig.until_idle().await
    }
}

#[tokio::test]
async fn ranks_step_together_whether_empty_busy_or_out_of_pages() {
    for parallelism in BOTH {
        let group = Group::start(parallelism, None, None).await;
        group.serves(1).await;
        let workers = group.serves(30).await.workers;
        assert!(workers.iter().any(|worker| worker.preemptions > 0));
        assert!(workers.iter().all(|worker| worker.strategy.as_deref() == Some("one-sided")));
    }
}

#[tokio::test]
async fn a_strategy_that_fails_on_one_rank_is_tried_once_and_costs_no_pages() {
    let never_tried = Group::start(Parallelism::Data, Some(Strategy::NcclSendRecv), None).await;
    let pages = never_tried.serves(1).await.workers[0].total_pages;
    assert_eq!(never_tried.machine.one_sided_tries.load(SeqCst), 0);

    for fault in [Fault::Workspace, Fault::WritesDropped, Fault::ProbeError] {
        let group = Group::start(Parallelism::Data, None, Some(fault)).await;
        for worker in group.serves(4).await.workers {
            let outcome = (worker.strategy.as_deref(), worker.total_pages, worker.epoch);
            assert_eq!(outcome, (Some("nccl-send-recv"), pages, 2), "{fault:?}");
        }
        // A rank may hear of the failure before it has begun its own try.
        assert!((1..=RANKS).contains(&group.machine.one_sided_tries.load(SeqCst)));
    }
}

#[tokio::test]
async fn sequences_go_on_after_aborts_and_no_garbage_reaches_them() {
    for parallelism in BOTH {
        let status = Group::start(parallelism, None, Some(Fault::Aborts)).await.serves(16).await;
        assert!(status.workers[0].epoch > 2 && status.replays == 0, "{status:?}");
    }
}

/// Steered and plain steps mix, and an abort comes between a launch and its steering.
#[tokio::test]
async fn rules_hold_in_lockstep_and_through_aborts() {
    let expected = rules::each_alone().await;
    for parallelism in BOTH {
        let group = Group::start(parallelism, None, Some(Fault::Aborts)).await;
        let (ruled, status) =
            tokio::join!(rules::together(&group.rig, rules::jobs()), group.serves(5));
        assert_eq!(ruled, expected, "{parallelism:?}");
        assert!(status.workers[0].epoch > 2 && status.replays == 0, "{status:?}");
    }
}

#[tokio::test]
async fn a_rank_that_others_cannot_be_told_of_safely_is_refused() {
    let rig = Rig::start(None).await;
    for (advertise, cause) in [("0.0.0.0", "no one host"), ("192.0.2.1", "needs a secret")] {
        let settings = Settings { advertise: advertise.into(), ..rig.settings.clone() };
        let error = spawn(settings, Box::new(Mock::default())).await.unwrap().to_string();
        assert!(error.contains("--advertise") && error.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn more_sequences_than_there_are_states_for_start_with_fewer_and_all_are_served() {
    let many = baton_coordinator::Settings { max_sequences: Some(2048), ..Default::default() };
    let rig = Rig::with(many).await;
    // It refuses to reserve more than it has, and to warm up more rows than it has reserved.
    rig.add(0, Box::new(Mock::hybrid())).await;
    let mut streams = Vec::new();
    for job in (0..60).map(|seed| job(seed, 9)) {
        streams.push((expected(&job), rig.handle.submit(job).await.unwrap()));
    }
    for (expected, events) in streams {
        assert_eq!(events.skip(1).collect::<Vec<_>>().await, expected);
    }
    assert_eq!(rig.until_idle().await.workers[0].total_rows, 22);
}
