//! The HTTP port: the public routes, and the probe.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::routing::get;
use axum::serve::ListenerExt;
use baton_coordinator::Refusal;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::error::{Result, StartError};
use crate::gateway::Gateway;

pub async fn serve(gateway: Arc<Gateway>, listener: TcpListener) -> Result<(), StartError> {
    let health = get(health).with_state(gateway.clone());
    let routes = crate::http::routes(gateway).route("/health", health);
    // This fails only on a connection that has already closed.
    let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
    axum::serve(listener, routes).await.map_err(|error| StartError::listener("HTTP", error))
}

async fn health(State(gateway): State<Arc<Gateway>>) -> Result<Json<Value>> {
    gateway.context().ok_or(Refusal::NotReady)?;
    Ok(Json(json!({ "status": "ready" })))
}
