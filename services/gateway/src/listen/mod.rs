//! The two public ports: who may call, and how they close without failing a request.

mod accept;
mod grpc;
mod http;
mod keys;

use std::sync::Arc;

use baton_coordinator::Handle;
use futures::FutureExt;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

pub use accept::Tls;

use crate::gateway::Gateway;
use crate::{MAX_REQUEST_BYTES, Model, StartError};

/// The listeners, and the terms on which they are served.
pub struct Ports {
    /// For the OpenAI API.
    pub http: TcpListener,
    /// For `baton.v1.Inference`.
    pub grpc: TcpListener,
    /// Unless there is none, a caller must present one for all but the health checks.
    pub keys: Vec<String>,
    /// If set, both take only TLS.
    pub tls: Option<Tls>,
    /// The largest body or message that is read.
    pub max_request_bytes: usize,
    /// Closes both, and has the connections end as their requests do.
    pub drain: CancellationToken,
}

impl Ports {
    /// With no key and no TLS.
    pub fn open(http: TcpListener, grpc: TcpListener) -> Self {
        let (keys, tls, drain) = Default::default();
        Self { http, grpc, keys, tls, max_request_bytes: MAX_REQUEST_BYTES, drain }
    }
}

/// Serves `model` from `cluster` on both ports, until they have drained or one fails.
///
/// Call it before the cluster is ready: health checks and generation are refused until then, and
/// everything else is answered.
pub async fn serve(model: Model, cluster: Handle, ports: Ports) -> Result<(), StartError> {
    let Ports { http, grpc, keys, tls, max_request_bytes, drain } = ports;
    let gateway = Arc::new(Gateway::new(model, cluster, max_request_bytes));
    let terms = Terms { keys: keys.into(), tls, drain };
    tokio::try_join!(
        http::serve(gateway.clone(), http, &terms).map(Ok),
        grpc::serve(gateway, grpc, &terms)
    )?;
    Ok(())
}

/// What both ports share.
struct Terms {
    keys: Arc<[String]>,
    tls: Option<Tls>,
    drain: CancellationToken,
}
