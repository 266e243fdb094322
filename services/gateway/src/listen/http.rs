//! The HTTP port: the public routes, and the health check.
//!
//! A client may send its next request on a connection just as that is closed, and would then fail. So
//! in a drain every reply says that it is its connection's last, and connections are closed only once
//! there has been no request for a while.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::{HeaderValue, header};
use axum::middleware::map_response;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use baton_coordinator::{Handle, Refusal};
use futures::{StreamExt, stream};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::accept::{self, Connections};
use super::{Terms, keys};
use crate::error::Result;
use crate::gateway::Gateway;

const QUIET: Duration = Duration::from_secs(1);
/// How long a connection has for the head of its next request. It outlasts a load balancer's own limit,
/// so that the side that sends is the one that closes.
const IDLE: Duration = Duration::from_mins(11);

pub async fn serve(
    gateway: Arc<Gateway>,
    listener: TcpListener,
    Terms { keys, tls, drain }: &Terms,
) {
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
        Some(tls) => answer(tls.secure(plain, "http/1.1"), routes, IDLE, drained).await,
        None => answer(plain, routes, IDLE, drained).await,
    }
}

/// Serves until `drained`, and then until each connection has had its last reply.
async fn answer<T: AsyncRead + AsyncWrite + Unpin + Send + 'static>(
    connections: Connections<T>,
    routes: Router,
    idle: Duration,
    drained: impl Future<Output = ()>,
) {
    // Without its state a router would build each route anew for each request.
    let service = TowerToHyperService::new(routes.with_state::<()>(()));
    let (mut http, closing) = (http1::Builder::new(), watch::Sender::new(()));
    http.timer(TokioTimer::new()).header_read_timeout(idle);
    let mut connections = pin!(connections.chain(stream::pending()).take_until(drained));
    while let Some(connection) = connections.next().await {
        let serving = http.serve_connection(TokioIo::new(connection), service.clone());
        let mut closing = closing.subscribe();
        tokio::spawn(async move {
            let mut serving = pin!(serving);
            tokio::select! {
                _ = &mut serving => return,
                _ = closing.changed() => serving.as_mut().graceful_shutdown(),
            }
            drop(serving.await);
        });
    }
    closing.send_replace(());
    closing.closed().await;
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

#[cfg(test)]
mod tests {
    use std::future::pending;

    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
    use tokio::time::sleep;

    use super::*;

    #[tokio::test]
    async fn a_connection_is_closed_when_no_whole_head_comes_but_not_for_a_slow_reply() {
        const IDLE: Duration = Duration::from_millis(20);
        let routes = Router::new().route("/", get(|| sleep(5 * IDLE)));
        for (sent, replies) in [("", 0), ("GET / HTTP/1.1\r\n", 0), ("GET / HTTP/1.1\r\n\r\n", 1)] {
            let ((mut client, server), mut heard) = (duplex(1024), String::new());
            client.write_all(sent.as_bytes()).await.unwrap();
            tokio::spawn(answer(stream::iter([server]).boxed(), routes.clone(), IDLE, pending()));
            timeout(Duration::from_mins(1), client.read_to_string(&mut heard))
                .await
                .unwrap()
                .unwrap();
            assert_eq!(heard.matches("200 OK").count(), replies);
        }
    }
}
