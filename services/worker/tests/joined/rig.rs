//! A coordinator and workers in one process, over loopback, on the scheduler's fake engine.

use std::sync::mpsc;
use std::time::Duration;

use baton_coordinator::{
    Coordinator, Event, Finish, Handle, Job, Status, WorkerState, WorkerStatus,
};
use baton_model::{Engine, Limits, Pick, Sampling};
use baton_worker::{Error, Settings};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

use crate::fake::alone;
use crate::mock::Mock;

pub const LIMITS: Limits =
    Limits { rows: 4, pages: 40, context: 64, step_tokens: 8, step_reads: 4, snapshots: 0 };

pub fn engine() -> Box<dyn Engine> {
    Box::new(Mock::default())
}

pub fn gated_engine() -> (Box<dyn Engine>, mpsc::Sender<()>) {
    let (gate, steps) = mpsc::channel();
    (Box::new(Mock { gate: Some(steps), ..Mock::default() }), gate)
}

pub fn spawn(settings: Settings, engine: Box<dyn Engine>) -> JoinHandle<Error> {
    let worker = baton_worker::run(settings, |_, _, _| Ok::<_, String>(engine));
    tokio::spawn(async { worker.await.unwrap_err() })
}

pub fn job(seed: u64, max_tokens: u32) -> Job {
    Job {
        prompt: (0..5 + seed as u32 % 9).collect(),
        max_tokens: Some(max_tokens),
        sampling: Sampling { seed, ..Sampling::GREEDY },
        stop_tokens: Vec::new(),
        logprobs: Some(2),
        prompt_logprobs: seed.is_multiple_of(3).then_some(1),
        generated: 0,
        rules: Default::default(),
        priority: 0,
        cache_salt: None,
        has_deadline: false,
        span: tracing::Span::none(),
    }
}

/// The events that must follow a job's start.
pub fn expected(job: &Job) -> Vec<Event> {
    let mut tokens = job.prompt.clone();
    let score = |at: usize| alone(&tokens[..at], Pick::Given(tokens[at]), job.prompt_logprobs);
    let scores = job.prompt_logprobs.map(|_| (1..tokens.len()).map(score).collect());
    let generated = (0..job.max_tokens.unwrap()).map(|_| {
        let picked = alone(&tokens, Pick::Sample(job.sampling), job.logprobs);
        tokens.push(picked.token);
        Event::Token(picked)
    });
    let end = Event::End(Ok(Finish::Length));
    scores.map(Event::Scores).into_iter().chain(generated).chain([end]).collect()
}

pub struct Rig {
    pub coordinator: Coordinator,
    pub handle: Handle,
    /// For a worker of group 0.
    pub settings: Settings,
}

impl Rig {
    pub async fn start(secret: Option<&str>) -> Self {
        Self::with(baton_coordinator::Settings {
            secret: secret.map(Into::into),
            ..Default::default()
        })
        .await
    }

    /// Tests hold steps up on purpose, so none is taken to be stuck.
    pub async fn with(own: baton_coordinator::Settings) -> Self {
        let own = baton_coordinator::Settings { worker_timeout: Duration::from_hours(1), ..own };
        Self::on(TcpListener::bind("127.0.0.1:0").await.unwrap(), own)
    }

    pub fn on(listener: TcpListener, own: baton_coordinator::Settings) -> Self {
        let settings = worker_settings(listener.local_addr().unwrap(), own.secret.as_deref());
        let own = baton_coordinator::Settings { source: "the/model".into(), ..own };
        let coordinator = Coordinator::start(own, listener).unwrap();
        Self { handle: coordinator.handle(), coordinator, settings }
    }

    /// Starts a worker, and waits until it is ready.
    pub async fn add(&self, group: u32, engine: Box<dyn Engine>) -> JoinHandle<Error> {
        let worker = spawn(Settings { group, ..self.settings.clone() }, engine);
        let ready = |status: &Status| {
            status.workers.iter().any(|w| (w.group, w.state) == (group, WorkerState::Ready))
        };
        self.until(ready).await;
        worker
    }

    pub async fn until(&self, condition: impl FnMut(&Status) -> bool) -> Status {
        self.handle.status().wait_for(condition).await.unwrap().clone()
    }

    /// Opens `gate` for a step at a time until the one worker is as wanted, and counts the steps.
    /// Opened for many at once, the device could run them all before an order on its way arrives.
    pub async fn step_until(
        &self,
        gate: &mpsc::Sender<()>,
        wanted: fn(&WorkerStatus) -> bool,
    ) -> u32 {
        let (mut status, mut steps) = (self.handle.status(), 0);
        while !wanted(&status.borrow_and_update().workers[0]) {
            gate.send(()).unwrap();
            steps += 1;
            status.changed().await.unwrap();
        }
        steps
    }

    /// Waits until no worker holds anything.
    pub async fn until_idle(&self) -> Status {
        self.until(|all| {
            all.workers.iter().all(|w| {
                (w.requests, w.free_pages, w.free_rows) == (0, w.total_pages, w.total_rows)
            })
        })
        .await
    }
}

pub fn worker_settings(coordinator: impl ToString, secret: Option<&str>) -> Settings {
    let (coordinator, secret) = (coordinator.to_string(), secret.map(Into::into));
    Settings { coordinator, secret, ..Settings::default() }
}
