//! Finding the coordinator that leads. The address may be that of any coordinator, or of a proxy for
//! several: a standby names the leader, which is then called directly.

use std::time::{Duration, Instant};

use baton_proto::v1::cluster::coordinator_client::CoordinatorClient;
use baton_proto::v1::cluster::{Hello, LoadModel, Order, Report, order, report};
use baton_proto::{LEADER_KEY, MAX_CLUSTER_MESSAGE, SECRET_KEY, TERM_KEY};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tonic::metadata::MetadataValue;
use tonic::transport::Endpoint;
use tonic::{Code, Status, Streaming};

use crate::link::{self, FIRST_RETRY};
use crate::{Error, Settings};

/// Reports that may wait to be sent. Beyond that, steps are merged into one report.
const REPORTS: usize = 64;
const LAST_RETRY: Duration = Duration::from_millis(250);
/// How often a quiet coordinator is pinged, and how long it has to answer that. Together they are
/// within a Lease's duration.
const PING: Duration = Duration::from_secs(1);
const PONG: Duration = Duration::from_secs(3);
/// How long it has to answer a call. A proxy may still list a coordinator that has vanished, so at
/// first it is quicker to call again than to wait.
const HASTE: Duration = Duration::from_millis(500);
const PATIENCE: Duration = Duration::from_secs(10);

/// A stream on which a coordinator has taken this worker.
pub struct Joined {
    pub model: LoadModel,
    pub orders: Streaming<Order>,
    pub reports: mpsc::Sender<report::Kind>,
}

pub struct Dialler<'a> {
    settings: &'a Settings,
    endpoint: Endpoint,
    /// The latest under which it has served.
    term: u64,
}

impl<'a> Dialler<'a> {
    pub fn new(settings: &'a Settings) -> Result<Self, Error> {
        let endpoint = endpoint(&settings.coordinator, settings);
        let endpoint = endpoint.ok_or_else(|| Error::Address(settings.coordinator.clone()))?;
        Ok(Self { settings, endpoint, term: 0 })
    }

    /// Tries until a coordinator takes the worker, or refuses it for good.
    pub async fn join(&mut self, hello: Hello) -> Result<Joined, Error> {
        let (began, mut pause, mut told) = (Instant::now(), FIRST_RETRY, Vec::new());
        loop {
            let patience = match (self.settings.supervised, began.elapsed() < PATIENCE) {
                (true, _) => Duration::MAX,
                (false, true) => HASTE,
                (false, false) => PATIENCE,
            };
            let mut answer = self.call(self.endpoint.clone(), &hello, patience).await;
            let named = answer.as_ref().err().and_then(|status| status.metadata().get(LEADER_KEY));
            if let Some(leader) = named.and_then(|it| endpoint(it.to_str().ok()?, self.settings)) {
                answer = self.call(leader, &hello, patience).await;
            }
            let cause = match answer {
                Ok(joined) => return Ok(joined),
                Err(status) => explain(status)?,
            };
            if !told.contains(&cause) {
                let address = &self.settings.coordinator;
                tracing::warn!("waiting for the coordinator at {address}: {cause}");
                told.push(cause);
            }
            sleep(pause).await;
            pause = LAST_RETRY.min(pause * 2);
        }
    }

    async fn call(
        &mut self,
        endpoint: Endpoint,
        hello: &Hello,
        patience: Duration,
    ) -> Result<Joined, Status> {
        let (reports, outbox) = mpsc::channel(REPORTS);
        let hello = tokio_stream::once(report::Kind::Hello(hello.clone()));
        let all = hello.chain(ReceiverStream::new(outbox));
        let mut request = tonic::Request::new(all.map(|kind| Report { kind: Some(kind) }));
        request.metadata_mut().insert(TERM_KEY, self.term.into());
        if let Some(secret) = &self.settings.secret {
            let secret = MetadataValue::from_bytes(secret.as_bytes());
            request.metadata_mut().insert_bin(SECRET_KEY, secret);
        }
        let client = CoordinatorClient::new(endpoint.connect_lazy());
        let mut client = client.max_decoding_message_size(MAX_CLUSTER_MESSAGE);
        let reply = timeout(patience, client.join(request)).await;
        let reply = reply.map_err(|_| Status::unavailable("it does not answer"))??;
        let term = reply.metadata().get(TERM_KEY).and_then(|it| it.to_str().ok()?.parse().ok());
        let mut orders = reply.into_inner();
        let Some(Order { kind: Some(order::Kind::LoadModel(model)) }) = orders.message().await?
        else {
            return Err(Status::unavailable("it no longer leads"));
        };
        self.term = self.term.max(term.unwrap_or(0));
        Ok(Joined { model, orders, reports })
    }
}

fn endpoint(address: &str, settings: &Settings) -> Option<Endpoint> {
    let endpoint = Endpoint::from_shared(format!("http://{address}")).ok();
    let endpoint = endpoint.filter(|endpoint| endpoint.uri().port().is_some())?.tcp_nodelay(true);
    Some(match settings.supervised {
        true => endpoint,
        false => endpoint
            .connect_timeout(PATIENCE)
            .http2_keep_alive_interval(PING)
            .keep_alive_timeout(PONG),
    })
}

/// Why a call ended, or an error if another would end the same way.
pub fn explain(status: Status) -> Result<String, Error> {
    match status.code() {
        Code::Unauthenticated | Code::FailedPrecondition => {
            Err(Error::Refused(status.message().into()))
        }
        Code::Unimplemented => Err(Error::Refused("that port is not the one for workers".into())),
        _ => Ok(link::explain(status)),
    }
}
