//! Every kernel against the CPU back end, at empty, single, odd and tile-edge sizes. The GPU's
//! memory starts as NaN, so reading anything unwritten fails.

mod blocks;
mod delta;
mod edges;
mod layer;
mod rig;
mod sampling;
mod ties;
