//! `baton.v1.Inference`, with the standard health and reflection services beside it.

pub mod convert;
pub mod deadline;

use std::sync::Arc;
use std::time::Instant;

use baton_proto::v1;
use baton_proto::v1::inference_server::{Inference, InferenceServer, SERVICE_NAME};
use futures::StreamExt;
use futures::stream::BoxStream;
use prost::Message;
use tokio::net::TcpListener;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;
use tracing::Instrument;

use crate::MAX_REQUEST_BYTES;
use crate::error::StartError;
use crate::gateway::Gateway;

pub async fn serve(gateway: Arc<Gateway>, listener: TcpListener) -> Result<(), StartError> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(baton_proto::INFERENCE_DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let failed = |error| StartError::listener("gRPC", error);
    let (reporter, health) = tonic_health::server::health_reporter();
    let mut serving = gateway.cluster.serving();
    let ready = serving.borrow_and_update().is_some();
    report(&reporter, ready).await;
    let follow_readiness = async {
        while serving.changed().await.is_ok() {
            let ready = serving.borrow_and_update().is_some();
            report(&reporter, ready).await;
        }
        report(&reporter, false).await;
        std::future::pending().await
    };
    let server = Server::builder()
        .add_service(
            InferenceServer::new(Service(gateway)).max_decoding_message_size(MAX_REQUEST_BYTES),
        )
        .add_service(health)
        .add_service(reflection().build_v1().map_err(failed)?)
        .add_service(reflection().build_v1alpha().map_err(failed)?)
        .serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true)));
    tokio::select! {
        result = server => result.map_err(|error| StartError::listener("gRPC", error)),
        never = follow_readiness => never,
    }
}

/// Sets the health of the service, and of the whole server, whose name is empty.
async fn report(reporter: &HealthReporter, ready: bool) {
    let status = if ready { ServingStatus::Serving } else { ServingStatus::NotServing };
    for name in ["", SERVICE_NAME] {
        reporter.set_service_status(name, status).await;
    }
}

struct Service(Arc<Gateway>);

#[tonic::async_trait]
impl Inference for Service {
    type GenerateStream = BoxStream<'static, Result<v1::GenerateResponse, Status>>;

    async fn generate(
        &self,
        call: Request<v1::GenerateRequest>,
    ) -> Result<Response<Self::GenerateStream>, Status> {
        let (arrived, deadline) = (Instant::now(), deadline::of(call.metadata()));
        let span = crate::trace::request("grpc", call.metadata().as_ref());
        let request = call.into_inner();
        let bytes = request.encoded_len();
        let validated = self.0.compute(bytes, |model| convert::request(request)?.validate(model));
        let mut request = validated.instrument(span).await?;
        request.job.has_deadline = deadline.is_some();
        let model = self.0.model.clone();
        let generation = self.0.generate(request, arrived).await?;
        let replies = generation.map(move |delta| Ok(convert::response(delta?, &model.tokenizer)));
        Ok(Response::new(match deadline {
            Some(deadline) => deadline::enforce(deadline, replies).boxed(),
            None => replies.boxed(),
        }))
    }

    async fn tokenize(
        &self,
        call: Request<v1::TokenizeRequest>,
    ) -> Result<Response<v1::TokenizeResponse>, Status> {
        let request = call.into_inner();
        self.0.model.check_name(&request.model)?;
        let bytes = request.encoded_len();
        let prompt =
            self.0.compute(bytes, |model| convert::prompt(request.prompt)?.tokenize(model)).await?;
        let text = prompt.text.unwrap_or_default();
        Ok(Response::new(v1::TokenizeResponse { token_ids: prompt.ids, text }))
    }

    async fn get_model(
        &self,
        _: Request<v1::GetModelRequest>,
    ) -> Result<Response<v1::GetModelResponse>, Status> {
        let model = &self.0.model;
        Ok(Response::new(v1::GetModelResponse {
            name: model.name.clone(),
            vocab_size: model.vocab,
            max_context: self.0.context().unwrap_or(0),
            eos_token_ids: model.eos.clone(),
            has_chat_template: model.template.is_some(),
        }))
    }
}
