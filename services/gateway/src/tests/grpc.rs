//! The gRPC services, through generated clients.

use std::sync::Arc;
use std::time::Duration;

use baton_proto::v1::inference_client::InferenceClient;
use baton_proto::v1::prompt::Kind;
use baton_proto::v1::{self, GenerateRequest};
use futures::future::join_all;
use futures::{TryStreamExt, poll};
use serde_json::Value;
use tokio::sync::RwLock;
use tokio::time::timeout;
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tonic_prost::ProstCodec;
use tonic_reflection::pb::v1 as reflection;

use super::checkpoint::*;
use super::rig::{CONTEXT, Rig};
use crate::MAX_REQUEST_BYTES;
use crate::gateway::Gateway;

async fn channel(rig: &Rig) -> Channel {
    Endpoint::from_shared(format!("http://{}", rig.grpc)).unwrap().connect().await.unwrap()
}

async fn client(rig: &Rig) -> InferenceClient<Channel> {
    InferenceClient::new(channel(rig).await)
}

fn of_ids(ids: Vec<u32>) -> GenerateRequest {
    let prompt = v1::Prompt { kind: Some(Kind::TokenIds(v1::TokenIds { ids })) };
    GenerateRequest { prompt: Some(prompt), ..Default::default() }
}

#[tokio::test]
async fn the_echo_comes_first_and_only_the_last_message_has_usage() {
    let rig = Rig::start().await;
    let mut worker = rig.join().await;
    let request = GenerateRequest {
        max_tokens: Some(2),
        echo: true,
        logprobs: Some(1),
        seed: Some(9),
        ..of_ids(ids("ab"))
    };
    let replies = client(&rig).await.generate(request).await.unwrap().into_inner();
    assert_eq!(worker.answer(&ids("é")).await.sampling.unwrap().seed, 9);
    let replies: Vec<_> = replies.try_collect().await.unwrap();

    let [echo, generated @ ..] = &*replies else { panic!("no replies") };
    let scores: Vec<_> =
        echo.prompt_logprobs.iter().map(|s| s.token.as_ref().unwrap().logprob).collect();
    assert_eq!((&*echo.prompt_text, scores), ("ab", vec![None, Some(-2.0)]));
    assert_eq!(generated.iter().map(|reply| &*reply.text).collect::<String>(), "é");
    let first = &generated[0].logprobs[0];
    assert_eq!((&*first.token.as_ref().unwrap().piece, first.top[0].id), (&[0xc3][..], 33));

    let [earlier @ .., last] = &*replies else { panic!("no replies") };
    assert!(earlier.iter().all(|reply| reply.usage.is_none() && reply.finish_reason == 0));
    assert_eq!(last.finish_reason(), v1::FinishReason::Length);
    assert_eq!(
        last.usage,
        Some(v1::Usage { prompt_tokens: 2, completion_tokens: 2, cached_tokens: 1 })
    );
}

#[test]
fn tools_and_their_history_render_as_over_http() {
    let body: Value = serde_json::from_str(include_str!("fixtures/tools.json")).unwrap();
    let message = |message: &Value| v1::ChatMessage {
        role: message["role"].as_str().unwrap().into(),
        content: message["content"].as_str().map(String::from),
        tool_calls_json: message.get("tool_calls").map(Value::to_string).unwrap_or_default(),
        tool_call_id: message["tool_call_id"].as_str().map(String::from),
        ..Default::default()
    };
    let messages = body["messages"].as_array().unwrap().iter().map(message).collect();
    let chat = Kind::Chat(v1::Chat {
        messages,
        tools_json: body["tools"].to_string(),
        ..Default::default()
    });
    let mut files = files();
    files["chat_template.jinja"] = include_str!("fixtures/tools.jinja").into();
    let prompt = crate::grpc::request::prompt(v1::Prompt { kind: Some(chat) }).unwrap();
    let text = prompt.tokenize(&load(&files).unwrap(), None).unwrap().text;
    assert_eq!(text.unwrap(), include_str!("fixtures/tools.txt"));
}

#[tokio::test]
async fn cancelling_a_call_cancels_the_job() {
    let rig = Rig::start().await;
    let (mut worker, mut client) = (rig.join().await, client(&rig).await);
    let call = client.generate(of_ids(vec![1])).await.unwrap();
    let job = worker.accept().await;
    drop(call);
    worker.expect_cancel(&job).await;
}

#[tokio::test]
async fn a_deadline_ends_a_running_stream_and_cancels_the_job() {
    let rig = Rig::start().await;
    let (mut worker, mut client) = (rig.join().await, client(&rig).await);
    let mut request = Request::new(of_ids(vec![1]));
    request.set_timeout(Duration::from_secs(1));
    let mut replies = client.generate(request).await.unwrap().into_inner();
    let job = worker.accept().await;
    worker.expect_cancel(&job).await;
    assert_eq!(replies.message().await.unwrap_err().code(), Code::DeadlineExceeded);
}

#[tokio::test]
async fn a_deadline_drops_a_stream_that_nobody_reads() {
    let (sender, receiver) = tokio::sync::mpsc::channel::<Result<(), tonic::Status>>(1);
    let deadline = tokio::time::Instant::now();
    let _unread = crate::grpc::deadline::enforce(
        deadline,
        tokio_stream::wrappers::ReceiverStream::new(receiver),
    );
    tokio::time::timeout(Duration::from_secs(60), sender.closed()).await.unwrap();
}

#[tokio::test]
async fn a_prompt_of_over_4_mib_reaches_the_worker_and_its_quiet_call_survives_pings() {
    let rig = Rig::start().await;
    let mut worker = rig.join_with(1, 1 << 22).await;
    let endpoint = Endpoint::from_shared(format!("http://{}", rig.grpc)).unwrap();
    let pinging = endpoint.http2_keep_alive_interval(Duration::from_millis(5));
    let mut client = InferenceClient::new(pinging.connect().await.unwrap());
    // Each takes two bytes.
    let prompt = vec![200; (2 << 20) + 1];
    let replies = client.generate(of_ids(prompt.clone())).await.unwrap().into_inner();
    tokio::time::sleep(Duration::from_millis(200)).await;
    assert!(worker.answer(&ids("a")).await.prompt == prompt);
    assert_eq!(replies.try_collect::<Vec<_>>().await.unwrap()[0].text, "a");
}

#[tokio::test]
async fn each_refusal_and_failure_has_its_code() {
    let rig = Rig::start().await;
    let mut client = client(&rig).await;
    assert_eq!(client.generate(of_ids(vec![1])).await.unwrap_err().code(), Code::Unavailable);
    let mut worker = rig.join().await;
    for (request, code) in [
        (GenerateRequest::default(), Code::InvalidArgument),
        (of_ids(vec![VOCAB]), Code::InvalidArgument),
        (GenerateRequest { temperature: Some(f32::NAN), ..of_ids(vec![1]) }, Code::InvalidArgument),
        (
            GenerateRequest { logit_bias: [(1, f32::NAN)].into(), ..of_ids(vec![1]) },
            Code::InvalidArgument,
        ),
        (GenerateRequest { max_tokens: Some(u32::MAX), ..of_ids(vec![1]) }, Code::InvalidArgument),
        (GenerateRequest { model: "m".repeat(5 << 20), ..of_ids(vec![1]) }, Code::NotFound),
        (
            GenerateRequest { model: "m".repeat(MAX_REQUEST_BYTES), ..of_ids(vec![1]) },
            Code::OutOfRange,
        ),
    ] {
        assert_eq!(client.generate(request).await.unwrap_err().code(), code);
    }
    let mut replies = client.generate(of_ids(vec![1])).await.unwrap().into_inner();
    let job = worker.accept().await;
    worker.fail(&job);
    assert_eq!(replies.message().await.unwrap_err().code(), Code::Internal);

    let mut held = Vec::new();
    let full = loop {
        match client.generate(of_ids(vec![1])).await {
            Ok(call) if held.len() < 32 => held.push(call),
            other => break other.unwrap_err(),
        }
    };
    assert_eq!(full.code(), Code::ResourceExhausted);
}

#[tokio::test]
async fn tokenize_and_get_model_describe_the_checkpoint() {
    let rig = Rig::start().await;
    let mut client = client(&rig).await;
    let prompt = Some(v1::Prompt { kind: Some(Kind::Text("a".into())) });
    let tokenized = client.tokenize(v1::TokenizeRequest { prompt, ..Default::default() }).await;
    let token_ids = tokenized.unwrap().into_inner().token_ids;
    assert_eq!(token_ids, [BOS, 97]);
    let text = client.detokenize(v1::DetokenizeRequest { model: NAME.into(), token_ids }).await;
    assert_eq!(text.unwrap().into_inner().text, "<s>a");
    let _worker = rig.join().await;
    let described = v1::GetModelResponse {
        name: NAME.into(),
        vocab_size: VOCAB,
        max_context: CONTEXT,
        eos_token_ids: vec![EOS, END],
        has_chat_template: true,
    };
    assert_eq!(client.get_model(v1::GetModelRequest {}).await.unwrap().into_inner(), described);
}

#[tokio::test]
async fn health_follows_readiness() {
    for service in ["", "baton.v1.Inference"] {
        let rig = Rig::start().await;
        let mut client = HealthClient::new(channel(&rig).await);
        let mut changes = client
            .watch(HealthCheckRequest { service: service.into() })
            .await
            .unwrap()
            .into_inner();
        let mut next = async || changes.message().await.unwrap().unwrap().status();
        assert_eq!(next().await, ServingStatus::NotServing);
        let worker = rig.join().await;
        assert_eq!(next().await, ServingStatus::Serving);
        drop(worker);
        assert_eq!(next().await, ServingStatus::NotServing);
    }
}

#[tokio::test]
async fn reflection_lists_the_public_service() {
    use reflection::server_reflection_request::MessageRequest::ListServices;
    use reflection::server_reflection_response::MessageResponse::ListServicesResponse;
    let rig = Rig::start().await;
    let mut client =
        reflection::server_reflection_client::ServerReflectionClient::new(channel(&rig).await);
    let question = reflection::ServerReflectionRequest {
        message_request: Some(ListServices(String::new())),
        ..Default::default()
    };
    let mut answers =
        client.server_reflection_info(tokio_stream::once(question)).await.unwrap().into_inner();
    let answer = answers.message().await.unwrap().unwrap().message_response;
    let Some(ListServicesResponse(list)) = answer else { panic!("{answer:?}") };
    assert!(list.service.iter().any(|service| service.name == "baton.v1.Inference"));
}

#[derive(prost::Message)]
struct Mistyped {
    #[prost(uint32, tag = 1)]
    model: u32,
    #[prost(bytes, tag = 99)]
    padding: Vec<u8>,
}

#[tokio::test]
async fn a_large_message_is_not_decoded_before_its_turn() {
    let cluster = Rig::start().await.coordinator.handle();
    let gateway = Arc::new(Gateway::new(model(), cluster, MAX_REQUEST_BYTES));
    for name in ["Generate", "Tokenize", "Detokenize"] {
        let gate = Arc::new(RwLock::new(0));
        let closed = gate.write().await;
        let mut others = [gate.clone(), gate.clone()].map(|gate| {
            Box::pin(gateway.compute(MAX_REQUEST_BYTES, move |_| Ok(*gate.blocking_read())))
        });
        assert!(poll!(&mut others[0]).is_pending() && poll!(&mut others[1]).is_pending());

        let mut client = Grpc::new(crate::grpc::service(gateway.clone()));
        let path = format!("/baton.v1.Inference/{name}").parse().unwrap();
        let message = Request::new(Mistyped { model: 1, padding: vec![0; 1 << 16] });
        let mut call = Box::pin(client.unary::<_, (), _>(message, path, ProstCodec::default()));
        assert!(
            timeout(Duration::from_millis(50), &mut call).await.is_err(),
            "{name} did not wait"
        );
        drop(closed);
        let (refusal, _) = tokio::join!(call, join_all(others));
        let refusal = refusal.unwrap_err();
        assert_eq!(refusal.code(), Code::InvalidArgument);
        assert!(refusal.message().contains("Request.model: invalid wire type"), "{refusal}");
    }
}
