//! The one path of every request: validate it away from the streams, submit it, stream its reply.

use std::num::NonZero;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use baton_coordinator::{Events, Handle};
use futures::{Stream, StreamExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::MAX_REQUEST_BYTES;
use crate::delta::Delta;
use crate::error::{Error, Result};
use crate::metrics::{Meter, Requests};
use crate::model::Model;
use crate::request::Valid;
use crate::transcript::Transcript;

/// Work on up to this many bytes takes a fraction of a millisecond, less than is worth a thread.
const INLINE_BYTES: usize = 16 << 10;

/// Parsing and tokenizing can take fifty times a request's size in memory.
const HEAVY_BYTES: usize = 2 * MAX_REQUEST_BYTES;

/// What both protocols share.
pub struct Gateway {
    pub model: Arc<Model>,
    pub cluster: Handle,
    /// In seconds of Unix time.
    pub started: i64,
    pub metrics: Arc<Requests>,
    heavy_work: HeavyWork,
}

/// Bounds the large requests that are worked on at once: one a core, and [`HEAVY_BYTES`] in all.
struct HeavyWork {
    bytes: Arc<Semaphore>,
    cores: usize,
}

impl HeavyWork {
    fn new(cores: usize) -> Self {
        Self { bytes: Semaphore::new(HEAVY_BYTES).into(), cores }
    }

    async fn admit(&self, bytes: usize) -> OwnedSemaphorePermit {
        let share = bytes.min(MAX_REQUEST_BYTES).max(HEAVY_BYTES / self.cores);
        self.bytes.clone().acquire_many_owned(share as u32).await.expect("it is never closed")
    }
}

impl Gateway {
    pub fn new(model: Model, cluster: Handle) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        let (heavy_work, started) = (HeavyWork::new(cores), jiff::Timestamp::now().as_second());
        let metrics = Arc::new(Requests::new(&model.name));
        Self { model: Arc::new(model), cluster, started, metrics, heavy_work }
    }

    /// The most tokens in a prompt and its reply together. None while nothing can be served.
    pub fn context(&self) -> Option<u32> {
        self.cluster.serving().borrow().map(|serving| serving.context)
    }

    /// Runs `work` on about `bytes` of input: in place if they are few, or else on another thread,
    /// so that this one's streams keep flowing.
    pub async fn compute<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce(&Model) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if bytes <= INLINE_BYTES {
            return work(&self.model);
        }
        let permit = self.heavy_work.admit(bytes).await;
        let (model, span) = (self.model.clone(), tracing::Span::current());
        let task = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            span.in_scope(|| work(&model))
        });
        task.await.map_err(|_| Error::Internal("the request could not be processed".into()))?
    }

    /// Queues a request, or says why the cluster will not take it.
    pub async fn generate(&self, request: Valid, arrived: Instant) -> Result<Generation> {
        let (job, transcript) = Transcript::begin(self.model.clone(), request);
        let (prompt_tokens, span) = (job.prompt.len(), job.span.clone());
        let events = self.cluster.submit(job).await;
        let events = events.inspect_err(|why| self.metrics.refused(why, &span))?;
        let meter = Meter::new(self.metrics.clone(), arrived, prompt_tokens, span);
        Ok(Generation { events: Some(events), transcript, meter })
    }
}

/// A reply's deltas. The last item has a finish or is an error. Dropping it cancels the job.
pub struct Generation {
    /// None once the reply has ended, which frees a job that a stop string cut short.
    events: Option<Events>,
    transcript: Transcript,
    meter: Meter,
}

impl Stream for Generation {
    type Item = Result<Delta>;

    /// Joins the events that are waiting, and never waits for more.
    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { events, transcript, meter } = self.get_mut();
        while let Some(source) = events
            && let Poll::Ready(Some(event)) = source.poll_next_unpin(context)
        {
            meter.see(&event);
            transcript.apply(event);
            if transcript.ended() {
                let timing = source.timing();
                transcript.time(timing);
                meter.end(transcript.finish(), timing);
                *events = None;
            }
        }
        match transcript.take() {
            None if events.is_some() => Poll::Pending,
            item => Poll::Ready(item),
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn heavy_work_is_bounded_by_its_bytes_and_by_the_cores() {
        let at_once = |cores, bytes| {
            let work = HeavyWork::new(cores);
            std::iter::from_fn(|| work.admit(bytes).now_or_never()).collect::<Vec<_>>().len()
        };
        let sizes = [INLINE_BYTES + 1, 4 << 20, MAX_REQUEST_BYTES, usize::MAX];
        assert_eq!(sizes.map(|bytes| at_once(64, bytes)), [64, 8, 2, 2]);
        assert_eq!(sizes.map(|bytes| at_once(1, bytes)), [1; 4]);
    }
}
