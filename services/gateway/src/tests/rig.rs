//! A gateway and a coordinator on loopback, and a worker that a test speaks for.

use std::net::SocketAddr;
use std::time::Duration;

use baton_coordinator::{Coordinator, Settings};
use baton_proto::v1::cluster::{self, Ending, Submit, order, output};
use baton_tests::Puppet;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::checkpoint;
use crate::Model;

pub const CONTEXT: u32 = 4096;

pub struct Rig {
    pub http: SocketAddr,
    pub grpc: SocketAddr,
    internal: SocketAddr,
    pub coordinator: Coordinator,
    _gateway: JoinSet<Result<(), crate::StartError>>,
}

pub struct Worker(Puppet);

async fn listen() -> (SocketAddr, TcpListener) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    (listener.local_addr().unwrap(), listener)
}

impl Rig {
    /// Not ready until a worker joins.
    pub async fn start() -> Self {
        Self::serving(checkpoint::model()).await
    }

    pub async fn serving(model: Model) -> Self {
        let (internal, http, grpc) = (listen().await, listen().await, listen().await);
        let settings = Settings { queue: 1, worker_timeout: Duration::MAX, ..Settings::default() };
        let coordinator = Coordinator::start(settings, internal.1).unwrap();
        let mut gateway = JoinSet::new();
        let ports = crate::Ports::open(http.1, grpc.1);
        gateway.spawn(crate::serve(model, coordinator.handle(), ports));
        Self { http: http.0, grpc: grpc.0, internal: internal.0, coordinator, _gateway: gateway }
    }

    /// Adds a worker that runs one request at a time.
    pub async fn join(&self) -> Worker {
        self.join_with(1, CONTEXT).await
    }

    pub async fn join_with(&self, rows: u32, context: u32) -> Worker {
        let puppet = Puppet::join(&self.internal.to_string(), 0, rows, context).await;
        self.coordinator.handle().serving().wait_for(Option::is_some).await.unwrap();
        Worker(puppet)
    }
}

impl Worker {
    fn step(&self, request: u64, outputs: impl IntoIterator<Item = output::Kind>) {
        let outputs = outputs.into_iter().map(|kind| cluster::Output { request, kind: Some(kind) });
        self.0.step(outputs.collect());
    }

    /// Starts the next request, with one token cached, and scores its prompt if it asks.
    pub async fn accept(&mut self) -> Submit {
        let order::Kind::Submit(job) = self.0.order().await else { panic!("expected a request") };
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
        self.finish(&job, tokens);
        job
    }

    pub fn finish(&self, job: &Submit, tokens: &[u32]) {
        self.generate(job, tokens);
        self.step(job.id, [output::Kind::Ended(Ending::Length.into())]);
    }

    pub fn fail(&self, job: &Submit) {
        self.step(job.id, [output::Kind::Refused("out of luck".into())]);
    }

    pub async fn expect_cancel(&mut self, job: &Submit) {
        assert_eq!(self.0.order().await, order::Kind::Cancel(job.id));
        self.step(job.id, [output::Kind::Ended(Ending::Cancelled.into())]);
    }
}

/// Every token scores -2, and the one alternative that may be asked for is `!` at -0.5.
fn picked(token: u32, alternatives: Option<u32>) -> cluster::Picked {
    let count = alternatives.unwrap_or(0) as usize;
    let (top_tokens, top_logprobs) = (vec![b'!'.into(); count], vec![-0.5; count]);
    cluster::Picked { token, logprob: alternatives.map(|_| -2.0), top_tokens, top_logprobs }
}
