//! Streams a chat over gRPC. It needs the crates `baton-proto` and `tokio`.
//!
//! `cargo run --example grpc_chat http://127.0.0.1:50051`

use baton_proto::v1::inference_client::InferenceClient;
use baton_proto::v1::{Chat, ChatMessage, GenerateRequest, Prompt, prompt};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let address = std::env::args().nth(1).ok_or("give the cluster's gRPC address")?;
    let mut client = InferenceClient::connect(address).await?;

    let (role, content) = ("user".into(), Some("Why does ice float?".into()));
    let messages = vec![ChatMessage { role, content, ..Default::default() }];
    let kind = Some(prompt::Kind::Chat(Chat { messages, ..Default::default() }));
    let prompt = Some(Prompt { kind });
    let request = GenerateRequest { prompt, max_tokens: Some(24), ..Default::default() };

    let mut replies = client.generate(request).await?.into_inner();
    while let Some(reply) = replies.message().await? {
        print!("{}", reply.text);
        if let Some(usage) = reply.usage {
            println!("\n[{} tokens]", usage.completion_tokens);
        }
    }
    Ok(())
}
