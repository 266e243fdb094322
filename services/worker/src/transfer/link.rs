//! One generation worker's way to one prefill worker: a task that finds a transport, and then makes
//! one copy at a time.
//!
//! A copy has a deadline for progress, and none for its wait in line. One that fails breaks the
//! link, which fails those behind it at once and is set up again.

use std::time::Duration;

use baton_model::Transport;
use baton_proto::v1::cluster::{Copied, Lease, Paired, paired::State, report};
use tokio::sync::{mpsc, oneshot};

use super::explain;
use super::far::Far;
use super::job::{Job, STOPPED, Stop};
use super::route::Route;

type Queued = (Job, oneshot::Sender<Result<Duration, String>>);

/// The task ends, and frees its transport, when the last clone is dropped.
#[derive(Clone)]
pub struct Link {
    far: Far,
    jobs: mpsc::Sender<Queued>,
}

impl Link {
    pub fn start(far: Far, reports: mpsc::Sender<report::Kind>) -> Self {
        let (jobs, inbox) = mpsc::channel(1);
        tokio::spawn(keep(far.clone(), inbox, reports));
        Self { far, jobs }
    }

    /// Returns only when the copy can write no more.
    pub async fn copy(&self, job: Job) -> Result<Copied, String> {
        let bytes = (job.to.len() * self.far.page_bytes()) as u64;
        let (reply, answer) = oneshot::channel();
        drop(self.jobs.send((job, reply)).await);
        let took = answer.await.or(Err("the link is down"))??;
        Ok(Copied { sender: self.far.peer.incarnation, bytes, micros: took.as_micros() as u64 })
    }

    pub async fn check(&self, number: u64, stop: &Stop) -> Result<(), String> {
        let mut client = self.far.control.clone();
        let standing =
            self.far.wait(stop, client.check(Lease { number })).await?.map_err(explain)?;
        standing.get_ref().stands.then_some(()).ok_or_else(|| "its lease has ended".into())
    }
}

async fn keep(
    far: Far,
    mut inbox: mpsc::Receiver<Queued>,
    reports: mpsc::Sender<report::Kind>,
) -> Option<()> {
    let incarnation = far.peer.incarnation;
    let tell =
        async |state| reports.send(report::Kind::Paired(Paired { incarnation, state })).await.ok();
    let mut untried: Vec<Transport> =
        far.peer.transports.iter().filter_map(|name| name.parse().ok()).collect();
    loop {
        let found = tokio::select! {
            biased;
            () = async { while inbox.recv().await.is_some() {} } => return None,
            found = Route::find(&far, &mut untried) => found,
        };
        let mut route = match found {
            Ok(route) => route,
            Err(error) => return tell(Some(State::Error(error))).await,
        };
        tell(Some(State::Transport(untried[0].to_string()))).await?;
        loop {
            let (job, reply) = inbox.recv().await?;
            let outcome = route.copy(&far, job).await;
            let broke = outcome.as_ref().is_err_and(|error| error != STOPPED);
            if broke {
                tell(None).await;
            }
            drop(reply.send(outcome));
            if broke {
                break;
            }
        }
    }
}
