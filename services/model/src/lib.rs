//! Checkpoints, architectures and the one forward pass. Knows no device and no network: the CPU
//! and CUDA crates implement [`Backend`], and a worker drives the result as an [`Engine`].

mod architectures;
mod backend;
mod checkpoint;
mod config;
mod engine;
mod error;
pub mod faults;
mod group;
mod guard;
mod link;
mod network;
mod runner;
pub mod sampling;
#[cfg(feature = "seeded")]
pub mod seeded;
mod split;
mod step;
mod tensor;
mod transfer;

pub use backend::{Backend, Forward, HeadNorms, LatentWeights};
pub use checkpoint::{Checkpoint, read_json, weight_bytes};
pub use config::{Config, ExpertGroups, Latent, Routing};
pub use engine::{Engine, Limits, Profile, Shape};
pub use error::{Error, Result};
pub use group::{Parallelism, Peers, Role, Shard, Strategy};
pub use link::{Endpoint, Exchange, Link};
pub use runner::load;
pub use sampling::Sampling;
pub use step::{Chunk, Input, MAX_TOP_LOGPROBS, Page, Pick, Picked, Read, Row, Step};
pub use tensor::{Dtype, MlpWeights, SCALE_BLOCK, Tensor, Weight};
pub use transfer::{CacheLayout, DirectStore, PageStore, Pair, RemoteCache, Span, Transport};
