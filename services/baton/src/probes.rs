//! The port for an orchestrator's probes. It has a thread and a runtime of its own and answers from
//! the last look at the process, so a probe waits for nothing that requests wait for.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use serde::{Deserialize, Serialize};

/// The time between looks.
pub const LOOK: Duration = Duration::from_millis(100);
/// A process that cannot look at itself for so long is neither live nor ready.
const STALE: Duration = Duration::from_secs(20);

/// What the probes ask.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Vitals {
    /// It has loaded what it needs.
    pub started: bool,
    /// It should be sent work.
    pub ready: bool,
    /// It should be restarted.
    pub stuck: bool,
}

/// Where a process shows its vitals.
#[derive(Clone)]
pub struct Probes(Arc<Mutex<(Vitals, Option<Instant>)>>);

impl Probes {
    /// Starts to answer at `address`, if there is one, and prints where.
    pub fn open(address: Option<&str>) -> Result<Self> {
        let probes = Self(Arc::default());
        let Some(address) = address else { return Ok(probes) };
        let listener = std::net::TcpListener::bind(address)
            .with_context(|| format!("cannot listen on {address} (set by --probes)"))?;
        listener.set_nonblocking(true)?;
        println!("  Probes    http://{}", listener.local_addr()?);
        let probe = |passes: fn(Vitals) -> bool| {
            let probes = probes.clone();
            get(async move || match passes(probes.at(Instant::now())) {
                true => StatusCode::OK,
                false => StatusCode::SERVICE_UNAVAILABLE,
            })
        };
        let routes = Router::new()
            .route("/startupz", probe(|vitals| vitals.started))
            .route("/readyz", probe(|vitals| vitals.ready && !vitals.stuck))
            .route("/livez", probe(|vitals| !vitals.stuck));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let serve =
            async { axum::serve(tokio::net::TcpListener::from_std(listener)?, routes).await };
        // By this name the watchdog knows that it does not compute.
        std::thread::Builder::new()
            .name("tokio-probes".into())
            .spawn(move || runtime.block_on(serve))?;
        Ok(probes)
    }

    pub fn show(&self, vitals: Vitals) {
        *self.0.lock().expect("nothing panics while it holds them") =
            (vitals, Some(Instant::now()));
    }

    fn at(&self, now: Instant) -> Vitals {
        let (vitals, shown) = *self.0.lock().expect("as for `show`");
        Vitals { stuck: vitals.stuck || shown.is_some_and(|shown| now > shown + STALE), ..vitals }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_that_has_stopped_looking_at_itself_is_stuck() {
        let (probes, later) = (Probes::open(None).unwrap(), Instant::now() + 2 * STALE);
        assert!(!probes.at(later).stuck, "it may be starting");
        probes.show(Vitals::default());
        assert!(!probes.at(Instant::now()).stuck && probes.at(later).stuck);
    }
}
