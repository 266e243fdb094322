//! Hand-offs between fake devices, which have every transport.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use baton_coordinator::{Job, Layout, Status};
use baton_model::Transport::{self, Grpc, Ipc, Nccl};
use baton_model::{Parallelism, Role};
use baton_worker::{Error, Settings};
use tokio::task::JoinHandle;
use tokio_stream::StreamExt;

use crate::fabric::Fabric;
use crate::mock::{Fault, Machine, Mock};
use crate::rig::{Rig, expected, job, spawn};

pub struct Sides {
    pub rig: Rig,
    fabric: Arc<Fabric>,
    prefill: Vec<JoinHandle<Error>>,
    /// For each faulty rank, which finishes one step for each message.
    steps: Vec<mpsc::Sender<()>>,
}

impl Sides {
    /// With a fault, the prefill group has two ranks that suffer it.
    async fn start(absent: &[Transport], fault: Option<Fault>, timeout: Duration) -> Self {
        Self::of(Mock::default, absent, fault, timeout).await
    }

    pub async fn of(
        mock: fn() -> Mock,
        absent: &[Transport],
        fault: Option<Fault>,
        timeout: Duration,
    ) -> Self {
        let ranks = if fault.is_some() { 2 } else { 1 };
        let rig = Rig::with(baton_coordinator::Settings {
            prefill_layout: Some(Layout { ranks, parallelism: Parallelism::Data }),
            local_prefill_tokens: 0,
            transfer_timeout: timeout,
            secret: Some("sesame".into()),
            ..Default::default()
        })
        .await;
        let fabric = Arc::new(Fabric { absent: absent.into(), ..Fabric::default() });
        let mut steps = Vec::new();
        let mut group = |role, ranks, fault| {
            let machine =
                Arc::new(Machine { ranks, fault, fabric: fabric.clone(), ..Machine::default() });
            let start = |rank| {
                let gate = fault.map(|_| {
                    let (step, gate) = mpsc::channel();
                    steps.push(step);
                    gate
                });
                let engine = Mock { machine: machine.clone(), rank, gate, ..mock() };
                spawn(Settings { role, rank, ..rig.settings.clone() }, Box::new(engine))
            };
            (0..ranks).map(start).collect::<Vec<_>>()
        };
        group(Role::Generation, 1, None);
        let prefill = group(Role::Prefill, ranks, fault);
        rig.until(is_paired).await;
        Self { rig, fabric, prefill, steps }
    }

    async fn run(&self, jobs: impl IntoIterator<Item = Job>) -> Status {
        let mut streams = Vec::new();
        for job in jobs {
            streams.push((expected(&job), self.rig.handle.submit(job).await.unwrap()));
        }
        for (expected, events) in streams {
            assert_eq!(events.skip(1).collect::<Vec<_>>().await, expected);
        }
        self.rig.until_idle().await
    }

    async fn until(&self, condition: impl Fn(&Fabric) -> bool) {
        while !condition(&self.fabric) {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}

fn is_paired(status: &Status) -> bool {
    !status.links.is_empty() && status.links.iter().all(|link| link.transport.is_some())
}

pub const LONG: Duration = Duration::from_mins(10);

#[tokio::test]
async fn the_first_transport_that_works_carries_every_job_and_is_dropped_with_its_peer() {
    for (absent, chosen, open) in [(&[][..], Ipc, 1), (&[Ipc], Nccl, 2), (&[Ipc, Nccl], Grpc, 0)] {
        let sides = Sides::start(absent, None, LONG).await;
        let status = sides.run((0..40).map(|seed| job(seed, seed as u32))).await;
        assert_eq!(status.links[0].transport, Some(chosen.to_string()));
        assert_eq!((status.handoffs.done, status.handoffs.recomputes), (38, 0));
        assert!(status.links[0].bytes > 0);
        assert_eq!(sides.fabric.open.load(SeqCst), open);

        sides.prefill[0].abort();
        sides.until(|fabric| fabric.open.load(SeqCst) == 0).await;
        assert_eq!(sides.run([job(1, 5)]).await.links, []);
    }
}

#[tokio::test]
async fn a_recurrent_state_goes_by_every_transport_even_if_no_page_need() {
    for absent in [&[][..], &[Ipc], &[Ipc, Nccl]] {
        let sides = Sides::of(Mock::hybrid, absent, None, LONG).await;
        // Prompts of 1 to 6 tokens, in pages of two. The second time, all their full pages are there.
        let jobs = || (1..=6).map(|length| Job { prompt: (0..length).collect(), ..job(1, 5) });
        sides.run(jobs()).await;
        let status = sides.run(jobs()).await;
        assert_eq!((status.handoffs.done, status.handoffs.recomputes), (12, 0));
    }
}

#[tokio::test]
async fn a_stalled_communicator_is_aborted_and_formed_again() {
    let sides = Sides::start(&[Ipc], None, Duration::from_millis(500)).await;
    sides.fabric.loses_a_send.store(true, SeqCst);
    assert_eq!(sides.run([job(1, 5)]).await.handoffs.recomputes, 1);
    sides.rig.until(is_paired).await;
    assert_eq!(sides.run([job(8, 5)]).await.handoffs.done, 1);
    sides.until(|fabric| fabric.open.load(SeqCst) == 2).await;
    assert_eq!(
        sides.fabric.attempts.load(SeqCst),
        5,
        "ipc is tried once, and each end joins twice"
    );
}

#[tokio::test]
async fn pages_read_after_their_lease_has_ended_are_computed_again() {
    let sides = Sides::start(&[], Some(Fault::Aborts), LONG).await;
    let gate = sides.fabric.gate.write();
    // Its seventh step is aborted, and the sequence gives up its pages to start again.
    let long = Job { prompt: (0..60).map(|at| at % 12).collect(), ..job(1, 4) };
    let (expected, mut events) = (expected(&long), sides.rig.handle.submit(long).await.unwrap());
    let step = || sides.steps.iter().for_each(|rank| rank.send(()).unwrap());
    step();
    sides.until(|fabric| fabric.pulls.load(SeqCst) == 1).await;
    (0..20).for_each(|_| step());
    events.next().await;
    assert_eq!(events.next().await.as_ref(), expected.first());
    drop(gate);
    assert_eq!(events.collect::<Vec<_>>().await, expected[1..]);
    let handoffs = sides.rig.until_idle().await.handoffs;
    assert_eq!((handoffs.done, handoffs.recomputes), (0, 1));
}
