//! `baton.v1.Inference`.

pub mod convert;
pub mod deadline;
mod method;
pub mod request;

use std::future::ready;
use std::sync::Arc;
use std::time::Instant;

use baton_proto::v1;
use baton_proto::v1::inference_server::SERVICE_NAME;
use futures::StreamExt;
use futures::stream::{BoxStream, once};
use tonic::Status;
use tonic::service::Routes;
use tracing::Instrument;

use self::method::{Call, decode, method};
use crate::error::Result;
use crate::gateway::Gateway;

type Replies<T> = Result<BoxStream<'static, Result<T, Status>>>;

pub fn service(gateway: Arc<Gateway>) -> Routes {
    let methods = [
        ("Generate", method(generate)),
        ("Tokenize", method(tokenize)),
        ("Detokenize", method(detokenize)),
        ("GetModel", method(get_model)),
    ];
    let add = |routes: axum::Router, (name, method): (_, axum::routing::MethodRouter<_>)| {
        routes.route(&format!("/{SERVICE_NAME}/{name}"), method.with_state(gateway.clone()))
    };
    methods.into_iter().fold(Routes::default().into_axum_router(), add).into()
}

fn only<T: Send + 'static>(reply: T) -> Replies<T> {
    Ok(once(ready(Ok(reply))).boxed())
}

async fn generate(gateway: Arc<Gateway>, call: Call) -> Replies<v1::GenerateResponse> {
    let (arrived, deadline) = (Instant::now(), deadline::of(call.metadata()));
    let span = crate::trace::request("grpc", call.metadata().as_ref());
    let validated = gateway.compute(call.get_ref().len(), |model| {
        request::generate(decode(call.into_inner())?)?.validate(model)
    });
    let mut request = validated.instrument(span).await?;
    request.job.has_deadline = deadline.is_some();
    let model = gateway.model.clone();
    let generation = gateway.generate(request, arrived).await?;
    let replies = generation.map(move |delta| Ok(convert::response(delta?, &model.tokenizer)));
    Ok(match deadline {
        Some(deadline) => deadline::enforce(deadline, replies).boxed(),
        None => replies.boxed(),
    })
}

async fn tokenize(gateway: Arc<Gateway>, call: Call) -> Replies<v1::TokenizeResponse> {
    let prompt = gateway.compute(call.get_ref().len(), |model| {
        let request: v1::TokenizeRequest = decode(call.into_inner())?;
        model.check_name(&request.model)?;
        let prompt = request::prompt(request.prompt.unwrap_or_default())?;
        prompt.tokenize(model, request.add_special_tokens)
    });
    let prompt = prompt.await?;
    only(v1::TokenizeResponse { token_ids: prompt.ids, text: prompt.text.unwrap_or_default() })
}

async fn detokenize(gateway: Arc<Gateway>, call: Call) -> Replies<v1::DetokenizeResponse> {
    let text = gateway.compute(call.get_ref().len(), |model| {
        let request: v1::DetokenizeRequest = decode(call.into_inner())?;
        model.check_name(&request.model)?;
        model.detokenize("token_ids", &request.token_ids)
    });
    only(v1::DetokenizeResponse { text: text.await? })
}

async fn get_model(gateway: Arc<Gateway>, _: Call) -> Replies<v1::GetModelResponse> {
    let model = &gateway.model;
    only(v1::GetModelResponse {
        name: model.name.clone(),
        vocab_size: model.vocab,
        max_context: gateway.context().unwrap_or(0),
        eos_token_ids: model.eos.clone(),
        has_chat_template: model.template.is_some(),
    })
}
