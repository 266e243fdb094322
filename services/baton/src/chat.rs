//! `baton chat`: a streaming gRPC client. Standard output gets the replies and nothing else.

use std::io::{IsTerminal, Write};
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use baton_proto::v1::inference_client::InferenceClient;
use baton_proto::v1::{self, ChatMessage, GenerateRequest, Prompt, prompt};
use tokio::io::{AsyncBufReadExt, BufReader};
use tonic::metadata::AsciiMetadataValue;
use tonic::service::interceptor::{InterceptedService, Interceptor};
use tonic::transport::{Channel, ClientTlsConfig, Endpoint};
use tonic::{Code, Request, Status};

use crate::cli::{Chat, url};
use crate::logging::ERROR_PREFIX;
use crate::terminal;

pub async fn run(options: Chat) -> Result<()> {
    let mut client = connect(&options).await?;
    let model = client.get_model(v1::GetModelRequest {}).await.map_err(|status| {
        let at = &options.grpc;
        match status.code() {
            Code::Unauthenticated => anyhow!("the cluster at {at} needs its --api-key"),
            _ => anyhow!(
                "{at} does not answer as Baton's gRPC port; give --grpc that, not the HTTP \
                 address, and with https:// if it has TLS"
            ),
        }
    })?;
    let turns = options.system.iter().map(|text| turn("system", text)).collect();
    let mut conversation = Conversation { client, options: &options, turns };
    if let Some(message) = &options.message {
        return conversation.ask(message).await.map(drop);
    }

    let interactive = std::io::stdin().is_terminal();
    if interactive {
        terminal::write_line(format_args!("Talking to {}. Ctrl-D ends.", model.into_inner().name));
    }
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    loop {
        if interactive {
            eprint!("\n> ");
        }
        let Some(line) = lines.next_line().await? else { break };
        if line.trim().is_empty() {
            continue;
        }
        match conversation.ask(&line).await {
            Ok(pace) if interactive => terminal::write_line(pace),
            Err(error) if interactive => {
                terminal::write_line(format_args!("{ERROR_PREFIX}{error:#}"))
            }
            result => drop(result?),
        }
    }
    if interactive {
        terminal::write_line("");
    }
    Ok(())
}

type Client = InferenceClient<InterceptedService<Channel, Key>>;

/// Adds the API key to each call.
struct Key(Option<AsciiMetadataValue>);

impl Interceptor for Key {
    fn call(&mut self, mut call: Request<()>) -> Result<Request<()>, Status> {
        if let Some(value) = self.0.clone() {
            call.metadata_mut().insert("authorization", value);
        }
        Ok(call)
    }
}

async fn connect(options: &Chat) -> Result<Client> {
    let key = options.client.authorization().map(|value| value.parse()).transpose();
    let key = Key(key.context("--api-key is not printable ASCII")?);
    let connected = async {
        let mut endpoint = Endpoint::from_shared(url(&options.grpc))?;
        if endpoint.uri().scheme_str() == Some("https") {
            endpoint = endpoint.tls_config(ClientTlsConfig::new().with_native_roots())?;
        }
        anyhow::Ok(endpoint.connect().await?)
    };
    let channel = connected.await.map_err(|error| {
        anyhow!("no cluster answers at {}: {}", options.grpc, error.root_cause())
    })?;
    Ok(InferenceClient::with_interceptor(channel, key))
}

struct Conversation<'a> {
    client: Client,
    options: &'a Chat,
    /// Only exchanges that finished.
    turns: Vec<ChatMessage>,
}

impl Conversation<'_> {
    /// Prints the reply as it comes, and gives a line on its speed.
    async fn ask(&mut self, message: &str) -> Result<String> {
        let mut messages = self.turns.clone();
        messages.push(turn("user", message));
        let chat = v1::Chat { messages: messages.clone(), ..Default::default() };
        let &Chat { max_tokens, temperature, seed, .. } = self.options;
        let prompt = Some(Prompt { kind: Some(prompt::Kind::Chat(chat)) });
        let request =
            GenerateRequest { prompt, max_tokens, temperature, seed, ..Default::default() };

        let sent = Instant::now();
        let mut stream = self.client.generate(request).await.map_err(refusal)?.into_inner();
        let (mut reply, mut tokens, mut first) = (String::new(), 0, None);
        let mut out = std::io::stdout();
        while let Some(delta) = stream.message().await.map_err(refusal)? {
            write!(std::io::stderr(), "{}", delta.reasoning)?;
            write!(out, "{}", delta.text)?;
            out.flush()?;
            reply.push_str(&delta.text);
            tokens += delta.token_ids.len();
            first.get_or_insert_with(Instant::now);
        }
        writeln!(out)?;
        messages.push(turn("assistant", &reply));
        self.turns = messages;

        let (first, all) = (first.unwrap_or(sent) - sent, sent.elapsed());
        let (first, all) = (first.as_secs_f32(), all.as_secs_f32());
        Ok(format!("[{tokens} tokens in {all:.2} s, the first after {first:.2} s]"))
    }
}

fn turn(role: &str, content: &str) -> ChatMessage {
    ChatMessage { role: role.into(), content: Some(content.into()), ..Default::default() }
}

fn refusal(status: Status) -> anyhow::Error {
    anyhow!("{}", status.message())
}
