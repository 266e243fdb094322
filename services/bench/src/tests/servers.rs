//! Scripted servers on free loopback ports.

use std::convert::Infallible;

use axum::body::Body;
use axum::extract::Json;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::routing::get;
use baton_proto::v1::inference_server::{Inference, InferenceServer};
use baton_proto::v1::{self, GenerateResponse};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_stream::wrappers::TcpListenerStream;
use tonic::{Request, Response, Status};

/// A request's path, headers and body give a status and a stream's events.
pub type Script = fn(&str, &HeaderMap, &Value) -> (u16, Vec<Value>);

/// Sends each answer in pieces that cut its lines, and never `[DONE]`.
pub async fn openai(script: Script) -> String {
    let answer = move |uri: Uri, headers: HeaderMap, Json(body): Json<Value>| async move {
        let (status, events) = script(uri.path(), &headers, &body);
        let field = if status == 200 { "data: " } else { "" };
        let text: String = events.iter().map(|event| format!("{field}{event}\r\n\r\n")).collect();
        let pieces = Vec::from_iter(
            text.as_bytes().chunks(7).map(|piece| Ok::<_, Infallible>(piece.to_vec())),
        );
        (StatusCode::from_u16(status).unwrap(), Body::from_stream(tokio_stream::iter(pieces)))
    };
    let models = get(async || Json(json!({"data": [{"id": "mock"}]})));
    let router = axum::Router::new().route("/v1/models", models).fallback(answer);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, router).into_future());
    url
}

/// Answers in one message, with a timing.
pub async fn grpc() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("grpc://{}", listener.local_addr().unwrap());
    let server = tonic::transport::Server::builder().add_service(InferenceServer::new(Baton));
    tokio::spawn(server.serve_with_incoming(TcpListenerStream::new(listener)));
    url
}

struct Baton;

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Inference for Baton {
    type GenerateStream = tokio_stream::Once<Result<GenerateResponse, Status>>;

    async fn generate(&self, call: Request<v1::GenerateRequest>) -> Answer<Self::GenerateStream> {
        assert_eq!(call.metadata().get("authorization").unwrap(), "Bearer sesame");
        let request = call.into_inner();
        let token_ids = vec![1; request.max_tokens() as usize];
        let kind = request.prompt.unwrap().kind;
        assert!(
            matches!(kind, Some(v1::prompt::Kind::TokenIds(p)) if p.ids.iter().all(|&id| id < 50))
        );
        let usage = Some(v1::Usage { prompt_tokens: 8, cached_tokens: 2, ..Default::default() });
        let timing = Some(v1::Timing { transfer_ms: 3.0, retries: 2, ..Default::default() });
        let message = GenerateResponse { token_ids, usage, timing, ..Default::default() };
        Ok(Response::new(tokio_stream::once(Ok(message))))
    }

    async fn tokenize(&self, _: Request<v1::TokenizeRequest>) -> Answer<v1::TokenizeResponse> {
        Err(Status::unimplemented("a benchmark has no need of it"))
    }

    async fn detokenize(
        &self,
        _: Request<v1::DetokenizeRequest>,
    ) -> Answer<v1::DetokenizeResponse> {
        Err(Status::unimplemented("a benchmark has no need of it"))
    }

    async fn get_model(&self, _: Request<v1::GetModelRequest>) -> Answer<v1::GetModelResponse> {
        Ok(Response::new(v1::GetModelResponse { vocab_size: 50, ..Default::default() }))
    }
}
