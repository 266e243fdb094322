//! The one path of every request: validate it away from the streams, submit it, stream its reply.

use std::num::NonZero;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use baton_coordinator::{Events, Handle};
use futures::{Stream, StreamExt};
use tokio::sync::Semaphore;

use crate::delta::Delta;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::request::Valid;
use crate::transcript::Transcript;

/// Work on up to this many bytes takes a fraction of a millisecond, less than is worth a thread.
const INLINE_BYTES: usize = 16 << 10;

/// What both protocols share.
pub struct Gateway {
    pub model: Arc<Model>,
    pub cluster: Handle,
    /// In seconds of Unix time.
    pub started: i64,
    /// Bounds the threads, and so the memory, that large requests take at once.
    heavy_work: Arc<Semaphore>,
}

impl Gateway {
    pub fn new(model: Model, cluster: Handle) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        let (heavy_work, started) =
            (Semaphore::new(cores).into(), jiff::Timestamp::now().as_second());
        Self { model: Arc::new(model), cluster, started, heavy_work }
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
        let permit = self.heavy_work.clone().acquire_owned().await;
        let (model, span) = (self.model.clone(), tracing::Span::current());
        let task = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            span.in_scope(|| work(&model))
        });
        task.await.map_err(|_| Error::Internal("the request could not be processed".into()))?
    }

    /// Queues a request, or says why the cluster will not take it.
    pub async fn generate(&self, request: Valid) -> Result<Generation> {
        let (job, transcript) = Transcript::begin(self.model.clone(), request);
        Ok(Generation { events: Some(self.cluster.submit(job).await?), transcript })
    }
}

/// A reply's deltas. The last item has a finish or is an error. Dropping it cancels the job.
pub struct Generation {
    /// None once the reply has ended, which frees a job that a stop string cut short.
    events: Option<Events>,
    transcript: Transcript,
}

impl Stream for Generation {
    type Item = Result<Delta>;

    /// Joins the events that are waiting, and never waits for more.
    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { events, transcript } = self.get_mut();
        while let Some(source) = events
            && let Poll::Ready(Some(event)) = source.poll_next_unpin(context)
        {
            transcript.apply(event);
            if transcript.ended() {
                transcript.time(source.timing());
                *events = None;
            }
        }
        match transcript.take() {
            None if events.is_some() => Poll::Pending,
            item => Poll::Ready(item),
        }
    }
}
