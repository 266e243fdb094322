//! Finds a step that is stuck.
//!
//! The device's thread only counts its calls of the engine. A call that outlasts a tick is still alive
//! if it waits for a peer, or if the host does the arithmetic and has got through an operation. It is given
//! much longer while a thread is at work or waits for a core or the disk, as one on the CPU may be
//! slow and a GPU's launch may compile. A GPU's host may spin while it waits, which counts for nothing.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use baton_proto::HEARTBEAT;
use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval};

use crate::Health;
use crate::experts::Tally;
use crate::mesh::Door;
use crate::port::Halt;

/// How long a rank has to leave a step once its epoch has ended. One that does only waited. A GPU of
/// a group gets a whole time-out, as it must first be freed from its peers.
const GRACE: Duration = Duration::from_millis(500);
/// The time-outs that a call gets while a thread works.
const WORKING: u32 = 15;

/// What the device's thread shows of itself.
#[derive(Default)]
pub struct Pulse {
    /// Odd during a call.
    calls: AtomicU64,
    launching: AtomicBool,
    pub patience_ms: AtomicU64,
    /// Whether steps are computed by this process's own threads.
    pub on_host: AtomicBool,
    pub health: watch::Sender<Health>,
    /// Set while it serves a model that has experts.
    pub experts: watch::Sender<Option<Tally>>,
}

impl Pulse {
    pub fn new(health: watch::Sender<Health>) -> Self {
        Self { health, ..Self::default() }
    }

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
///
/// In a group the requests move after one time-out, before it is known which rank is to blame.
pub async fn watch(pulse: &Pulse, door: &Door) -> Halt {
    let (mut ticks, mut seen, mut still) = (interval(HEARTBEAT), (0, 0), Duration::ZERO);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let (calls, on_host) = (pulse.calls.load(Relaxed), pulse.on_host.load(Relaxed));
        let progress = (calls, if on_host { baton_model::operations_run() } else { 0 });
        let mesh = door.current().borrow().clone();
        if std::mem::replace(&mut seen, progress) != progress
            || calls.is_multiple_of(2)
            || mesh.as_ref().is_some_and(|mesh| mesh.is_waiting())
        {
            still = Duration::ZERO;
        } else if (on_host || pulse.launching.load(Relaxed)) && some_thread_works() {
            still += HEARTBEAT / WORKING;
        } else {
            still += HEARTBEAT;
        }
        let patience = Duration::from_millis(pulse.patience_ms.load(Relaxed));
        let stuck = !still.is_zero() && still >= patience;
        pulse.health.send_modify(|health| health.stuck = stuck);
        if !stuck {
            continue;
        }
        let reason = Halt::Stuck(patience);
        if mesh.is_some_and(|mesh| mesh.stall(reason.to_string())) && !on_host {
            still = GRACE;
        } else if still >= patience + GRACE {
            return reason;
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
