//! The worker's one stream to the coordinator. Orders go to the device's thread, whose reports go
//! straight into the stream. The worker lives no longer than the stream.

use std::sync::Arc;
use std::time::Duration;

use baton_proto::v1::cluster::coordinator_client::CoordinatorClient;
use baton_proto::v1::cluster::{Hello, Order, Report, order, report};
use baton_proto::{CLUSTER_PROTOCOL, MAX_CLUSTER_MESSAGE, SECRET_KEY};
use tokio::sync::mpsc;
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tonic::metadata::MetadataValue;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status, Streaming};

use crate::device::{Device, Loader};
use crate::mesh::Door;
use crate::port::Halt;
use crate::transfer::{self, Puller, Stock};
use crate::watchdog::{self, Pulse};
use crate::{Error, Settings};

/// Reports that may wait to be sent. Beyond that, steps are merged into one report.
const REPORTS: usize = 64;
pub const FIRST_RETRY: Duration = Duration::from_millis(10);
pub const LAST_RETRY: Duration = Duration::from_secs(1);
/// How often a quiet coordinator is pinged, which finds one whose host has vanished.
const PING: Duration = Duration::from_secs(5);
/// How long it has to answer a ping or a call.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long a worker that stops waits for the coordinator to hear why, or for its device.
const FAREWELL: Duration = Duration::from_secs(5);

pub async fn run(settings: Settings, load: Loader) -> Error {
    let (reports, outbox) = mpsc::channel(REPORTS);
    let (rank, at) = (settings.rank, &settings.advertise);
    let stock = Arc::new(Stock::new(settings.role, rank));
    let (door, callers) = match Door::open(at, settings.secret.as_deref(), stock.incarnation).await
    {
        Ok(opened) => opened,
        Err(error) => return Error::Advertise(at.clone(), error.to_string()),
    };
    let mut orders = match join(settings, &door, outbox).await {
        Ok(orders) => orders,
        Err(error) => return error,
    };
    let pulse = Arc::new(Pulse::default());
    let (mut device, inbox) =
        Device::start(load, stock.clone(), door.current(), reports.clone(), pulse.clone());
    let _lending = transfer::lend(stock.clone(), callers);
    let puller = Puller::new(stock, door.key, reports.clone(), inbox.downgrade());
    let halted = async {
        tokio::select! {
            halt = device.halted() => halt,
            stuck = watchdog::watch(pulse, &door, &reports) => stuck,
        }
    };
    tokio::select! {
        biased;
        error = relay(&mut orders, inbox, puller, &door, rank) => {
            drop(door);
            // A device that is stuck is let go when the process ends.
            let _ = tokio::time::timeout(FAREWELL, device.stop()).await;
            error
        }
        halt = halted => {
            drop(door);
            if let Halt::Closed = halt {
                return Error::CoordinatorLost("it closed the stream".into());
            }
            let reason = halt.to_string();
            let farewell = async {
                if reports.send(report::Kind::Failed(reason.clone())).await.is_ok() {
                    while let Ok(Some(_)) = orders.message().await {}
                }
            };
            // The cause is returned whether or not the coordinator heard it.
            let _ = tokio::time::timeout(FAREWELL, farewell).await;
            Error::Failed(reason)
        }
    }
}

async fn join(
    settings: Settings,
    door: &Door,
    outbox: mpsc::Receiver<report::Kind>,
) -> Result<Streaming<Order>, Error> {
    let Settings { coordinator, role, group, rank, secret, supervised, .. } = settings;
    let (pid, address) = (std::process::id(), door.address.to_string());
    let hello =
        Hello { protocol: CLUSTER_PROTOCOL, role: role.to_string(), group, rank, pid, address };
    let reports = tokio_stream::once(report::Kind::Hello(hello)).chain(ReceiverStream::new(outbox));
    let mut request = tonic::Request::new(reports.map(|kind| Report { kind: Some(kind) }));
    if let Some(secret) = secret {
        request.metadata_mut().insert_bin(SECRET_KEY, MetadataValue::from_bytes(secret.as_bytes()));
    }
    let client = CoordinatorClient::new(connect(&coordinator, supervised).await?);
    let response = client.max_decoding_message_size(MAX_CLUSTER_MESSAGE).join(request).await;
    Ok(response.map_err(explain)?.into_inner())
}

/// Tries until the coordinator is up.
async fn connect(address: &str, supervised: bool) -> Result<Channel, Error> {
    let endpoint = Endpoint::from_shared(format!("http://{address}")).ok();
    let endpoint = endpoint.filter(|endpoint| endpoint.uri().port().is_some());
    let endpoint = endpoint.ok_or_else(|| Error::Address(address.into()))?;
    let mut endpoint = endpoint.tcp_nodelay(true).connect_timeout(PATIENCE);
    if !supervised {
        endpoint = endpoint.http2_keep_alive_interval(PING).keep_alive_timeout(PATIENCE);
    }
    let mut pause = FIRST_RETRY;
    loop {
        match endpoint.connect().await {
            Ok(channel) => return Ok(channel),
            Err(error) if pause == FIRST_RETRY => {
                tracing::warn!("waiting for the coordinator at {address}: {}", root_cause(&error));
            }
            Err(_) => {}
        }
        tokio::time::sleep(pause).await;
        pause = LAST_RETRY.min(pause * 2);
    }
}

/// Passes orders on until the stream ends, and says why it did. Epochs begin and end here, as the
/// device's thread may be waiting for a peer, and transfers never reach that thread.
async fn relay(
    orders: &mut Streaming<Order>,
    inbox: mpsc::Sender<order::Kind>,
    mut puller: Puller,
    door: &Door,
    rank: u32,
) -> Error {
    loop {
        match orders.message().await {
            Ok(Some(Order { kind: Some(order::Kind::Abort(_)) })) => {
                door.end("the coordinator ended the epoch");
            }
            Ok(Some(Order { kind: Some(order) })) => {
                let Some(order) = puller.take(order).await else { continue };
                if let order::Kind::Connect(connect) = &order {
                    door.begin(connect.epoch, rank, &connect.addresses);
                }
                // A thread that takes no more orders has failed, and `Device::halted` says why.
                drop(inbox.send(order).await);
            }
            Ok(Some(_)) => return Error::CoordinatorLost("it sent an unknown order".into()),
            Ok(None) => return Error::CoordinatorLost("it has shut down".into()),
            Err(status) => return explain(status),
        }
    }
}

fn explain(status: Status) -> Error {
    match status.code() {
        Code::Unauthenticated | Code::FailedPrecondition => Error::Refused(status.message().into()),
        Code::Unimplemented => Error::Refused("that port is not the one for workers".into()),
        _ => Error::CoordinatorLost(root_cause(&status)),
    }
}

pub fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
