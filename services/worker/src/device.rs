//! The one thread that owns the engine. It loads the model, and then obeys one coordinator after
//! another.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};

use baton_model::{Engine, Parallelism, Shard};
use baton_proto::v1::cluster::{self, LoadModel, order, report};
use tokio::sync::{mpsc, oneshot, watch};

use crate::mesh::Mesh;
use crate::orders::Outfit;
use crate::port::{Halt, Port};
use crate::transfer::Stock;
use crate::watchdog::Pulse;
use crate::{Health, Progress};

/// Reports of progress in a whole load.
const PROGRESS_REPORTS: u64 = 200;

pub type Loader = Box<dyn FnOnce(&str, Shard, Progress) -> Result<Box<dyn Engine>, String> + Send>;

/// The thread's ends of a session's queues. The first order is `load_model`.
pub type Queues = (mpsc::Receiver<order::Kind>, mpsc::Sender<report::Kind>);

/// The thread, as seen from outside.
pub struct Device {
    stopped: oneshot::Receiver<Halt>,
}

impl Device {
    /// Starts the thread, which runs until it fails or can be sent no more queues.
    pub fn start(
        load: Loader,
        stock: Arc<Stock>,
        mesh: watch::Receiver<Option<Arc<Mesh>>>,
        pulse: Arc<Pulse>,
    ) -> (Self, Sender<Queues>) {
        let ((queues, sessions), (has_stopped, stopped)) = (channel(), oneshot::channel());
        let thread = std::thread::Builder::new().name("device".into());
        let spawned = thread.spawn(move || {
            let Err(cause) = drive(load, stock, mesh, &sessions, &pulse);
            let _ = has_stopped.send(cause);
        });
        spawned.expect("a thread can be started");
        (Self { stopped }, queues)
    }

    /// Waits for the thread to stop, and says why it did.
    pub async fn halted(&mut self) -> Halt {
        (&mut self.stopped).await.unwrap_or(Halt::Panicked)
    }

    /// Once its queues are closed, waits until the device is let go. A load cannot be interrupted, so
    /// a thread that is still loading is left to end with the process.
    pub async fn stop(mut self, health: &watch::Sender<Health>) {
        if health.borrow().loaded {
            self.halted().await;
        }
    }
}

fn drive(
    load: Loader,
    stock: Arc<Stock>,
    mesh: watch::Receiver<Option<Arc<Mesh>>>,
    sessions: &Receiver<Queues>,
    pulse: &Arc<Pulse>,
) -> Result<Infallible, Halt> {
    let next_session = || {
        let (orders, reports) = sessions.recv().or(Err(Halt::Closed))?;
        let mut port = Port { orders, reports, pulse: pulse.clone() };
        let order::Kind::LoadModel(model) = port.order()? else { return Err(Halt::OutOfTurn) };
        pulse.patience_ms.store(model.patience_ms, Ordering::Relaxed);
        Ok((port, model))
    };
    let (mut port, LoadModel { source, ranks, tensor_parallel, .. }) = next_session()?;
    let parallelism = if tensor_parallel { Parallelism::Tensor } else { Parallelism::Data };
    let last = AtomicU64::new(u64::MAX);
    let engine = load(&source, Shard { rank: stock.rank, ranks, parallelism }, &|done, total| {
        let part = done / total.div_ceil(PROGRESS_REPORTS).max(1);
        if last.swap(part, Ordering::Relaxed) != part {
            // Progress that finds no room is made up for by the next report.
            let _ = port.reports.try_send(report::Kind::Loading(cluster::Progress { done, total }));
        }
    })
    .map_err(Halt::Load)?;
    pulse.on_host.store(engine.profile().depth == 1, Ordering::Relaxed);
    pulse.health.send_modify(|health| health.loaded = true);
    let mut outfit = Outfit::new(engine, parallelism, mesh, stock);
    loop {
        outfit.obey_all(port)?;
        (port, _) = next_session()?;
    }
}
