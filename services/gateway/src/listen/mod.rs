//! The two public ports.

mod grpc;
mod http;

use std::sync::Arc;

use baton_coordinator::Handle;
use tokio::net::TcpListener;

use crate::gateway::Gateway;
use crate::{Model, StartError};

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
    let gateway = Arc::new(Gateway::new(model, cluster));
    tokio::try_join!(http::serve(gateway.clone(), http), grpc::serve(gateway, grpc)).map(drop)
}
