//! The one path of every request: validate it away from the streams, submit it, stream its reply.

use std::num::NonZero;
use std::sync::Arc;
use std::time::Instant;

use baton_coordinator::{Handle, Job};
use futures::future::try_join_all;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::MAX_REQUEST_BYTES;
use crate::error::{Error, Result};
use crate::generation::{Choice, Generation};
use crate::metrics::{Meter, Requests};
use crate::model::Model;
use crate::request::{Tokenized, Valid};
use crate::transcript::Transcript;

/// From one choice's seed to the next's. Large, so that requests with nearby seeds share no draws.
const SEED_STRIDE: u64 = 0xd1b5_4a32_d192_ed03;

/// Work on up to this many bytes takes a fraction of a millisecond, less than is worth a thread.
const INLINE_BYTES: usize = 16 << 10;

/// Parsing and tokenizing can take sixty times a request's size in memory.
const HEAVY_BYTES: usize = 2 * MAX_REQUEST_BYTES;

/// What both protocols share.
pub struct Gateway {
    pub model: Arc<Model>,
    pub cluster: Handle,
    /// In seconds of Unix time.
    pub started: i64,
    pub max_request_bytes: usize,
    pub metrics: Arc<Requests>,
    heavy_work: HeavyWork,
    /// Apart, so that grammars that are slow to compile hold up no long prompt.
    grammar_work: HeavyWork,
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
    pub fn new(model: Model, cluster: Handle, max_request_bytes: usize) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        let [heavy_work, grammar_work] = [cores; 2].map(HeavyWork::new);
        let started = jiff::Timestamp::now().as_second();
        let metrics = Arc::new(Requests::new(&model.name));
        Self {
            model: Arc::new(model),
            cluster,
            started,
            max_request_bytes,
            metrics,
            heavy_work,
            grammar_work,
        }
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
        self.compute_aside(self.heavy_work.admit(bytes).await, work).await
    }

    async fn compute_aside<T: Send + 'static>(
        &self,
        permit: OwnedSemaphorePermit,
        work: impl FnOnce(&Model) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (model, span) = (self.model.clone(), tracing::Span::current());
        let task = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            span.in_scope(|| work(&model))
        });
        task.await.map_err(|_| Error::Internal("the request could not be processed".into()))?
    }

    /// Queues every choice of a request, or none, and then says why.
    pub async fn generate(&self, mut request: Valid, arrived: Instant) -> Result<Generation> {
        if let Some(grammar) = request.job.rules.grammar.clone() {
            let field = request.style.grammar_field;
            // However short it is, it may be slow to compile.
            let permit = self.grammar_work.admit(grammar.len()).await;
            self.compute_aside(permit, move |model| model.checker.check(field, &grammar)).await?;
        }
        let prompts = std::mem::take(&mut request.prompts);
        let prompt_tokens = prompts.iter().map(|prompt| prompt.ids.len() as u32).sum();
        let firsts = (0..).step_by(request.n as usize);
        let start = |(prompt, first)| self.choices(&request, prompt, first, arrived);
        let choices = try_join_all(prompts.into_iter().zip(firsts).map(start)).await?;
        Ok(Generation::new(choices.into_iter().flatten().collect(), request.n, prompt_tokens))
    }

    /// Queues the choices of one prompt. The others wait for the first to put it in the prefix cache.
    async fn choices(
        &self,
        request: &Valid,
        Tokenized { ids, text }: Tokenized,
        first: u32,
        arrived: Instant,
    ) -> Result<Vec<Choice>> {
        let seed = request.seed.unwrap_or_else(|| fastrand::u64(..));
        let room = |context: u32| context.saturating_sub(ids.len() as u32).max(1);
        let context = || self.cluster.status().borrow().coordinator.admits;
        let by_default = || Some(self.model.max_tokens?.min(room(context()?)));
        let max_tokens = request.job.max_tokens.or_else(by_default);
        let submit = async |choice: u32| {
            let mut job = Job { prompt: ids.clone(), max_tokens, ..request.job.clone() };
            job.sampling.seed = seed.wrapping_add(SEED_STRIDE.wrapping_mul(choice.into()));
            let (model, style) = (self.model.clone(), request.style.clone());
            let transcript = Transcript::new(model, style, &job, text.as_deref());
            let (index, span) = (first + choice, job.span.clone());
            let events = self.cluster.submit(job).await;
            let events = Some(events.inspect_err(|why| self.metrics.refused(why, &span))?);
            let span = if index == 0 { span } else { tracing::Span::none() };
            let meter = Meter::new(self.metrics.clone(), arrived, ids.len(), span);
            Ok::<_, Error>(Choice { index, events, transcript, meter })
        };
        let mut choices = vec![submit(0).await?];
        if request.n > 1 {
            choices[0].prefilled().await?;
            choices.extend(try_join_all((1..request.n).map(&submit)).await?);
        }
        Ok(choices)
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
