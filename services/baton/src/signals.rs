//! How a server is stopped. SIGTERM asks it to drain; Ctrl-C, or a second SIGTERM, ends it at once.
//! Neither is a failure.

use std::time::Duration;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// Runs `work`, which is to end soon after the token that it is given is cancelled.
pub async fn until_signal<F>(work: impl FnOnce(CancellationToken) -> F) -> Result<()>
where
    F: Future<Output = Result<()>>,
{
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let drain = CancellationToken::new();
    let terminated_twice = async {
        terminate.recv().await;
        drain.cancel();
        terminate.recv().await
    };
    tokio::select! {
        biased;
        _ = interrupt.recv() => Ok(()),
        _ = terminated_twice => Ok(()),
        result = work(drain.clone()) => result,
    }
}

/// Waits until a drain has lasted for so many seconds.
pub async fn overdue(drain: &CancellationToken, seconds: u32) {
    drain.cancelled().await;
    tokio::time::sleep(Duration::from_secs(seconds.into())).await;
    tracing::warn!("the drain has taken {seconds} s (--drain-timeout), and is cut short");
}
