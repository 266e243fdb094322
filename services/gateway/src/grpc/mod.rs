//! `baton.v1.Inference`.

pub mod convert;
pub mod deadline;
pub mod request;

use std::sync::Arc;
use std::time::Instant;

use baton_proto::v1;
use baton_proto::v1::inference_server::{Inference, InferenceServer};
use futures::StreamExt;
use futures::stream::BoxStream;
use prost::Message;
use tonic::{Request, Response, Status};
use tracing::Instrument;

use crate::gateway::Gateway;

pub fn service(gateway: Arc<Gateway>) -> InferenceServer<Service> {
    let limit = gateway.max_request_bytes;
    InferenceServer::new(Service(gateway)).max_decoding_message_size(limit)
}

pub struct Service(Arc<Gateway>);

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
        let validated = self.0.compute(bytes, |model| request::generate(request)?.validate(model));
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
        let prompt = self.0.compute(bytes, move |model| {
            let prompt = request::prompt(request.prompt.unwrap_or_default())?;
            prompt.tokenize(model, request.add_special_tokens)
        });
        let prompt = prompt.await?;
        let text = prompt.text.unwrap_or_default();
        Ok(Response::new(v1::TokenizeResponse { token_ids: prompt.ids, text }))
    }

    async fn detokenize(
        &self,
        call: Request<v1::DetokenizeRequest>,
    ) -> Result<Response<v1::DetokenizeResponse>, Status> {
        let request = call.into_inner();
        self.0.model.check_name(&request.model)?;
        let bytes = request.encoded_len();
        let text = self.0.compute(bytes, move |of| of.detokenize("token_ids", &request.token_ids));
        Ok(Response::new(v1::DetokenizeResponse { text: text.await? }))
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
