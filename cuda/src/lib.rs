//! Baton's CUDA back end for Hopper GPUs.
