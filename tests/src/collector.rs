//! An OTLP collector on a loopback port of its own, which keeps what it is sent.

use std::sync::{Arc, Mutex};

use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{
    TraceService, TraceServiceServer,
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use opentelemetry_proto::tonic::trace::v1::ResourceSpans;
pub use opentelemetry_proto::tonic::trace::v1::Span;
use tokio::runtime::{Builder, Runtime};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};

/// Listens until it is dropped.
pub struct Collector {
    /// For `OTEL_EXPORTER_OTLP_ENDPOINT`.
    pub endpoint: String,
    kept: Kept,
    _runtime: Runtime,
}

impl Collector {
    /// Starts to listen.
    pub fn start() -> Self {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let port = runtime.block_on(async { TcpIncoming::bind(([127, 0, 0, 1], 0).into()) });
        let (port, kept) = (port.unwrap(), Kept::default());
        let endpoint = format!("http://{}", port.local_addr().unwrap());
        let server = Server::builder().add_service(TraceServiceServer::new(kept.clone()));
        runtime.spawn(server.serve_with_incoming(port));
        Self { endpoint, kept, _runtime: runtime }
    }

    /// The spans so far, in order of their starts.
    pub fn spans(&self) -> Vec<Span> {
        let kept = self.kept.0.lock().unwrap().clone();
        let scopes = kept.into_iter().flat_map(|resource| resource.scope_spans);
        let mut spans: Vec<_> = scopes.flat_map(|scope| scope.spans).collect();
        spans.sort_by_key(|span| span.start_time_unix_nano);
        spans
    }

    /// All that has come, as text to search.
    pub fn dump(&self) -> String {
        format!("{:?}", self.kept.0.lock().unwrap())
    }
}

#[derive(Clone, Default)]
struct Kept(Arc<Mutex<Vec<ResourceSpans>>>);

#[tonic::async_trait]
impl TraceService for Kept {
    async fn export(
        &self,
        call: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        self.0.lock().unwrap().extend(call.into_inner().resource_spans);
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}
