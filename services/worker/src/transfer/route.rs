//! A link's transport: the first that really works between its two workers. One that has failed to
//! set up is not tried again.

use std::time::Duration;

use baton_model::Transport;
use tokio::time::sleep;

use super::direct::{Couple, Thread};
use super::far::{Far, greet};
use super::job::{Job, STOPPED};
use super::stream::Lanes;
use crate::link::{FIRST_RETRY, LAST_RETRY};

pub enum Route {
    Ipc(Thread),
    Nccl(Box<Couple>),
    Grpc(Lanes),
}

impl Route {
    /// Waits until the peer answers, and leaves the transport that works at the head of `untried`.
    pub async fn find(far: &Far, untried: &mut Vec<Transport>) -> Result<Self, String> {
        let (address, mut pause) = (&far.peer.address, FIRST_RETRY);
        while let Err(error) = greet(far.control.clone()).await {
            if pause == LAST_RETRY / 2 {
                tracing::warn!(
                    "cannot reach the prefill worker at {address} (its --advertise): {error}"
                );
            }
            sleep(pause).await;
            pause = if pause == FIRST_RETRY { LAST_RETRY / 2 } else { LAST_RETRY };
        }
        let mut reasons = Vec::new();
        while let Some(&transport) = untried.first() {
            let tried = match transport {
                Transport::Ipc => Thread::attach(far).await.map(Self::Ipc),
                Transport::Nccl => Couple::join(far).await.map(Box::new).map(Self::Nccl),
                Transport::Grpc => Lanes::open(far).await.map(Self::Grpc),
            };
            let Err(reason) = tried else { return tried };
            tracing::info!("passed over {transport} for pages from {address}: {reason}");
            reasons.push(format!("{transport}: {reason}"));
            untried.remove(0);
        }
        Err(format!("no transport works ({})", reasons.join("; ")))
    }

    /// Gives the time of the copy itself, and returns only when it can write no more.
    pub async fn copy(&mut self, far: &Far, job: Job) -> Result<Duration, String> {
        let stop = job.stop.clone();
        let took = match self {
            _ if stop.is_set() => Duration::ZERO,
            Self::Ipc(thread) => thread.copy(job).await?,
            Self::Nccl(couple) => couple.copy(far, &job).await?,
            Self::Grpc(lanes) => lanes.copy(far, &job).await?,
        };
        if stop.is_set() { Err(STOPPED.into()) } else { Ok(took) }
    }
}
