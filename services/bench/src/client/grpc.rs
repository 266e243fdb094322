//! Baton's `Inference` service.

use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, anyhow, bail};
use baton_proto::v1::inference_client::InferenceClient;
use baton_proto::v1::{self, prompt::Kind};
use hyper::Uri;
use tonic::Status;
use tonic::transport::Channel;

use crate::prompt::Prompt;
use crate::reply::{Recorder, Timing};

/// One task serves all of a connection's streams, so a single one would be a queue of its own.
const CONNECTIONS: usize = 8;

pub struct Grpc {
    connections: Vec<InferenceClient<Channel>>,
    next: AtomicUsize,
}

impl Grpc {
    pub async fn connect(url: &Uri) -> Result<(Self, v1::GetModelResponse)> {
        let address = format!("http://{}", url.authority().context("names no host")?);
        let mut connections = Vec::new();
        for _ in 0..CONNECTIONS {
            let connection = InferenceClient::connect(address.clone()).await;
            connections.push(connection.context("cannot connect")?);
        }
        let model = connections[0].get_model(v1::GetModelRequest {}).await.map_err(failure);
        let model = model.context("is not Baton's gRPC port")?.into_inner();
        Ok((Self { connections, next: AtomicUsize::new(0) }, model))
    }

    pub async fn generate(
        &self,
        model: &str,
        prompt: Prompt,
        chat: bool,
        recorder: &mut Recorder,
    ) -> Result<()> {
        let kind = match prompt {
            Prompt::Ids(ids) => Kind::TokenIds(v1::TokenIds { ids }),
            Prompt::Text(text) if chat => {
                let (role, content) = ("user".into(), Some(text));
                let messages = vec![v1::ChatMessage { role, content, ..Default::default() }];
                Kind::Chat(v1::Chat { messages, ..Default::default() })
            }
            Prompt::Text(text) => Kind::Text(text),
        };
        let request = v1::GenerateRequest {
            model: model.into(),
            prompt: Some(v1::Prompt { kind: Some(kind) }),
            max_tokens: Some(recorder.reply.asked),
            temperature: Some(0.0),
            ignore_eos: true,
            ..Default::default()
        };
        let turn = self.next.fetch_add(1, Ordering::Relaxed) % CONNECTIONS;
        let mut connection = self.connections[turn].clone();
        let mut stream = connection.generate(request).await.map_err(failure)?.into_inner();
        let mut usage = None;
        while let Some(message) = stream.message().await.map_err(failure)? {
            recorder.arrived(message.token_ids.len() as u32);
            usage = message.usage;
            recorder.reply.timing = message.timing.map(
                |v1::Timing { queue_ms, prefill_ms, transfer_ms, retry_ms, retries }| Timing {
                    queue_ms,
                    prefill_ms,
                    transfer_ms,
                    retry_ms,
                    retries,
                },
            );
        }
        let Some(usage) = usage else { bail!("the stream ended before the reply did") };
        recorder.reply.input = usage.prompt_tokens;
        recorder.reply.cached = Some(usage.cached_tokens);
        Ok(())
    }
}

fn failure(status: Status) -> anyhow::Error {
    anyhow!("{:?}: {}", status.code(), status.message())
}
