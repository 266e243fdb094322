//! Baton's CPU back end: SIMD and threads over weights that stay in their mapped files.
//!
//! Activations and the KV cache are f32, and weights are widened exactly. Every sum runs in an
//! order that depends only on the model's shapes and the instruction set, so a token's result is
//! the same to the bit whatever its batch, its chunking, its pages or the number of threads.

mod attention;
mod backend;
mod batch;
mod buffer;
mod cache;
mod kernels;
mod machine;
mod pass;
mod product;
mod routes;
mod sampler;
#[cfg(test)]
mod tests;

pub use backend::Cpu;
