//! The port that workers and standbys call. The secret is checked before any message is parsed, only
//! a leader takes callers, and a worker that goes silent is reported as failed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use baton_proto::v1::cluster::coordinator_server::{Coordinator, CoordinatorServer};
use baton_proto::v1::cluster::{News, Order, Report, order, report};
use baton_proto::{HEARTBEAT, LEADER_KEY, MAX_CLUSTER_MESSAGE, SECRET_KEY, TERM_KEY};
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, watch};
use tokio::time::{MissedTickBehavior, interval};
use tokio_stream::wrappers::ReceiverStream;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::{Server, TcpIncoming};
use tonic::{Request, Response, Status, Streaming};

use crate::actor::{Command, ORDERS, Orders};
use crate::cluster::WorkerId;
use crate::{Handle, Office, Settings, errands};

/// How often a quiet caller is pinged, which finds a standby whose host has vanished.
const PING: Duration = Duration::from_secs(5);

type Answer<T> = Result<Response<ReceiverStream<Result<T, Status>>>, Status>;

pub struct Door {
    settings: Settings,
    cluster: Handle,
    office: watch::Receiver<Office>,
    standbys: Arc<()>,
    joined: AtomicU32,
}

impl Door {
    pub fn new(
        settings: Settings,
        cluster: Handle,
        office: watch::Receiver<Office>,
        standbys: Arc<()>,
    ) -> Self {
        Self { settings, cluster, office, standbys, joined: AtomicU32::new(0) }
    }

    pub async fn serve(self, listener: TcpListener) {
        let (secret, patience) = (self.settings.secret.clone(), self.settings.worker_timeout);
        let service = CoordinatorServer::new(self).max_decoding_message_size(MAX_CLUSTER_MESSAGE);
        let service = InterceptedService::new(service, move |request| match &secret {
            Some(secret) => check(secret, request),
            None => Ok(request),
        });
        let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
        // Later than a worker's silence is judged, which gives the better reason.
        let server = Server::builder()
            .http2_keepalive_interval(Some(PING))
            .http2_keepalive_timeout(Some(PING + patience.min(Duration::from_hours(24))));
        if let Err(error) = server.serve_with_incoming(service, incoming).await {
            tracing::error!("the port for workers has closed: {error}");
        }
    }

    /// Its term, and what tells when that is over. A standby names the leader instead, if it hears it.
    fn term(&self) -> Result<(u64, watch::Receiver<Office>), Status> {
        let mut office = self.office.clone();
        let leader = match office.borrow_and_update().clone() {
            Office::Leader { term } => Ok(term),
            Office::Standby { leader } => {
                Err(leader.filter(|_| self.cluster.status().borrow().coordinator.follows))
            }
        };
        leader.map(|term| (term, office)).map_err(|leader| {
            let mut refusal = Status::unavailable("it does not lead");
            if let Some(leader) = leader.and_then(|leader| leader.parse().ok()) {
                refusal.metadata_mut().insert(LEADER_KEY, leader);
            }
            refusal
        })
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

#[tonic::async_trait]
impl Coordinator for Door {
    type JoinStream = ReceiverStream<Result<Order, Status>>;
    type FollowStream = ReceiverStream<Result<News, Status>>;

    async fn join(&self, reports: Request<Streaming<Report>>) -> Answer<Order> {
        let (term, _) = self.term()?;
        let seen = reports.metadata().get(TERM_KEY).and_then(|it| it.to_str().ok()?.parse().ok());
        if term != 0 && seen > Some(term) {
            return Err(Status::unavailable("a later leader has taken its place"));
        }
        let id = WorkerId(self.joined.fetch_add(1, Ordering::Relaxed));
        let (orders, stream) = mpsc::channel(ORDERS);
        let (settings, cluster) = (self.settings.clone(), self.cluster.clone());
        tokio::spawn(relay(id, reports.into_inner(), orders, settings, cluster));
        let mut reply = Response::new(ReceiverStream::new(stream));
        reply.metadata_mut().insert(TERM_KEY, term.into());
        Ok(reply)
    }

    async fn follow(&self, orders: Request<Streaming<Order>>) -> Answer<News> {
        let (_, mut office) = self.term()?;
        let ((news, stream), standby) = (mpsc::channel(1), self.standbys.clone());
        let (cluster, source) = (self.cluster.clone(), self.settings.source.clone());
        tokio::spawn(async move {
            let _standby = standby;
            tokio::select! {
                biased;
                _ = office.changed() => {}
                _ = errands::run(orders.into_inner(), news, cluster, source) => {}
            }
        });
        Ok(Response::new(ReceiverStream::new(stream)))
    }
}

/// Passes one worker's reports to the actor, until either of them is gone.
async fn relay(
    id: WorkerId,
    mut reports: Streaming<Report>,
    orders: Orders,
    Settings { worker_timeout: patience, rollout, .. }: Settings,
    cluster: Handle,
) -> Option<()> {
    let report::Kind::Hello(hello) = reports.message().await.ok()??.kind? else { return None };
    if hello.held.is_none() && hello.rollout != rollout {
        let why = format!("its --rollout is `{rollout}`, and this worker's `{}`", hello.rollout);
        return orders.try_send(Err(Status::unavailable(why))).ok();
    }
    let (mailbox, status, replies) = (&cluster.mailbox, cluster.status(), orders.downgrade());
    mailbox.send(Command::Join(id, hello, orders)).await.ok()?;
    let mut told = false;
    let mut tell_if_routable = || {
        let routable = status.borrow().workers.iter().any(|it| it.id == id.0 && it.routable);
        let order = Order { kind: Some(order::Kind::Routable(routable)) };
        if routable != told && replies.upgrade().is_some_and(|to| to.try_send(Ok(order)).is_ok()) {
            told = routable;
        }
    };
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
                    Some(report::Kind::Heartbeat(_)) => tell_if_routable(),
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
