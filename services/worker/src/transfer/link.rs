//! One generation worker's way to one prefill worker: a task that finds a transport for pages and
//! one for states, as far as it pulls either, and then makes one copy at a time.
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

/// With the index of its [`Far`].
type Queued = (usize, Job, oneshot::Sender<Result<Duration, String>>);

/// The task ends, and frees its transport, when the last clone is dropped.
#[derive(Clone)]
pub struct Link {
    fars: Vec<Far>,
    jobs: mpsc::Sender<Queued>,
}

impl Link {
    pub fn start(fars: Vec<Far>, reports: mpsc::Sender<report::Kind>) -> Self {
        let (jobs, inbox) = mpsc::channel(1);
        tokio::spawn(keep(fars.clone(), inbox, reports));
        Self { fars, jobs }
    }

    /// Copies its heads of each job. Returns only when it can write no more.
    pub async fn copy(&self, jobs: &[Job]) -> Result<Copied, String> {
        let mut copied = Copied { sender: self.fars[0].peer.incarnation, ..Copied::default() };
        for job in jobs {
            let Some(index) = self.fars.iter().position(|far| far.state == job.state) else {
                continue;
            };
            let (reply, answer) = oneshot::channel();
            drop(self.jobs.send((index, job.clone(), reply)).await);
            copied.micros += answer.await.or(Err("the link is down"))??.as_micros() as u64;
            copied.bytes += (job.to.len() * self.fars[index].page_bytes()) as u64;
        }
        Ok(copied)
    }

    pub async fn check(&self, number: u64, stop: &Stop) -> Result<(), String> {
        let (far, mut client) = (&self.fars[0], self.fars[0].control.clone());
        let standing = far.wait(stop, client.check(Lease { number })).await?.map_err(explain)?;
        standing.get_ref().stands.then_some(()).ok_or_else(|| "its lease has ended".into())
    }
}

async fn keep(
    fars: Vec<Far>,
    mut inbox: mpsc::Receiver<Queued>,
    reports: mpsc::Sender<report::Kind>,
) -> Option<()> {
    let incarnation = fars[0].peer.incarnation;
    let tell =
        async |state| reports.send(report::Kind::Paired(Paired { incarnation, state })).await.ok();
    let mut untried: Vec<Transport> =
        fars[0].peer.transports.iter().filter_map(|name| name.parse().ok()).collect();
    loop {
        let found = tokio::select! {
            biased;
            () = async { while inbox.recv().await.is_some() {} } => return None,
            found = find_routes(&fars, &mut untried) => found,
        };
        let mut routes = match found {
            Ok(routes) => routes,
            Err(error) => return tell(Some(State::Error(error))).await,
        };
        tell(Some(State::Transport(untried[0].to_string()))).await?;
        loop {
            let (index, job, reply) = inbox.recv().await?;
            let outcome = routes[index].copy(&fars[index], job).await;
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

async fn find_routes(fars: &[Far], untried: &mut Vec<Transport>) -> Result<Vec<Route>, String> {
    let mut routes = Vec::new();
    for far in fars {
        routes.push(Route::find(far, untried).await?);
    }
    Ok(routes)
}
