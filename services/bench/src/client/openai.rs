//! Requests to OpenAI's completion and chat routes, over pooled HTTP/1.1 connections.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use hyper::{Method, Request};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::events::{Events, error_message};
use crate::options::Server;
use crate::prompt::Prompt;
use crate::reply::Recorder;

/// Below the 5 s after which common servers close an idle connection, which would fail a request
/// sent at that moment.
const IDLE: Duration = Duration::from_secs(2);

pub struct OpenAi {
    client: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    base: String,
    headers: HeaderMap,
    settings: Map<String, Value>,
}

#[derive(Serialize)]
struct Body<'a> {
    model: &'a str,
    #[serde(flatten)]
    input: Input,
    #[serde(flatten)]
    settings: Map<String, Value>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Input {
    Ids { prompt: Vec<u32> },
    Text { prompt: String },
    Chat { messages: Value },
}

impl OpenAi {
    pub fn new(server: &Server) -> Result<Self> {
        let mut tcp = HttpConnector::new();
        tcp.set_nodelay(true);
        tcp.enforce_http(false);
        let provider = rustls::crypto::aws_lc_rs::default_provider();
        let tls = HttpsConnectorBuilder::new().with_provider_and_platform_verifier(provider)?;
        let connector = tls.https_or_http().enable_http1().wrap_connector(tcp);
        let client = Client::builder(TokioExecutor::new()).pool_idle_timeout(IDLE).build(connector);

        let mut base = server.url.to_string().trim_end_matches('/').to_owned();
        if server.url.path() == "/" {
            base += "/v1";
        }
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        if let Some(key) = &server.api_key {
            let value = format!("Bearer {}", key.trim()).parse();
            headers.insert(AUTHORIZATION, value.context("--api-key cannot go in a header")?);
        }
        let mut settings: Map<String, Value> = serde_json::from_value(json!({
            "temperature": 0,
            "ignore_eos": true,
            "return_token_ids": true,
            "stream": true,
            "stream_options": {"include_usage": true},
        }))?;
        settings.extend(server.extra_body.clone().unwrap_or_default());
        settings.retain(|_, value| !value.is_null());
        Ok(Self { client, base, headers, settings })
    }

    pub async fn first_model(&self) -> Result<String> {
        let body = self.call(Method::GET, "models", Vec::new()).await?.collect().await?;
        let list: Value = serde_json::from_slice(&body.to_bytes())?;
        Ok(list["data"][0]["id"].as_str().context("it has none; set --served-name")?.into())
    }

    pub async fn generate(
        &self,
        model: &str,
        prompt: Prompt,
        chat: bool,
        recorder: &mut Recorder,
    ) -> Result<()> {
        let input = match prompt {
            Prompt::Ids(prompt) => Input::Ids { prompt },
            Prompt::Text(text) if chat => {
                Input::Chat { messages: json!([{"role": "user", "content": text}]) }
            }
            Prompt::Text(prompt) => Input::Text { prompt },
        };
        let mut settings = self.settings.clone();
        settings.insert("max_tokens".into(), recorder.reply.asked.into());
        let request = serde_json::to_vec(&Body { model, input, settings })?;
        let route = if chat { "chat/completions" } else { "completions" };
        let mut body = self.call(Method::POST, route, request).await?;
        let mut events = Events::default();
        while let Some(frame) = body.frame().await {
            if let Some(bytes) = frame.context("the stream broke")?.data_ref() {
                events.feed(bytes, recorder)?;
            }
        }
        events.finish(recorder)
    }

    async fn call(&self, method: Method, route: &str, body: Vec<u8>) -> Result<Incoming> {
        let request = Request::builder().method(method).uri(format!("{}/{route}", self.base));
        let mut request = request.body(Full::from(body))?;
        *request.headers_mut() = self.headers.clone();
        let response = self.client.request(request).await.context("no answer")?;
        let status = response.status();
        if status.is_success() {
            return Ok(response.into_body());
        }
        let body = response.into_body().collect().await?.to_bytes();
        let message = match serde_json::from_slice::<Value>(&body) {
            Ok(json) => error_message(json.get("error").unwrap_or(&json)),
            Err(_) => String::from_utf8_lossy(&body).into(),
        };
        bail!("HTTP {}: {message}", status.as_u16())
    }
}
