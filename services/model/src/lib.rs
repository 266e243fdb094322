//! Checkpoints, architectures and the one forward pass. Knows no device and no network: the CPU
//! and CUDA crates implement [`Backend`], and a worker drives the result as an [`Engine`].

mod backend;
mod config;
mod engine;
mod error;
pub mod sampling;
mod step;
mod tensor;

pub use backend::{Backend, Forward, HeadNorms};
pub use config::{Config, Routing};
pub use engine::{Engine, Limits, Profile, Shape};
pub use error::{Error, Result};
pub use sampling::Sampling;
pub use step::{Chunk, Input, MAX_TOP_LOGPROBS, Page, Pick, Picked, Read, Row, Step};
pub use tensor::{Dtype, MlpWeights, SCALE_BLOCK, Tensor, Weight};
