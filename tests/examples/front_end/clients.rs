//! Clients that do as little as they can: over HTTP they only count words.

use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_proto::v1::inference_client::InferenceClient;
use baton_tests::{Cluster, Via, generate_request, random_ids};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::workers::{Tally, WORD};

const COMPLETIONS: &str = "/v1/completions";
const STREAMS_ON_A_CHANNEL: usize = 100;
const END_OF_EVENT: &[u8] = b"\n\n\r\n";

/// One HTTP connection.
pub struct Client {
    socket: TcpStream,
    buffer: Vec<u8>,
}

impl Client {
    pub async fn connect(address: &str) -> Self {
        let socket = TcpStream::connect(address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        Self { socket, buffer: Vec::with_capacity(1024) }
    }

    pub async fn post(&mut self, path: &str, body: &str) {
        let head = format!("POST {path} HTTP/1.1\r\nhost: baton\r\ncontent-length: {}", body.len());
        self.socket.write_all([&head, "\r\n\r\n", body].concat().as_bytes()).await.unwrap();
    }

    /// Reads until what has come ends with `end`.
    pub async fn read_until(&mut self, end: &[u8]) {
        self.buffer.clear();
        while !self.buffer.ends_with(end) {
            let count = self.socket.read_buf(&mut self.buffer).await.unwrap();
            assert!(count > 0, "{}", String::from_utf8_lossy(&self.buffer));
        }
    }
}

fn request(prompt: Vec<u32>, max_tokens: usize) -> Value {
    json!({ "prompt": prompt, "max_tokens": max_tokens, "stream": true, "return_token_ids": true })
}

/// Opens each stream in turn, and leaves a task to read it.
pub async fn open_streams(cluster: &Cluster, via: Via, tally: &Arc<Tally>) {
    let mut channel = cluster.inference();
    for stream in 0..tally.streams.len() {
        let (body, tally) = (request(vec![stream as u32], 100_000), tally.clone());
        if via == Via::Grpc {
            if stream % STREAMS_ON_A_CHANNEL == 0 {
                channel =
                    InferenceClient::connect(format!("http://{}", cluster.grpc)).await.unwrap();
            }
            let mut replies = channel.generate(generate_request(&body)).await.unwrap().into_inner();
            let mut reply = replies.message().await.unwrap().unwrap();
            tokio::spawn(async move {
                loop {
                    tally.read(stream, reply.token_ids.len());
                    reply = replies.message().await.unwrap().unwrap();
                }
            });
        } else {
            let mut client = Client::connect(&cluster.http).await;
            client.post(COMPLETIONS, &body.to_string()).await;
            client.read_until(END_OF_EVENT).await;
            tokio::spawn(async move {
                loop {
                    tally.read(
                        stream,
                        str::from_utf8(&client.buffer).unwrap().matches(WORD).count(),
                    );
                    client.read_until(END_OF_EVENT).await;
                }
            });
        }
    }
}

/// The time to the only token of each of so many requests, one after another on one connection.
pub async fn first_tokens(cluster: &Cluster, via: Via, count: u64) -> Vec<Duration> {
    let mut client = Client::connect(&cluster.http).await;
    let mut channel = InferenceClient::connect(format!("http://{}", cluster.grpc)).await.unwrap();
    let mut times = Vec::new();
    for seed in 0..count {
        let ids = random_ids(seed, 1023).into_iter().map(|id| id * 90);
        let body = request([0].into_iter().chain(ids).collect(), 1);
        let (text, message, sent) = (body.to_string(), generate_request(&body), Instant::now());
        if via == Via::Grpc {
            let mut replies = channel.generate(message).await.unwrap().into_inner();
            while replies.message().await.unwrap().is_some() {}
        } else {
            client.post(COMPLETIONS, &text).await;
            client.read_until(b"\r\n0\r\n\r\n").await;
        }
        times.push(sent.elapsed());
    }
    times
}

/// Streams that are read only as far as their first token.
pub async fn stalled(cluster: &Cluster, streams: usize, tokens: usize) -> Vec<Client> {
    let mut clients = Vec::new();
    for stream in 0..streams {
        let client = clients.push_mut(Client::connect(&cluster.http).await);
        client.post(COMPLETIONS, &request(vec![stream as u32], tokens).to_string()).await;
        client.read_until(END_OF_EVENT).await;
    }
    clients
}
