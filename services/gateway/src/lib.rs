//! The public side of a cluster: `baton.v1.Inference` over gRPC, and OpenAI's routes over HTTP.
//!
//! Both protocols parse into one raw `Request`, which `request` validates into jobs in tokens, one
//! for each choice. The coordinator's events come back through `transcript` and `turn` as one stream
//! of deltas, which each protocol writes in its own shape. Load a [`Model`], then [`serve`] it.

mod constraint;
mod delta;
mod error;
mod gateway;
mod generation;
mod grpc;
mod http;
mod listen;
mod metrics;
mod model;
mod request;
#[cfg(test)]
mod tests;
mod text;
mod trace;
mod transcript;
mod turn;

pub use error::StartError;
pub use listen::*;
pub use model::{Model, Trial};

/// By default, the largest HTTP body or gRPC message that is read: room for two million ids.
pub const MAX_REQUEST_BYTES: usize = 16 << 20;
