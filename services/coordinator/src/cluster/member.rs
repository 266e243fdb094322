//! One worker's way from joining to serving. Each report is answered with the next order: load,
//! measure, reserve, warm up shape by shape, serve.

use baton_model::Limits;
use baton_proto::v1::cluster::{Hello, Measure, Serve, Shape, Stepped, order, report};

use super::placement::Prefixes;
use super::plan::Planner;
use super::{Request, WorkerId};
use crate::{Progress, Settings, WorkerState, WorkerStatus};

pub struct Member {
    pub status: WorkerStatus,
    pub prefixes: Prefixes,
    stage: Stage,
}

enum Stage {
    Loading,
    Measuring(Planner),
    Reserving(Limits),
    Warming(Limits, Vec<Shape>),
    Serving(Limits),
    Failed,
}

impl Member {
    pub fn new(id: WorkerId, hello: Hello) -> Self {
        let Hello { role, group, rank, pid, .. } = hello;
        let status = WorkerStatus { id: id.0, group, rank, role, pid, ..Default::default() };
        Self { status, prefixes: Prefixes::new(0), stage: Stage::Loading }
    }

    pub fn sits_at(&self, hello: &Hello) -> bool {
        (self.status.group, self.status.rank) == (hello.group, hello.rank)
    }

    pub fn failed(&self) -> bool {
        matches!(self.stage, Stage::Failed)
    }

    /// The longest sequence that it takes, if it is serving.
    pub fn context(&self) -> Option<u32> {
        match self.stage {
            Stage::Serving(limits) => Some(limits.context),
            _ => None,
        }
    }

    pub fn has_room(&self, request: &Request) -> bool {
        self.status.requests < self.status.total_rows && self.context() >= Some(request.length())
    }

    pub fn note_load(&mut self, step: &Stepped) {
        self.status.free_pages = step.free_pages;
        self.status.free_rows = step.free_rows;
        self.status.preemptions = step.preemptions;
    }

    pub fn fail(&mut self, reason: String) {
        self.stage = Stage::Failed;
        self.status.state = WorkerState::Failed;
        self.status.error = Some(reason);
        self.status.requests = 0;
    }

    /// Gives the order that follows a report, or the reason why the worker cannot go on.
    pub fn advance(
        &mut self,
        report: report::Kind,
        settings: &Settings,
    ) -> Result<Option<order::Kind>, String> {
        let order = match (&self.stage, report) {
            (_, report::Kind::Failed(reason)) => return Err(reason),
            (Stage::Loading, report::Kind::Loading(progress)) => {
                self.status.progress = Progress { done: progress.done, total: progress.total };
                return Ok(None);
            }
            (Stage::Loading, report::Kind::Loaded(profile)) => {
                self.status.state = WorkerState::Warming;
                self.status.progress = Progress::default();
                self.status.device = profile.device.clone();
                let planner = Planner::new(profile, settings)?;
                let candidates = planner.candidates().map(Into::into).collect();
                self.stage = Stage::Measuring(planner);
                order::Kind::Measure(Measure { candidates })
            }
            (Stage::Measuring(planner), report::Kind::Measured(measured)) => {
                let _worker = tracing::warn_span!("plan", worker = self.status.id).entered();
                let limits = planner.decide(&measured.workspace_bytes)?;
                self.prefixes = Prefixes::new(planner.cache_tokens(&limits) as usize);
                (self.status.total_pages, self.status.free_pages) = (limits.pages, limits.pages);
                (self.status.total_rows, self.status.free_rows) = (limits.rows, limits.rows);
                self.stage = Stage::Reserving(limits);
                order::Kind::Reserve(limits.into())
            }
            (&Stage::Reserving(limits), report::Kind::Reserved(reserved)) => {
                self.status.progress.total = reserved.shapes.len() as u64;
                let first = reserved.shapes.first().copied();
                self.stage = Stage::Warming(limits, reserved.shapes);
                self.warm_up_or_serve(first, limits)
            }
            (Stage::Warming(limits, shapes), report::Kind::Warmed(_)) => {
                self.status.progress.done += 1;
                let next = shapes.get(self.status.progress.done as usize).copied();
                self.warm_up_or_serve(next, *limits)
            }
            _ => return Err("it sent a report out of turn".into()),
        };
        Ok(Some(order))
    }

    fn warm_up_or_serve(&mut self, shape: Option<Shape>, limits: Limits) -> order::Kind {
        shape.map(order::Kind::WarmUp).unwrap_or_else(|| {
            tracing::info!(worker = self.status.id, "ready on {}", self.status.device);
            self.stage = Stage::Serving(limits);
            self.status.state = WorkerState::Ready;
            order::Kind::Serve(Serve {})
        })
    }
}
