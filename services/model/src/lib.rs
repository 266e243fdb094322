//! Checkpoints, architectures and the one forward pass. Knows no device and no network: the CPU
//! and CUDA crates implement [`Backend`], and a worker drives the result as an [`Engine`].

mod activity;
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
mod steering;
mod step;
mod tensor;
mod transfer;

pub use activity::{ExpertLoad, count_operation, operations_run};
pub use backend::{Backend, DeltaWeights, Forward, HeadNorms, LatentWeights};
pub use checkpoint::{Checkpoint, QUANTIZATION_FILE, read_json, weight_bytes};
pub use config::{Config, ExpertGroups, Latent, Recurrent, Routing};
pub use engine::{Engine, Limits, Profile, Shape};
pub use error::{Error, Result};
pub use group::{Parallelism, Peers, Role, Shard, Strategy};
pub use link::{Endpoint, Exchange, Link};
pub use runner::load;
pub use sampling::Sampling;
pub use steering::{Rules, Steering};
pub use step::{
    Chunk, Input, MAX_TOP_LOGPROBS, Page, Pick, Picked, Read, Row, Save, Snapshot, Snapshots, Step,
};
pub use tensor::{Dtype, MlpWeights, SCALE_BLOCK, Tensor, Weight};
pub use transfer::{CacheLayout, DirectStore, PageStore, Pair, RemoteCache, Span, Transport};
