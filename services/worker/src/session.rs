//! One stream to one coordinator. Orders go to the device's thread, whose reports go straight into the
//! stream. Both queues end with it, so nothing of one session can reach the next.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use baton_proto::HEARTBEAT;
use baton_proto::v1::cluster::{Held, Limits, Nothing, Order, order, report};
use tokio::sync::mpsc;
use tokio::time::{MissedTickBehavior, interval};
use tonic::Streaming;

use crate::device::Queues;
use crate::dial::{Joined, explain};
use crate::mesh::Door;
use crate::transfer::{Puller, Stock};
use crate::watchdog::Pulse;
use crate::{Error, Settings, experts};

/// Orders that may wait for the device's thread. Beyond that they wait in the stream.
const ORDERS: usize = 1024;

pub struct Session {
    orders: Streaming<Order>,
    reports: mpsc::Sender<report::Kind>,
    inbox: mpsc::Sender<order::Kind>,
    puller: Puller,
    patience: Duration,
}

impl Session {
    /// Hands the device's thread its ends of the queues, and the first order.
    pub fn new(
        Joined { model, orders, reports }: Joined,
        stock: &Arc<Stock>,
        door: &Door,
        device: &Sender<Queues>,
        held: &mut Held,
    ) -> Result<Self, Error> {
        if let Some(held) = held.model.replace(model.clone()).filter(|it| it.source != model.source)
        {
            return Err(Error::OtherModel { wanted: model.source, held: held.source });
        }
        let ((inbox, queue), patience) =
            (mpsc::channel(ORDERS), Duration::from_millis(model.patience_ms));
        inbox.try_send(order::Kind::LoadModel(model)).expect("the queue is new");
        // A thread that takes no more queues has failed, and `Device::halted` says why.
        drop(device.send((queue, reports.clone())));
        let puller = Puller::new(stock.clone(), door.key, reports.clone(), inbox.downgrade());
        Ok(Self { orders, reports, inbox, puller, patience })
    }

    /// Runs until the stream ends, and says why it did. It is an error if the worker is dismissed.
    pub async fn run(
        &mut self,
        settings: &Settings,
        door: &Door,
        pulse: &Pulse,
        held: &mut Held,
    ) -> Result<String, Error> {
        let reports = self.reports.clone();
        let ask_to_leave = async {
            settings.drain.cancelled().await;
            drop(reports.send(report::Kind::Draining(Nothing {})).await);
            std::future::pending().await
        };
        tokio::select! {
            ended = self.relay(settings, door, held) => ended,
            never = ask_to_leave => never,
            never = beat(&reports, door) => match never {},
            never = experts::report(pulse.experts.subscribe(), &reports) => match never {},
        }
    }

    /// Epochs begin and end here, as the device's thread may be waiting for a peer, and transfers
    /// never reach that thread.
    async fn relay(
        &mut self,
        settings: &Settings,
        door: &Door,
        held: &mut Held,
    ) -> Result<String, Error> {
        loop {
            let order = match self.orders.message().await {
                Ok(Some(Order { kind: Some(order) })) => order,
                Ok(Some(_)) => return Err(Error::Refused("it sent an unknown order".into())),
                Ok(None) => return Ok("it has stopped leading".into()),
                Err(status) => return explain(status),
            };
            match &order {
                order::Kind::Abort(_) => {
                    door.end("the coordinator ended the epoch");
                    continue;
                }
                &order::Kind::Routable(routable) => {
                    settings.health.send_modify(|health| health.routable = routable);
                    continue;
                }
                order::Kind::Connect(connect) => {
                    door.begin(connect.epoch, settings.rank, &connect.addresses, self.patience);
                }
                &order::Kind::Reserve(limits) => held.reserved = Some(limits),
                _ => {}
            }
            if let Some(order) = self.puller.take(order).await {
                drop(self.inbox.send(order).await);
            }
        }
    }

    /// Returns once no pull of this session can write.
    pub async fn close(mut self) {
        drop((self.orders, self.reports, self.inbox));
        self.puller.take(order::Kind::Reserve(Limits::default())).await;
    }

    /// Sends a last report, and waits until the coordinator has heard it.
    pub async fn end_with(mut self, report: report::Kind) {
        if self.reports.send(report).await.is_ok() {
            while let Ok(Some(_)) = self.orders.message().await {}
        }
    }
}

/// Sends heartbeats, and the news that the group has stalled.
async fn beat(reports: &mpsc::Sender<report::Kind>, door: &Door) -> Infallible {
    let mut ticks = interval(HEARTBEAT);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut stalls = door.stalls.subscribe();
    loop {
        tokio::select! {
            Ok(()) = stalls.changed() => {
                let reason = stalls.borrow_and_update().clone();
                drop(reports.send(report::Kind::Stalled(reason)).await);
            }
            // If there is no room, other reports are on their way.
            _ = ticks.tick() => drop(reports.try_send(report::Kind::Heartbeat(Nothing {}))),
        }
    }
}
