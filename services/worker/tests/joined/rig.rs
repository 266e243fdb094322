//! A coordinator and workers in one process, over loopback, on the scheduler's fake engine.

use std::sync::mpsc;

use baton_coordinator::{Coordinator, Event, Finish, Handle, Job, Status, WorkerState};
use baton_model::{Engine, Limits, Pick, Picked, Profile, Result, Sampling, Shape, Step};
use baton_worker::{Error, Settings};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

use crate::fake::{Fake, alone};

pub const LIMITS: Limits =
    Limits { rows: 4, pages: 40, context: 64, step_tokens: 8, step_reads: 4 };

/// Finishes one step for each message, and fails once the sender is dropped.
struct Gated(Fake, mpsc::Receiver<()>);

impl Engine for Gated {
    fn profile(&self) -> Profile {
        self.0.profile()
    }

    fn workspace_bytes(&self, limits: &Limits) -> u64 {
        self.0.workspace_bytes(limits)
    }

    fn reserve(&mut self, limits: &Limits) -> Result<()> {
        self.0.reserve(limits)
    }

    fn warmup_shapes(&self, limits: &Limits) -> Vec<Shape> {
        self.0.warmup_shapes(limits)
    }

    fn warm_up(&mut self, shape: Shape) -> Result<()> {
        self.0.warm_up(shape)
    }

    fn launch(&mut self, step: &Step) -> Result<()> {
        self.0.launch(step)
    }

    fn finish(&mut self) -> Result<Vec<Picked>> {
        self.1.recv().map_err(|_| baton_model::Error::Device("the device fell over".into()))?;
        self.0.finish()
    }
}

pub fn engine() -> Box<dyn Engine> {
    Box::new(Fake::new(LIMITS, 6, 2))
}

pub fn gated_engine() -> (Box<dyn Engine>, mpsc::Sender<()>) {
    let (gate, steps) = mpsc::channel();
    (Box::new(Gated(Fake::new(LIMITS, 6, 2), steps)), gate)
}

pub fn spawn(settings: Settings, engine: Box<dyn Engine>) -> JoinHandle<Error> {
    tokio::spawn(baton_worker::run(settings, |_, _| Ok::<_, String>(engine)))
}

pub fn job(seed: u64, max_tokens: u32) -> Job {
    Job {
        prompt: (0..5 + seed as u32 % 9).collect(),
        max_tokens: Some(max_tokens),
        sampling: Sampling { seed, ..Sampling::GREEDY },
        stop_tokens: Vec::new(),
        logprobs: Some(2),
        prompt_logprobs: seed.is_multiple_of(3).then_some(1),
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
        Self::on(TcpListener::bind("127.0.0.1:0").await.unwrap(), secret)
    }

    pub fn on(listener: TcpListener, secret: Option<&str>) -> Self {
        let settings = worker_settings(listener.local_addr().unwrap(), secret);
        let (source, secret) = ("the/model".into(), settings.secret.clone());
        let own = baton_coordinator::Settings { source, queue: 100, secret, ..Default::default() };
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

    /// Waits until no worker holds anything.
    pub async fn until_idle(&self) -> Status {
        let idle = (0, LIMITS.pages, LIMITS.rows);
        self.until(|all| {
            all.workers.iter().all(|w| (w.requests, w.free_pages, w.free_rows) == idle)
        })
        .await
    }
}

pub fn worker_settings(coordinator: impl ToString, secret: Option<&str>) -> Settings {
    let (coordinator, secret) = (coordinator.to_string(), secret.map(Into::into));
    Settings { coordinator, role: "both".into(), group: 0, rank: 0, secret }
}
