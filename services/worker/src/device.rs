//! The one thread that owns the engine. It loads the model, obeys the coordinator through planning
//! and warmup, and then serves until its inbox closes.

use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering};

use baton_model::{Engine, Limits};
use baton_proto::v1::cluster::{self, Measured, Reserved, order, report};
use baton_scheduler::Scheduler;
use tokio::sync::{mpsc, oneshot};

use crate::Progress;
use crate::port::{Halt, Port};
use crate::serve::serve;

/// Orders that may wait for the thread. Beyond that they wait in the stream.
const ORDERS: usize = 1024;

/// Reports of progress in a whole load.
const PROGRESS_REPORTS: u64 = 200;

pub type Loader = Box<dyn FnOnce(&str, Progress) -> Result<Box<dyn Engine>, String> + Send>;

/// The thread, as seen from outside.
pub struct Device {
    loaded: oneshot::Receiver<()>,
    stopped: oneshot::Receiver<Halt>,
}

impl Device {
    /// Starts the thread, and gives its inbox.
    pub fn start(
        load: Loader,
        reports: mpsc::Sender<report::Kind>,
    ) -> (Self, mpsc::Sender<order::Kind>) {
        let (inbox, orders) = mpsc::channel(ORDERS);
        let ((has_loaded, loaded), (has_stopped, stopped)) =
            (oneshot::channel(), oneshot::channel());
        let thread = std::thread::Builder::new().name("device".into());
        let spawned = thread.spawn(move || {
            let Err(cause) = drive(load, has_loaded, Port { orders, reports });
            let _ = has_stopped.send(cause);
        });
        spawned.expect("a thread can be started");
        (Self { loaded, stopped }, inbox)
    }

    /// Waits for the thread to stop, and says why it did.
    pub async fn halted(&mut self) -> Halt {
        (&mut self.stopped).await.unwrap_or(Halt::Panicked)
    }

    /// Once the inbox is closed, waits until the device is let go. A load cannot be interrupted, so
    /// a thread that is still loading is left to end with the process.
    pub async fn stop(mut self) {
        if self.loaded.try_recv().is_ok() {
            self.halted().await;
        }
    }
}

fn drive(
    load: Loader,
    has_loaded: oneshot::Sender<()>,
    mut port: Port,
) -> Result<Infallible, Halt> {
    let order::Kind::LoadModel(model) = port.order()? else { return Err(Halt::OutOfTurn) };
    let last = AtomicU64::new(u64::MAX);
    let mut engine = load(&model, &|done, total| {
        let part = done / total.div_ceil(PROGRESS_REPORTS).max(1);
        if last.swap(part, Ordering::Relaxed) != part {
            // Progress that finds no room is made up for by the next report.
            let _ = port.reports.try_send(report::Kind::Loading(cluster::Progress { done, total }));
        }
    })
    .map_err(Halt::Load)?;
    let _ = has_loaded.send(());
    let profile = engine.profile();
    port.report(report::Kind::Loaded(profile.clone().into()))?;
    let limits = prepare(engine.as_mut(), &mut port)?;
    serve(engine.as_mut(), Scheduler::new(limits, &profile), port)
}

/// Answers orders until told to serve, and gives the limits that were reserved.
fn prepare(engine: &mut dyn Engine, port: &mut Port) -> Result<Limits, Halt> {
    let mut reserved = None;
    loop {
        let report = match (port.order()?, reserved) {
            (order::Kind::Measure(measure), None) => {
                let price = |limits: cluster::Limits| engine.workspace_bytes(&limits.into());
                let workspace_bytes = measure.candidates.into_iter().map(price).collect();
                report::Kind::Measured(Measured { workspace_bytes })
            }
            (order::Kind::Reserve(limits), None) => {
                let limits = reserved.insert(limits.into());
                engine.reserve(limits)?;
                let shapes = engine.warmup_shapes(limits).into_iter().map(Into::into).collect();
                report::Kind::Reserved(Reserved { shapes })
            }
            (order::Kind::WarmUp(shape), Some(_)) => {
                engine.warm_up(shape.into())?;
                report::Kind::Warmed(shape)
            }
            (order::Kind::Serve(_), Some(limits)) => return Ok(limits),
            _ => return Err(Halt::OutOfTurn),
        };
        port.report(report)?;
    }
}
