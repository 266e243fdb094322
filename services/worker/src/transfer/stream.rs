//! Pages over gRPC. A copy is shared out over several connections, on each of which the sender's
//! reading, the network and the receiver's writing overlap.

use std::time::{Duration, Instant};

use baton_model::Span;
use baton_model::faults::{self, Point};
use futures::future::{join_all, try_join_all};
use tokio::task::spawn_blocking;

use super::explain;
use super::far::{Client, Far, greet};
use super::job::Job;

/// A message holds whole pages, as few as reach this.
pub const PIECE_BYTES: usize = 1 << 20;

/// One connection keeps about one core busy on each side.
const CONNECTIONS: usize = 6;

/// How late an injected fault makes a write.
const WRITE_DELAY: Duration = Duration::from_secs(1);

pub struct Lanes(Vec<Client>);

impl Lanes {
    pub async fn open(far: &Far) -> Result<Self, String> {
        try_join_all((0..CONNECTIONS).map(|_| greet(far.client()))).await.map(Self)
    }

    /// Gives the time that the copy took.
    pub async fn copy(&self, far: &Far, job: &Job) -> Result<Duration, String> {
        let (began, pages) = (Instant::now(), job.to.len());
        let piece = PIECE_BYTES.div_ceil(far.page_bytes());
        let shares = job.split(pages.div_ceil(CONNECTIONS).max(piece));
        let lanes = shares
            .zip(&self.0)
            .map(|(job, client)| tokio::spawn(lane(client.clone(), far.clone(), job)));
        // All are waited for, as one that was left behind could still write.
        for outcome in join_all(lanes).await {
            outcome.map_err(|panic| panic.to_string())??;
        }
        Ok(began.elapsed())
    }
}

async fn lane(mut client: Client, far: Far, job: Job) -> Result<(), String> {
    let (size, mut left) = (far.page_bytes(), &job.to[..]);
    let injected = |point| faults::strikes(point, far.rank, job.to.len());
    let asking = async {
        if injected(Point::StreamStalls) {
            std::future::pending::<()>().await;
        }
        client.read(far.ask(&job.from)).await
    };
    let mut pieces = far.wait(&job.stop, asking).await?.map_err(explain)?.into_inner();
    while let Some(piece) = far.wait(&job.stop, pieces.message()).await?.map_err(explain)? {
        let pages =
            left.split_off(..piece.data.len() / size).ok_or("too many pages came")?.to_vec();
        let (store, heads, late) =
            (far.store.clone(), far.heads.clone(), injected(Point::WriteDelayed));
        let written = spawn_blocking(move || {
            if late {
                tracing::warn!("delaying a write");
                std::thread::sleep(WRITE_DELAY);
            }
            store.write(Span { pages: &pages, heads }, &piece.data)
        });
        written.await.map_err(|panic| panic.to_string())?.map_err(|error| error.to_string())?;
    }
    left.is_empty()
        .then_some(())
        .ok_or_else(|| format!("the stream ended {} pages short", left.len()))
}
