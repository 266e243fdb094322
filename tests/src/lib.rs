//! Starts `baton` as real processes and talks to it as a client would. The tests are in
//! `tests/cluster`. Everything listens on loopback, on ports that the system picks.
//!
//! A helper panics, naming the cause, on anything that a test has no reason to expect.

mod caller;
mod cluster;
mod collector;
mod golden;
mod grpc;
mod http;
mod hub;
mod metrics;
mod process;
mod puppet;
mod request;

use std::time::{Duration, Instant};

pub use baton_model::seeded::{self, Seeded};
pub use caller::{Caller, Certificate, agent};
pub use cluster::Cluster;
pub use collector::{Collector, Span};
pub use golden::Golden;
pub use grpc::generate_request;
pub use hub::Hub;
pub use metrics::Metrics;
pub use process::{Ended, Process, Signal, baton, is_running, signal};
pub use puppet::Puppet;
pub use request::{Refused, Reply, Score, Via, random_ids, with};
use tempfile::TempDir;

/// Only ends a test that would otherwise hang: nothing should come near it.
const PATIENCE: Duration = Duration::from_mins(3);

/// Waits until `probe` gives something.
#[track_caller]
pub fn eventually<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    within(PATIENCE, what, probe)
}

#[track_caller]
fn within<T>(limit: Duration, what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(began.elapsed() < limit, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A seeded checkpoint in a folder that goes with it.
pub struct Folder(TempDir);

impl Folder {
    /// Writes `kind` as it is.
    pub fn of(kind: Seeded) -> Self {
        Self::changed(kind, |_| {})
    }

    /// Writes `kind` after `change`.
    pub fn changed(kind: Seeded, change: impl FnOnce(&mut seeded::Draft)) -> Self {
        let (mut draft, folder) = (kind.draft(), TempDir::new().unwrap());
        change(&mut draft);
        draft.write(folder.path()).unwrap();
        Self(folder)
    }

    /// Its absolute path.
    pub fn path(&self) -> &str {
        self.0.path().to_str().unwrap()
    }
}
