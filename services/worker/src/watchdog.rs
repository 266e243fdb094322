//! Sends the worker's heartbeats, and finds a step that is stuck.
//!
//! The device's thread only counts its calls of the engine. A call that outlasts a heartbeat is still
//! alive if it waits for a peer, or if the host does the arithmetic and some thread is at work or
//! waiting for a core or the disk. So no step on the CPU is stuck merely by being slow. A GPU's
//! host may spin while it waits, so there a thread at work counts only in a launch, and only for a while.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use baton_proto::HEARTBEAT;
use baton_proto::v1::cluster::{Nothing, report};
use tokio::sync::mpsc;
use tokio::time::{MissedTickBehavior, interval};

use crate::mesh::Door;
use crate::port::Halt;

/// How long a rank has to leave a step once its epoch has ended. One that does only waited. A GPU of
/// a group gets a whole time-out, as it must first be freed from its peers.
const GRACE: Duration = Duration::from_millis(500);
/// A GPU's launch may be compiling a kernel, so it gets this many time-outs while a thread works.
const COMPILING: u32 = 15;

/// What the device's thread shows of itself.
#[derive(Default)]
pub struct Pulse {
    /// Odd during a call.
    calls: AtomicU64,
    launching: AtomicBool,
    pub patience_ms: AtomicU64,
    /// Whether steps are computed by this process's own threads.
    pub on_host: AtomicBool,
}

impl Pulse {
    /// Launches a step, which must not hang.
    pub fn watched_launch<T>(&self, call: impl FnOnce() -> T) -> T {
        self.launching.store(true, Relaxed);
        let result = self.watched(call);
        self.launching.store(false, Relaxed);
        result
    }

    /// Makes a call that must not hang.
    pub fn watched<T>(&self, call: impl FnOnce() -> T) -> T {
        let calls = self.calls.load(Relaxed);
        self.calls.store(calls + 1, Relaxed);
        let result = call();
        self.calls.store(calls + 2, Relaxed);
        result
    }
}

/// Runs until a step is stuck. Time is counted in ticks, so a process that stood still loses none.
pub async fn watch(pulse: Arc<Pulse>, door: &Door, reports: &mpsc::Sender<report::Kind>) -> Halt {
    let (mut ticks, mut seen, mut still) = (interval(HEARTBEAT), 0, Duration::ZERO);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        // If there is no room, other reports are on their way.
        let _ = reports.try_send(report::Kind::Heartbeat(Nothing {}));
        let (calls, on_host) = (pulse.calls.load(Relaxed), pulse.on_host.load(Relaxed));
        let mesh = door.current().borrow().clone();
        if std::mem::replace(&mut seen, calls) != calls
            || calls.is_multiple_of(2)
            || mesh.as_ref().is_some_and(|mesh| mesh.is_waiting())
            || (on_host && some_thread_works())
        {
            still = Duration::ZERO;
            continue;
        }
        let compiling = pulse.launching.load(Relaxed) && !on_host && some_thread_works();
        still += if compiling { HEARTBEAT / COMPILING } else { HEARTBEAT };
        let patience = Duration::from_millis(pulse.patience_ms.load(Relaxed));
        let grace = if on_host || mesh.is_none() { GRACE } else { patience };
        if still >= patience + grace {
            return Halt::Stuck(patience);
        } else if still >= patience {
            door.end("a step made no progress");
        }
    }
}

/// Whether any thread but the caller's and the runtime's is runnable or reading a disk. True if that cannot be told.
fn some_thread_works() -> bool {
    let Ok(threads) = std::fs::read_dir("/proc/self/task") else { return true };
    let stats =
        threads.flatten().flat_map(|entry| std::fs::read_to_string(entry.path().join("stat")));
    let works = |stat: &String| {
        stat.rsplit_once(") ").is_some_and(|(_, fields)| fields.starts_with(['R', 'D']))
    };
    let is_runtimes = |stat: &String| stat.contains("(tokio");
    let own = std::fs::read_link("/proc/thread-self").unwrap_or_default();
    let own = format!("{} ", own.file_name().unwrap_or_default().display());
    stats.filter(|stat| !stat.starts_with(&own) && !is_runtimes(stat)).any(|stat| works(&stat))
}
