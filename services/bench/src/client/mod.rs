//! One request to the server under test, over either protocol. Decoding is greedy and goes on past
//! the end of the sequence, so that a reply has the length that was asked for.

mod events;
mod grpc;
mod openai;

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use tokio::time::timeout;

use crate::options::{Form, Server};
use crate::reply::Recorder;
use crate::workload::Request;

/// OpenAI's interface does not tell a vocabulary's size, and few are smaller than this.
const COMMON_VOCAB: u32 = 32_000;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Client {
    pub model: String,
    protocol: Protocol,
    form: Form,
    vocab: u32,
    timeout: Duration,
}

enum Protocol {
    Grpc(grpc::Grpc),
    OpenAi(Box<openai::OpenAi>),
}

impl Client {
    pub async fn connect(server: &Server) -> Result<Self> {
        let reached = timeout(CONNECT_TIMEOUT, Self::reach(server)).await;
        let reached = reached.unwrap_or_else(|_| Err(anyhow!("no answer in {CONNECT_TIMEOUT:?}")));
        reached.map_err(|error| anyhow!(one_line(&error))).context(format!("{}", server.url))
    }

    async fn reach(server: &Server) -> Result<Self> {
        let named = server.served_name.clone();
        let (protocol, model, vocab) = if matches!(server.url.scheme_str(), Some("grpc" | "grpcs"))
        {
            ensure!(server.extra_body.is_none(), "--extra-body is for HTTP only");
            let (grpc, served) = grpc::Grpc::connect(server).await?;
            (Protocol::Grpc(grpc), named.unwrap_or(served.name), served.vocab_size)
        } else {
            let openai = Box::new(openai::OpenAi::new(server)?);
            let model = match named {
                Some(name) => name,
                None => openai.first_model().await.context("cannot list its models")?,
            };
            (Protocol::OpenAi(openai), model, COMMON_VOCAB)
        };
        let (vocab, timeout) = (server.vocab.unwrap_or(vocab), server.timeout);
        let timeout = Duration::from_secs_f64(timeout);
        Ok(Self { model, protocol, form: server.prompts, vocab, timeout })
    }

    /// Leaves the outcome, good or bad, in `recorder`.
    pub async fn send(&self, request: &Request, salt: u64, recorder: &mut Recorder) {
        let (prompt, asked) = (request.prompt.make(self.form, self.vocab, salt), request.output);
        let (model, chat) = (&self.model, self.form == Form::Chat);
        recorder.reply.input = request.prompt.tokens();
        recorder.reply.asked = asked;
        recorder.reply.sent = recorder.now();
        let call = async {
            match &self.protocol {
                Protocol::Grpc(grpc) => grpc.generate(model, prompt, chat, recorder).await?,
                Protocol::OpenAi(http) => http.generate(model, prompt, chat, recorder).await?,
            }
            ensure!(recorder.reply.output <= asked, "the reply had more tokens than max_tokens");
            Ok(recorder.reply.chunks.last().context("the reply had no tokens")?.at)
        };
        let outcome = timeout(self.timeout, call).await;
        match outcome.unwrap_or_else(|_| Err(anyhow!("not done in {:?} (--timeout)", self.timeout)))
        {
            Ok(last) => recorder.reply.ended = last,
            Err(error) => {
                recorder.reply.ended = recorder.now();
                recorder.reply.error = Some(one_line(&error));
            }
        }
    }
}

/// An error with its root cause. It may hold a server's words, which can be a whole page.
fn one_line(error: &anyhow::Error) -> String {
    let root = error.chain().skip(1).last().map(|root| format!(": {root}"));
    let text = format!("{error}{}", root.unwrap_or_default());
    let words = text.split(|c: char| c.is_whitespace() || c.is_control()).filter(|w| !w.is_empty());
    words.collect::<Vec<_>>().join(" ").chars().take(300).collect()
}
