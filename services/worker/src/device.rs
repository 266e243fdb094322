//! The one thread that owns the engine. It loads the model, and then obeys the coordinator until
//! its inbox closes.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use baton_model::{Engine, Parallelism, Shard};
use baton_proto::v1::cluster::{self, LoadModel, order, report};
use tokio::sync::{mpsc, oneshot, watch};

use crate::Progress;
use crate::mesh::Mesh;
use crate::orders::Session;
use crate::port::{Halt, Port};
use crate::transfer::Stock;
use crate::watchdog::Pulse;

/// Orders that may wait for the thread. Beyond that they wait in the stream.
const ORDERS: usize = 1024;

/// Reports of progress in a whole load.
const PROGRESS_REPORTS: u64 = 200;

pub type Loader = Box<dyn FnOnce(&str, Shard, Progress) -> Result<Box<dyn Engine>, String> + Send>;

/// The thread, as seen from outside.
pub struct Device {
    loaded: oneshot::Receiver<()>,
    stopped: oneshot::Receiver<Halt>,
}

impl Device {
    /// Starts the thread, and gives its inbox.
    pub fn start(
        load: Loader,
        stock: Arc<Stock>,
        mesh: watch::Receiver<Option<Arc<Mesh>>>,
        reports: mpsc::Sender<report::Kind>,
        pulse: Arc<Pulse>,
    ) -> (Self, mpsc::Sender<order::Kind>) {
        let (inbox, orders) = mpsc::channel(ORDERS);
        let ((has_loaded, loaded), (has_stopped, stopped)) =
            (oneshot::channel(), oneshot::channel());
        let thread = std::thread::Builder::new().name("device".into());
        let spawned = thread.spawn(move || {
            let Err(cause) = drive(load, stock, mesh, has_loaded, Port { orders, reports, pulse });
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
    stock: Arc<Stock>,
    mesh: watch::Receiver<Option<Arc<Mesh>>>,
    has_loaded: oneshot::Sender<()>,
    mut port: Port,
) -> Result<Infallible, Halt> {
    let order::Kind::LoadModel(model) = port.order()? else { return Err(Halt::OutOfTurn) };
    let LoadModel { source, ranks, tensor_parallel, patience_ms } = model;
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
    port.pulse.patience_ms.store(patience_ms, Ordering::Relaxed);
    port.pulse.on_host.store(engine.profile().depth == 1, Ordering::Relaxed);
    let _ = has_loaded.send(());
    Session::new(engine, port, parallelism, mesh, stock).run()
}
