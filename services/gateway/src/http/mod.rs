//! The HTTP routes. A request is validated and queued before any header is sent, so a refusal always
//! has its own status. A client that hangs up drops its handler, which cancels the job.

pub mod body;
mod chat;
mod error;
mod logprobs;
mod prompt;
mod reply;
mod shapes;
mod structured;
mod tokenize;
mod unsupported;

use std::convert::Infallible;
use std::future::ready;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{Body, HttpBody};
use axum::extract::{Path, Request, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use baton_coordinator::Status;
use futures::{StreamExt, TryStreamExt};
use serde_json::{Value, json};
use tracing::Instrument;

use self::body::Route;
use self::reply::Writer;
use self::shapes::Counts;
use crate::delta::Delta;
use crate::error::{Error, Result};
use crate::gateway::Gateway;

/// How long the rest of a refused body is read, for clients that send all before they listen.
const DISCARD_TIME: Duration = Duration::from_secs(5);
/// About what a token, or an alternative to one, adds to a reply with log-probabilities.
const SCORE_BYTES: usize = 32;

type Shared = State<Arc<Gateway>>;

pub fn routes(gateway: Arc<Gateway>) -> Router {
    Router::new()
        .route("/v1/completions", post(|gateway, call| traced(gateway, Route::Completions, call)))
        .route("/v1/chat/completions", post(|gateway, call| traced(gateway, Route::Chat, call)))
        .route("/tokenize", post(tokenize))
        .route("/detokenize", post(detokenize))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/v1/cluster", get(cluster))
        .route("/metrics", get(metrics))
        .fallback(async |uri: Uri| {
            error::no_route(StatusCode::NOT_FOUND, &format!("there is no route {}", uri.path()))
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            let message = format!("{} does not take {method}", uri.path());
            error::no_route(StatusCode::METHOD_NOT_ALLOWED, &message)
        })
        .with_state(gateway)
}

async fn traced(gateway: Shared, route: Route, call: Request) -> Result<Response> {
    let span = crate::trace::request("http", call.headers());
    complete(gateway, route, call.into_body()).instrument(span).await
}

async fn complete(State(gateway): Shared, route: Route, body: Body) -> Result<Response> {
    let json = read(body, gateway.max_request_bytes).await?;
    let arrived = Instant::now();
    let validated = gateway.compute(json.len(), move |model| {
        let (request, form) = body::parse(route, &json)?;
        Ok((request.validate(model)?, form))
    });
    let (request, form) = validated.await?;
    let mut writer = Writer::new(gateway.model.clone(), form, &request);
    let generation = gateway.generate(request, arrived).await?;
    if form.stream {
        let events = generation.filter_map(move |item| ready(writer.events(&item)));
        let headers =
            [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
        return Ok((headers, Body::from_stream(events.map(Ok::<_, Infallible>))).into_response());
    }
    let (choices, usage, timing) = generation.join().await?;
    let bytes = choices.iter().map(written_bytes).sum();
    let write = move |_: &_| Ok(writer.whole(&choices, Counts::new(usage, timing)));
    gateway.compute(bytes, write).await.map(json_reply)
}

/// About what a whole choice comes to.
fn written_bytes(choice: &Delta) -> usize {
    choice.echo.len() + choice.ids.len() + choice.score_count() * SCORE_BYTES
}

fn json_reply(json: Vec<u8>) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], json).into_response()
}

async fn tokenize(State(gateway): Shared, body: Body) -> Result<Response> {
    let (json, context) = (read(body, gateway.max_request_bytes).await?, gateway.context());
    let reply = gateway.compute(json.len(), move |model| tokenize::tokenize(model, &json, context));
    reply.await.map(json_reply)
}

async fn detokenize(State(gateway): Shared, body: Body) -> Result<Response> {
    let json = read(body, gateway.max_request_bytes).await?;
    let reply = gateway.compute(json.len(), move |model| tokenize::detokenize(model, &json));
    reply.await.map(json_reply)
}

/// Refuses a body as soon as its declared length, or what has come of it, passes the limit.
async fn read(body: Body, limit: usize) -> Result<Vec<u8>> {
    let declared = body.size_hint().lower() as usize;
    let (mut frames, mut bytes) = (body.into_data_stream(), Vec::new());
    while declared.max(bytes.len()) <= limit {
        match frames.try_next().await {
            Ok(Some(frame)) => bytes.extend_from_slice(&frame),
            Ok(None) => return Ok(bytes),
            Err(error) => return Err(Error::Malformed(format!("the body was cut short: {error}"))),
        }
    }
    tokio::spawn(tokio::time::timeout(DISCARD_TIME, frames.try_for_each(|_| ready(Ok(())))));
    Err(Error::TooLarge(limit))
}

async fn models(State(gateway): Shared) -> Json<Value> {
    Json(json!({ "object": "list", "data": [describe_model(&gateway)] }))
}

async fn model(State(gateway): Shared, Path(name): Path<String>) -> Result<Json<Value>> {
    gateway.model.check_name(&name)?;
    Ok(Json(describe_model(&gateway)))
}

fn describe_model(gateway: &Gateway) -> Value {
    json!({
        "id": gateway.model.name,
        "object": "model",
        "created": gateway.started,
        "owned_by": "baton",
        "max_model_len": gateway.context(),
    })
}

async fn cluster(State(gateway): Shared) -> Json<Status> {
    Json(gateway.cluster.status().borrow().clone())
}

async fn metrics(State(gateway): Shared) -> impl IntoResponse {
    let status = gateway.cluster.status().borrow().clone();
    let text = crate::metrics::render(&gateway.metrics, &status);
    ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text)
}
