//! The public side of a cluster: `baton.v1.Inference` over gRPC, and OpenAI's routes over HTTP.
//!
//! Both protocols parse into one raw `Request`, which `request` validates into a job in tokens. The
//! coordinator's events come back through `transcript` as one stream of deltas, which each protocol
//! writes in its own shape. Load a [`Model`], then [`serve`] it.

mod delta;
mod error;
mod gateway;
mod grpc;
mod http;
mod metrics;
mod model;
mod request;
#[cfg(test)]
mod tests;
mod text;
mod trace;
mod transcript;

use std::sync::Arc;

use baton_coordinator::Handle;
use tokio::net::TcpListener;

pub use error::StartError;
pub use model::Model;

/// The largest HTTP body or gRPC message that is read: room for two million ids.
pub const MAX_REQUEST_BYTES: usize = 16 << 20;

/// Serves `model` from `cluster` on both listeners, until the future is dropped or one fails.
///
/// Call it before the cluster is ready: health checks and generation are refused until then, and
/// everything else is answered.
pub async fn serve(
    model: Model,
    cluster: Handle,
    http: TcpListener,
    grpc: TcpListener,
) -> Result<(), StartError> {
    let gateway = Arc::new(gateway::Gateway::new(model, cluster));
    tokio::try_join!(http::serve(gateway.clone(), http), grpc::serve(gateway, grpc)).map(drop)
}
