//! A client that keeps its connections, as real ones do, and may have a key and a root to trust.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;

use baton_proto::v1::inference_client::InferenceClient;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::Runtime;
use tonic::transport::{Channel, ClientTlsConfig, Endpoint};
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

use crate::{Via, generate_request, with};

type Failure = Box<dyn std::error::Error>;

/// A new certificate for 127.0.0.1 that is its own root, in files.
pub struct Certificate(TempDir);

impl Default for Certificate {
    fn default() -> Self {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        let files = Self(TempDir::new().unwrap());
        std::fs::write(files.chain(), made.cert.pem()).unwrap();
        std::fs::write(files.key(), made.signing_key.serialize_pem()).unwrap();
        files
    }
}

impl Certificate {
    /// The certificate's file.
    pub fn chain(&self) -> PathBuf {
        self.0.path().join("chain.pem")
    }

    /// The private key's file.
    pub fn key(&self) -> PathBuf {
        self.0.path().join("key.pem")
    }

    fn pem(&self) -> Vec<u8> {
        std::fs::read(self.chain()).unwrap()
    }
}

/// An HTTP client that trusts `root`, and takes any status for an answer.
pub fn agent(root: Option<&Certificate>) -> Agent {
    let roots = root.map(|root| ureq::tls::Certificate::from_pem(&root.pem()).unwrap());
    let tls = TlsConfig::builder().root_certs(RootCerts::new_with_certs(roots.as_slice())).build();
    Agent::config_builder().http_status_as_error(false).proxy(None).tls_config(tls).build().into()
}

/// One client of both protocols.
pub struct Caller {
    /// Its gRPC connection.
    pub channel: Channel,
    /// Drives that.
    pub runtime: Runtime,
    agent: Agent,
    http: String,
    authorization: String,
}

impl Caller {
    /// For addresses of the form `host:port`. It speaks TLS if it has a `root`.
    pub fn new(http: &str, grpc: &str, key: &str, root: Option<&Certificate>) -> Self {
        let scheme = if root.is_some() { "https" } else { "http" };
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).enable_all().build().unwrap();
        let mut endpoint = Endpoint::from_shared(format!("{scheme}://{grpc}")).unwrap();
        if let Some(root) = root {
            let root = tonic::transport::Certificate::from_pem(root.pem());
            endpoint = endpoint.tls_config(ClientTlsConfig::new().ca_certificate(root)).unwrap();
        }
        let channel = runtime.block_on(async { endpoint.connect_lazy() });
        let (http, authorization) = (format!("{scheme}://{http}"), format!("Bearer {key}"));
        Self { channel, runtime, agent: agent(root), http, authorization }
    }

    /// The status and body of a request that has no body.
    pub fn send(&self, method: &str, path: &str) -> Result<(u16, String), Failure> {
        let call = ureq::http::Request::builder().method(method).uri(self.http.clone() + path);
        let reply = self.agent.run(call.header("authorization", &self.authorization).body("")?)?;
        Ok((reply.status().as_u16(), reply.into_body().read_to_string()?))
    }

    /// A gRPC call's message, with the key.
    pub fn request<T>(&self, message: T) -> tonic::Request<T> {
        let mut call = tonic::Request::new(message);
        call.metadata_mut().insert("authorization", self.authorization.parse().unwrap());
        call
    }

    /// The tokens of a completion, or whatever went wrong.
    pub fn tokens(&self, via: Via, body: &Value) -> Result<Vec<u32>, Failure> {
        let mut ids = Vec::new();
        if via == Via::Grpc {
            let mut client = InferenceClient::new(self.channel.clone());
            let call = client.generate(self.request(generate_request(body)));
            let mut stream = self.runtime.block_on(call)?.into_inner();
            while let Some(delta) = self.runtime.block_on(stream.message())? {
                ids.extend(delta.token_ids);
            }
            return Ok(ids);
        }
        let body = with(body, json!({ "return_token_ids": true, "stream": via != Via::Http }));
        let call = self.agent.post(format!("{}/v1/completions", self.http));
        let reply = call.header("authorization", &self.authorization).send_json(&body)?;
        for line in BufReader::new(reply.into_body().into_reader()).lines() {
            let line = line?;
            let Ok(chunk) = serde_json::from_str::<Value>(line.trim_start_matches("data:")) else {
                continue;
            };
            if let Some(error) = chunk.get("error") {
                return Err(error.to_string().into());
            }
            let more = chunk["choices"][0]["token_ids"].as_array().into_iter().flatten();
            ids.extend(more.map(|id| id.as_u64().unwrap() as u32));
        }
        Ok(ids)
    }
}
