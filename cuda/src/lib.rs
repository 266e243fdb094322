//! Baton's CUDA back end, for Hopper GPUs.
//!
//! The kernels under `kernels/` are compiled by NVRTC with the model's shapes as constants, and the
//! CUDA libraries load at run time, so building needs no toolkit. A step's operations become a
//! list of launches (`program`), which runs at once or is kept as a graph.

mod backend;
mod descriptor;
mod disk;
mod driver;
mod estimate;
mod exchange;
mod kernels;
mod load;
mod program;
mod queue;
mod shapes;
mod steering;
mod store;
mod tiling;
mod timing;
mod tuning;
mod weights;
mod workspace;

pub use backend::Cuda;
pub use driver::{devices, has_gpu};
pub use estimate::Estimate;
pub use kernels::compile_all;
pub use timing::{Timed, Timings};
