//! A gateway and a coordinator on loopback, and a worker that a test speaks for.

use std::net::SocketAddr;
use std::time::Duration;

use baton_coordinator::{Coordinator, Settings};
use baton_proto::v1::cluster::coordinator_client::CoordinatorClient;
use baton_proto::v1::cluster::{
    self, Ending, Order, Report, Submit, answer, order, output, report,
};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Streaming;

use super::checkpoint;

pub const CONTEXT: u32 = 4096;

pub struct Rig {
    pub http: SocketAddr,
    pub grpc: SocketAddr,
    internal: SocketAddr,
    pub coordinator: Coordinator,
    _gateway: JoinSet<Result<(), crate::StartError>>,
}

/// Runs one request at a time, and sends no heartbeat.
pub struct Worker {
    reports: mpsc::UnboundedSender<Report>,
    orders: Streaming<Order>,
}

async fn listen() -> (SocketAddr, TcpListener) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    (listener.local_addr().unwrap(), listener)
}

impl Rig {
    /// Not ready until a worker joins.
    pub async fn start() -> Self {
        let (internal, http, grpc) = (listen().await, listen().await, listen().await);
        let settings = Settings { queue: 1, worker_timeout: Duration::MAX, ..Settings::default() };
        let coordinator = Coordinator::start(settings, internal.1).unwrap();
        let mut gateway = JoinSet::new();
        gateway.spawn(crate::serve(checkpoint::model(), coordinator.handle(), http.1, grpc.1));
        Self { http: http.0, grpc: grpc.0, internal: internal.0, coordinator, _gateway: gateway }
    }

    pub async fn join(&self) -> Worker {
        let (reports, outbox) = mpsc::unbounded_channel();
        let hello = cluster::Hello {
            protocol: baton_proto::CLUSTER_PROTOCOL,
            role: "both".into(),
            ..Default::default()
        };
        reports.send(Report { kind: Some(report::Kind::Hello(hello)) }).unwrap();
        let mut client =
            CoordinatorClient::connect(format!("http://{}", self.internal)).await.unwrap();
        let orders = client.join(UnboundedReceiverStream::new(outbox)).await.unwrap().into_inner();
        let mut worker = Worker { reports, orders };
        let limits = cluster::Limits {
            rows: 1,
            pages: CONTEXT,
            context: CONTEXT,
            step_tokens: 64,
            step_reads: 64,
            snapshots: 0,
        };
        loop {
            let answer = match worker.order().await {
                order::Kind::LoadModel(_) => answer::Kind::Loaded(String::new()),
                order::Kind::Describe(_) => answer::Kind::Profile(cluster::Profile {
                    page_tokens: 16,
                    page_bytes: 1,
                    memory: 1 << 20,
                    preferred: Some(limits),
                    ..Default::default()
                }),
                order::Kind::Measure(measure) => answer::Kind::Measured(cluster::Measured {
                    workspace_bytes: vec![0; measure.candidates.len()],
                }),
                order::Kind::Reserve(_) => answer::Kind::Reserved(cluster::Reserved::default()),
                order::Kind::Tune(_) => answer::Kind::Tactics(Vec::new()),
                order::Kind::Serve(_) => break,
                _ => answer::Kind::Done(cluster::Nothing {}),
            };
            worker.report(report::Kind::Answer(cluster::Answer { kind: Some(answer) }));
        }
        self.coordinator.handle().serving().wait_for(Option::is_some).await.unwrap();
        worker
    }
}

impl Worker {
    fn report(&self, kind: report::Kind) {
        self.reports.send(Report { kind: Some(kind) }).unwrap();
    }

    fn step(&self, request: u64, outputs: impl IntoIterator<Item = output::Kind>) {
        let outputs = outputs.into_iter().map(|kind| cluster::Output { request, kind: Some(kind) });
        self.report(report::Kind::Stepped(cluster::Stepped {
            outputs: outputs.collect(),
            ..Default::default()
        }));
    }

    async fn order(&mut self) -> order::Kind {
        self.orders.message().await.unwrap().unwrap().kind.unwrap()
    }

    /// Starts the next request, with one token cached, and scores its prompt if it asks.
    pub async fn accept(&mut self) -> Submit {
        let order::Kind::Submit(job) = self.order().await else { panic!("expected a request") };
        let scored = job.prompt[1..].iter().filter(|_| job.prompt_logprobs.is_some());
        let scores = scored.map(|&token| output::Kind::Score(picked(token, job.prompt_logprobs)));
        self.step(job.id, [output::Kind::Started(1)].into_iter().chain(scores));
        job
    }

    pub fn generate(&self, job: &Submit, tokens: &[u32]) {
        self.step(
            job.id,
            tokens.iter().map(|&token| output::Kind::Token(picked(token, job.logprobs))),
        );
    }

    /// Answers the next request with `tokens`, up to its length limit.
    pub async fn answer(&mut self, tokens: &[u32]) -> Submit {
        let job = self.accept().await;
        self.generate(&job, tokens);
        self.step(job.id, [output::Kind::Ended(Ending::Length.into())]);
        job
    }

    pub fn fail(&self, job: &Submit) {
        self.step(job.id, [output::Kind::Refused("out of luck".into())]);
    }

    pub async fn expect_cancel(&mut self, job: &Submit) {
        assert_eq!(self.order().await, order::Kind::Cancel(job.id));
        self.step(job.id, [output::Kind::Ended(Ending::Cancelled.into())]);
    }
}

/// Every token scores -2, and the one alternative that may be asked for is `!` at -0.5.
fn picked(token: u32, alternatives: Option<u32>) -> cluster::Picked {
    let count = alternatives.unwrap_or(0) as usize;
    let (top_tokens, top_logprobs) = (vec![b'!'.into(); count], vec![-0.5; count]);
    cluster::Picked { token, logprob: alternatives.map(|_| -2.0), top_tokens, top_logprobs }
}
