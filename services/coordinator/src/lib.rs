//! Membership, warmup and placement.
