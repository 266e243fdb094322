//! The HTTP port: the public routes, and the health check.
//!
//! A client may send its next request on a connection just as that is closed, and would then fail. So
//! in a drain every reply says that it is its connection's last, and connections are closed only once
//! there has been no request for a while.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::{HeaderValue, header};
use axum::middleware::map_response;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::serve::Listener;
use axum::{Json, Router};
use baton_coordinator::{Handle, Refusal};
use futures::StreamExt;
use futures::stream::Fuse;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::accept::{self, Connections};
use super::{Terms, keys};
use crate::error::{Result, StartError};
use crate::gateway::Gateway;

const QUIET: Duration = Duration::from_secs(1);

pub async fn serve(
    gateway: Arc<Gateway>,
    listener: TcpListener,
    Terms { keys, tls, drain }: &Terms,
) -> Result<(), StartError> {
    let (cluster, draining) = (gateway.cluster.clone(), drain.clone());
    let health = get(health).with_state((gateway.clone(), drain.clone()));
    let mark_last = move |mut reply: Response| {
        if draining.is_cancelled() {
            reply.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        std::future::ready(reply)
    };
    let routes = keys::guard(crate::http::routes(gateway), keys, IntoResponse::into_response)
        .route("/health", health)
        .layer(map_response(mark_last));
    let (plain, drain) = (accept::plain(listener, drain), drain.clone());
    let drained = async move {
        drain.cancelled().await;
        quiet(&cluster).await;
    };
    match tls {
        Some(tls) => answer(tls.secure(plain, "http/1.1"), routes, drained).await,
        None => answer(plain, routes, drained).await,
    }
}

async fn answer<T: AsyncRead + AsyncWrite + Unpin + Send + 'static>(
    connections: Connections<T>,
    routes: Router,
    drained: impl Future<Output = ()> + Send + 'static,
) -> Result<(), StartError> {
    let server = axum::serve(Incoming(connections.fuse()), routes).with_graceful_shutdown(drained);
    server.await.map_err(|error| StartError::listener("HTTP", error))
}

/// Waits until there has been no request for [`QUIET`], or the coordinator has stopped.
async fn quiet(cluster: &Handle) {
    let mut status = cluster.status();
    while status.wait_for(|status| status.coordinator.requests == 0).await.is_ok() {
        let busy = status.wait_for(|status| status.coordinator.requests > 0);
        if !timeout(QUIET, busy).await.is_ok_and(|busy| busy.is_ok()) {
            return;
        }
    }
}

type Health = State<(Arc<Gateway>, CancellationToken)>;

async fn health(State((gateway, drain)): Health) -> Result<Json<Value>> {
    gateway.context().filter(|_| !drain.is_cancelled()).ok_or(Refusal::NotReady)?;
    Ok(Json(json!({ "status": "ready" })))
}

struct Incoming<T>(Fuse<Connections<T>>);

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Listener for Incoming<T> {
    type Io = T;
    type Addr = ();

    async fn accept(&mut self) -> (T, ()) {
        match self.0.next().await {
            Some(connection) => (connection, ()),
            None => std::future::pending().await,
        }
    }

    fn local_addr(&self) -> std::io::Result<()> {
        Ok(())
    }
}
