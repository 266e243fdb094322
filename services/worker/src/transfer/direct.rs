//! Pages from device to device, by a mapping or a communicator. A thread of the link's own sets that
//! up, makes every call on it and frees it, as all three may block.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use baton_model::{DirectStore, Error, Page, PageStore};
use baton_proto::v1::cluster::{Ask, Exporting, Standing, ask};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use super::explain;
use super::far::Far;
use super::job::{Job, Stop};

/// The most that one call of a communicator moves, so that a slow network still shows progress.
const CALL_BYTES: usize = 1 << 30;

/// How long a communicator may take to form, and to move its first page.
const JOIN_PATIENCE: Duration = Duration::from_mins(1);

type Copier = Box<dyn FnMut(&Job) -> baton_model::Result<()>>;

pub fn direct(store: &dyn PageStore) -> baton_model::Result<&dyn DirectStore> {
    store.direct().ok_or_else(|| Error::Device("the device does not have it".into()))
}

/// Ends a pair's waits, at the latest when it is dropped.
#[derive(Default)]
pub struct Breaker(Arc<AtomicBool>);

impl Breaker {
    pub fn flag(&self) -> Arc<AtomicBool> {
        self.0.clone()
    }

    fn trip(&self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

impl Drop for Breaker {
    fn drop(&mut self) {
        self.trip();
    }
}

/// Answers once for its set-up, and then once for each job.
pub struct Thread {
    jobs: mpsc::Sender<Job>,
    answers: mpsc::Receiver<baton_model::Result<Duration>>,
}

impl Thread {
    fn start(set_up: impl FnOnce() -> baton_model::Result<Copier> + Send + 'static) -> Self {
        let ((jobs, mut inbox), (outbox, answers)) = (mpsc::channel(1), mpsc::channel(1));
        std::thread::spawn(move || {
            let mut copy = match set_up() {
                Ok(copy) => copy,
                Err(error) => return drop(outbox.blocking_send(Err(error))),
            };
            let mut answer = Ok(Duration::ZERO);
            while let Some(job) =
                outbox.blocking_send(answer).ok().and_then(|()| inbox.blocking_recv())
            {
                let began = Instant::now();
                answer = copy(&job).map(|()| began.elapsed());
            }
        });
        Self { jobs, answers }
    }

    /// Maps the sender's cache.
    pub async fn attach(far: &Far) -> Result<Self, String> {
        let exported =
            far.control.clone().export(Exporting { state: far.state }).await.map_err(explain)?;
        let far = far.clone();
        let mut thread = Self::start(move || {
            let remote = direct(far.store.as_ref())?.attach(&exported.get_ref().handle)?;
            Ok(Box::new(move |job| remote.pull(far.span(&job.from), &job.to)))
        });
        thread.answer().await.map(|_| thread)
    }

    /// Gives the time that the device's call took.
    pub async fn copy(&mut self, job: Job) -> Result<Duration, String> {
        // A thread that has ended gives no answer.
        drop(self.jobs.send(job).await);
        self.answer().await
    }

    async fn answer(&mut self) -> Result<Duration, String> {
        self.answers.recv().await.ok_or("its thread has ended")?.map_err(|error| error.to_string())
    }
}

/// The receiving end of a communicator. What has been asked for is always received, or else the
/// communicator is broken.
pub struct Couple {
    thread: Thread,
    breaker: Breaker,
    asks: mpsc::Sender<Ask>,
    failures: Streaming<Standing>,
}

impl Couple {
    /// Forms it, and proves it by draining one page.
    pub async fn join(far: &Far) -> Result<Self, String> {
        let store = far.store.clone();
        let invited = spawn_blocking(move || direct(store.as_ref())?.invite()).await;
        let invitation =
            invited.map_err(|panic| panic.to_string())?.map_err(|error| error.to_string())?;
        let (asks, outbox) = mpsc::channel(1);
        drop(asks.try_send(Ask {
            kind: Some(ask::Kind::Invitation(invitation.clone())),
            state: far.state,
        }));
        let called = far.control.clone().couple(ReceiverStream::new(outbox)).await;
        let (failures, breaker) = (called.map_err(explain)?.into_inner(), Breaker::default());
        let (own, broken) = (far.clone(), breaker.flag());
        let thread = Thread::start(move || {
            let mut pair = direct(own.store.as_ref())?.join(&invitation, false, broken)?;
            Ok(Box::new(move |job| pair.receive(own.span(&job.to), !job.stop.is_set())))
        });
        let mut couple = Self { thread, breaker, asks, failures };
        couple.answer(JOIN_PATIENCE).await?;
        let probe =
            Job { state: far.state, from: vec![Page(0)], to: vec![Page(0)], stop: Stop::new().1 };
        couple.call(far, probe, JOIN_PATIENCE).await.map(|_| couple)
    }

    /// Gives the time that the device's calls took.
    pub async fn copy(&mut self, far: &Far, job: &Job) -> Result<Duration, String> {
        let mut took = Duration::ZERO;
        let parts = job.split(CALL_BYTES.div_ceil(far.page_bytes()));
        for part in parts.take_while(|part| !part.stop.is_set()) {
            took += self.call(far, part, far.patience).await?;
        }
        Ok(took)
    }

    async fn call(&mut self, far: &Far, job: Job, patience: Duration) -> Result<Duration, String> {
        let ask = Ask { kind: Some(ask::Kind::Send(far.ask(&job.from))), state: far.state };
        self.asks.send(ask).await.or(Err("the sender hung up"))?;
        drop(self.thread.jobs.send(job).await);
        self.answer(patience).await
    }

    /// Waits for the thread, and frees it if the sender fails or stalls.
    async fn answer(&mut self, patience: Duration) -> Result<Duration, String> {
        let failure = tokio::select! {
            biased;
            answer = self.thread.answer() => return answer,
            heard = timeout(patience, self.failures.message()) => match heard {
                Ok(heard) => heard.map_or_else(explain, |_| "the sender hung up".into()),
                Err(_) => format!("no progress in {patience:?}"),
            },
        };
        self.breaker.trip();
        drop(self.thread.answer().await);
        Err(failure)
    }
}
