//! The device thread's ends of its two queues. Their closing means that the coordinator is gone.

use std::sync::Arc;
use std::time::Duration;

use baton_proto::v1::cluster::{order, report};
use futures::future::OptionFuture;
use tokio::sync::Notify;
use tokio::sync::mpsc::{self, error::TryRecvError};

use crate::watchdog::Pulse;

/// Why the thread stops.
#[derive(Debug, thiserror::Error)]
pub enum Halt {
    #[error("{0}")]
    Load(String),
    #[error(transparent)]
    Engine(#[from] baton_model::Error),
    #[error("the coordinator sent an order out of turn")]
    OutOfTurn,
    #[error("the coordinator is gone")]
    Closed,
    #[error("the device's thread panicked")]
    Panicked,
    #[error("a step made no progress for {0:?} (--worker-timeout)")]
    Stuck(Duration),
}

pub struct Port {
    pub orders: mpsc::Receiver<order::Kind>,
    pub reports: mpsc::Sender<report::Kind>,
    pub pulse: Arc<Pulse>,
}

impl Port {
    /// Sleeps until there is an order.
    pub fn order(&mut self) -> Result<order::Kind, Halt> {
        self.orders.blocking_recv().ok_or(Halt::Closed)
    }

    /// Sleeps until there is an order, or a bell rings, or there is `room` if that is wanted.
    pub fn sleep(
        &mut self,
        room: bool,
        bells: [Option<&Notify>; 2],
    ) -> Result<Option<order::Kind>, Halt> {
        futures::executor::block_on(async {
            tokio::select! {
                biased;
                order = self.orders.recv() => order.map(Some).ok_or(Halt::Closed),
                Some(()) = OptionFuture::from(bells[0].map(Notify::notified)) => Ok(None),
                Some(()) = OptionFuture::from(bells[1].map(Notify::notified)) => Ok(None),
                permit = self.reports.reserve(), if room => {
                    permit.map(|_| None).or(Err(Halt::Closed))
                }
            }
        })
    }

    /// An order that has already come.
    pub fn try_order(&mut self) -> Result<Option<order::Kind>, Halt> {
        match self.orders.try_recv() {
            Ok(order) => Ok(Some(order)),
            Err(TryRecvError::Empty) => Ok(None),
            Err(TryRecvError::Disconnected) => Err(Halt::Closed),
        }
    }

    /// Sends a report, waiting for room.
    pub fn report(&self, report: report::Kind) -> Result<(), Halt> {
        self.reports.blocking_send(report).map_err(|_| Halt::Closed)
    }

    /// Whether a report could be sent without waiting.
    pub fn has_room(&self) -> bool {
        self.reports.capacity() > 0
    }
}
