//! Baton's gRPC definitions and their generated code: the public API in [`v1`], and what a
//! coordinator and its workers say to each other in [`v1::cluster`].

mod convert;

#[allow(missing_docs, clippy::all)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/packages.rs"));
}

pub use generated::baton::v1;

/// The encoded descriptors of the public API alone, for reflection.
pub const INFERENCE_DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/inference.bin"));

/// Raised whenever a change to [`v1::cluster`] would mislead an older peer.
pub const CLUSTER_PROTOCOL: u32 = 5;

/// The metadata key under which a worker presents the cluster's secret.
pub const SECRET_KEY: &str = "baton-secret-bin";

/// The metadata key for the term of a coordinator's Lease, in decimal. It is 0 without a Lease.
pub const TERM_KEY: &str = "baton-term";

/// The metadata key under which a standby gives the leader's address.
pub const LEADER_KEY: &str = "baton-leader";

/// The largest message between two processes of a cluster: a prompt of tens of millions of tokens.
pub const MAX_CLUSTER_MESSAGE: usize = 256 << 20;

/// The time between a worker's heartbeats.
pub const HEARTBEAT: std::time::Duration = std::time::Duration::from_millis(250);
