//! A worker with no model, which says whatever its owner tells it to.

use baton_proto::v1::cluster::coordinator_client::CoordinatorClient;
use baton_proto::v1::cluster::{self, Order, Output, Report, answer, order, report};
use baton_proto::{CLUSTER_PROTOCOL, MAX_CLUSTER_MESSAGE};
use tokio::sync::mpsc;
use tonic::Streaming;
use tonic::codegen::tokio_stream::wrappers::UnboundedReceiverStream;

/// A group of one that both prefills and generates. It sends no heartbeat.
pub struct Puppet {
    reports: mpsc::UnboundedSender<Report>,
    orders: Streaming<Order>,
}

impl Puppet {
    /// Joins the coordinator at `address`, and goes through warmup until it is told to serve.
    pub async fn join(address: &str, group: u32, rows: u32, context: u32) -> Self {
        let (reports, outbox) = mpsc::unbounded_channel();
        let (protocol, role) = (CLUSTER_PROTOCOL, "both".into());
        let hello = cluster::Hello { protocol, role, group, ..Default::default() };
        reports.send(Report { kind: Some(report::Kind::Hello(hello)) }).unwrap();
        let client = CoordinatorClient::connect(format!("http://{address}")).await.unwrap();
        let mut client = client.max_decoding_message_size(MAX_CLUSTER_MESSAGE);
        let orders = client.join(UnboundedReceiverStream::new(outbox)).await.unwrap().into_inner();
        let mut puppet = Self { reports, orders };
        let (pages, step_tokens, step_reads) = (context, rows.max(64), rows.max(64));
        let limits =
            cluster::Limits { rows, pages, context, step_tokens, step_reads, ..Default::default() };
        loop {
            let answer = match puppet.order().await {
                order::Kind::LoadModel(_) => answer::Kind::Loaded(String::new()),
                order::Kind::Describe(_) => answer::Kind::Profile(cluster::Profile {
                    page_tokens: 16,
                    page_bytes: 1,
                    memory: 1 << 30,
                    preferred: Some(limits),
                    ..Default::default()
                }),
                order::Kind::Measure(measure) => answer::Kind::Measured(cluster::Measured {
                    workspace_bytes: vec![0; measure.candidates.len()],
                }),
                order::Kind::Reserve(_) => answer::Kind::Reserved(cluster::Reserved::default()),
                order::Kind::Tune(_) => answer::Kind::Tactics(Vec::new()),
                order::Kind::Serve(_) => return puppet,
                _ => answer::Kind::Done(cluster::Nothing {}),
            };
            puppet.report(report::Kind::Answer(cluster::Answer { kind: Some(answer) }));
        }
    }

    /// The coordinator's next order.
    pub async fn order(&mut self) -> order::Kind {
        self.orders.message().await.unwrap().unwrap().kind.unwrap()
    }

    /// Reports a step.
    pub fn step(&self, outputs: Vec<Output>) {
        self.report(report::Kind::Stepped(cluster::Stepped { outputs, ..Default::default() }));
    }

    fn report(&self, kind: report::Kind) {
        self.reports.send(Report { kind: Some(kind) }).unwrap();
    }
}
