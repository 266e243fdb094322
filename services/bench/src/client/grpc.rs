//! Baton's `Inference` service.

use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, anyhow, bail};
use baton_proto::v1::inference_client::InferenceClient;
use baton_proto::v1::{self, prompt::Kind};
use tonic::metadata::MetadataMap;
use tonic::transport::Channel;
use tonic::{Request, Status};

use crate::options::Server;
use crate::prompt::Prompt;
use crate::reply::{Recorder, Timing};

/// One task serves all of a connection's streams, so a single one would be a queue of its own.
const CONNECTIONS: usize = 8;

pub struct Grpc {
    connections: Vec<InferenceClient<Channel>>,
    next: AtomicUsize,
    metadata: MetadataMap,
}

impl Grpc {
    pub async fn connect(server: &Server) -> Result<(Self, v1::GetModelResponse)> {
        let address = server.url.to_string().replacen("grpc", "http", 1);
        let mut metadata = MetadataMap::new();
        if let Some(key) = &server.api_key {
            let bearer = format!("Bearer {key}").parse();
            metadata.insert("authorization", bearer.context("--api-key cannot go in a header")?);
        }
        let mut connections = Vec::new();
        for _ in 0..CONNECTIONS {
            let connection = InferenceClient::connect(address.clone()).await;
            connections.push(connection.context("cannot connect")?);
        }
        let grpc = Self { connections, next: AtomicUsize::new(0), metadata };
        let model = grpc.connection().get_model(grpc.call(v1::GetModelRequest {})).await;
        Ok((grpc, model.map_err(failure).context("does not describe a Baton model")?.into_inner()))
    }

    fn connection(&self) -> InferenceClient<Channel> {
        self.connections[self.next.fetch_add(1, Ordering::Relaxed) % CONNECTIONS].clone()
    }

    fn call<T>(&self, message: T) -> Request<T> {
        Request::from_parts(self.metadata.clone(), Default::default(), message)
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
        let stream = self.connection().generate(self.call(request)).await;
        let mut stream = stream.map_err(failure)?.into_inner();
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
