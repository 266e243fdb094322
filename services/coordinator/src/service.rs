//! The port that workers join. The secret is checked before any message is parsed, and a worker
//! that goes silent is reported as failed.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use baton_proto::v1::cluster::coordinator_server::{Coordinator, CoordinatorServer};
use baton_proto::v1::cluster::{Order, Report, report};
use baton_proto::{HEARTBEAT, MAX_CLUSTER_MESSAGE, SECRET_KEY};
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::time::{MissedTickBehavior, interval};
use tokio_stream::wrappers::ReceiverStream;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::{Server, TcpIncoming};
use tonic::{Request, Response, Status, Streaming};

use crate::actor::{Command, Orders};
use crate::cluster::WorkerId;

/// Orders that may wait for a worker. It is owed only a few for each row.
const ORDERS: usize = 1 << 17;

pub async fn serve(
    listener: TcpListener,
    secret: Option<String>,
    patience: Duration,
    mailbox: mpsc::Sender<Command>,
) {
    let door = Door { mailbox, patience, joined: AtomicU32::new(0) };
    let service = CoordinatorServer::new(door).max_decoding_message_size(MAX_CLUSTER_MESSAGE);
    let service = InterceptedService::new(service, move |request| match &secret {
        Some(secret) => check(secret, request),
        None => Ok(request),
    });
    let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
    if let Err(error) = Server::builder().serve_with_incoming(service, incoming).await {
        tracing::error!("the port for workers has closed: {error}");
    }
}

fn check(secret: &str, request: Request<()>) -> Result<Request<()>, Status> {
    let given = request.metadata().get_bin(SECRET_KEY).and_then(|value| value.to_bytes().ok());
    match given {
        Some(given) if given.ct_eq(secret.as_bytes()).into() => Ok(request),
        Some(_) => Err(Status::unauthenticated("the secret is wrong")),
        None => Err(Status::unauthenticated("a secret is needed")),
    }
}

struct Door {
    mailbox: mpsc::Sender<Command>,
    patience: Duration,
    joined: AtomicU32,
}

#[tonic::async_trait]
impl Coordinator for Door {
    type JoinStream = ReceiverStream<Result<Order, Status>>;

    async fn join(
        &self,
        reports: Request<Streaming<Report>>,
    ) -> Result<Response<Self::JoinStream>, Status> {
        let id = WorkerId(self.joined.fetch_add(1, Ordering::Relaxed));
        let (orders, stream) = mpsc::channel(ORDERS);
        tokio::spawn(relay(id, reports.into_inner(), orders, self.patience, self.mailbox.clone()));
        Ok(Response::new(ReceiverStream::new(stream)))
    }
}

/// Passes one worker's reports to the actor, until either of them is gone.
async fn relay(
    id: WorkerId,
    mut reports: Streaming<Report>,
    orders: Orders,
    patience: Duration,
    mailbox: mpsc::Sender<Command>,
) -> Option<()> {
    let report::Kind::Hello(hello) = reports.message().await.ok()??.kind? else { return None };
    mailbox.send(Command::Join(id, hello, orders)).await.ok()?;
    // Silence is counted in ticks, so that time for which this process stood still is not held
    // against a worker.
    let (mut ticks, mut silence) = (interval(HEARTBEAT), Duration::ZERO);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    while silence <= patience {
        tokio::select! {
            biased;
            message = reports.message() => {
                silence = Duration::ZERO;
                match message.ok().flatten().and_then(|report| report.kind) {
                    Some(report::Kind::Heartbeat(_)) => {}
                    Some(report) => mailbox.send(Command::Report(id, report)).await.ok()?,
                    None => return mailbox.send(Command::Leave(id)).await.ok(),
                }
            }
            _ = ticks.tick() => silence += HEARTBEAT,
        }
    }
    let reason = format!("it was silent for {patience:?} (--worker-timeout)");
    mailbox.send(Command::Report(id, report::Kind::Failed(reason))).await.ok()
}
