//! Baton's CPU back end: SIMD and threads over weights that stay in their mapped files.
//!
//! Activations and the KV cache are f32, and weights are widened exactly. Every sum runs in an
//! order that depends only on the model's shapes and the instruction set, so a token's result is
//! the same to the bit whatever its batch, its chunking, its pages, the number of threads or the
//! ranks over which experts are spread.

mod attention;
mod backend;
mod batch;
mod buffer;
mod cache;
mod cgroup;
mod experts;
mod kernels;
mod latent;
mod load;
mod machine;
mod pass;
mod product;
mod recurrence;
mod routes;
mod sampler;
mod sockets;
mod store;
#[cfg(test)]
mod tests;
mod workspace;

pub use backend::Cpu;
