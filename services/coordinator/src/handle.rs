//! How the rest of the process reaches the coordinator's actor.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::sync::{mpsc, oneshot, watch};
use tokio_stream::Stream;

use crate::actor::{Command, Origin};
use crate::{Event, Failure, Job, Refusal, Serving, Status, Timing};

/// Submits jobs and watches the cluster. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Handle {
    pub(crate) mailbox: mpsc::Sender<Command>,
    pub(crate) serving: watch::Receiver<Option<Serving>>,
    pub(crate) status: watch::Receiver<Status>,
}

impl Handle {
    /// Queues a job or refuses it, without waiting for any worker.
    pub async fn submit(&self, job: Job) -> Result<Events, Refusal> {
        self.enqueue(job, Origin::Client).await
    }

    pub(crate) async fn enqueue(&self, job: Job, origin: Origin) -> Result<Events, Refusal> {
        let (reply, answer) = oneshot::channel();
        let command = Command::Submit(job, origin, reply);
        self.mailbox.send(command).await.map_err(|_| Refusal::NotReady)?;
        let (id, events, timing) = answer.await.map_err(|_| Refusal::NotReady)??;
        Ok(Events { id, events, timing, mailbox: self.mailbox.clone(), ended: false })
    }

    /// Waits until the coordinator has done all that was asked of it before. False if it has stopped.
    pub async fn ping(&self) -> bool {
        let (reply, answer) = oneshot::channel();
        self.mailbox.send(Command::Ping(reply)).await.is_ok() && answer.await.is_ok()
    }

    /// Set while requests can be served. Changes only as workers come and go.
    pub fn serving(&self) -> watch::Receiver<Option<Serving>> {
        self.serving.clone()
    }

    /// The whole cluster. Changes with most steps.
    pub fn status(&self) -> watch::Receiver<Status> {
        self.status.clone()
    }
}

/// A job's events, of which the last is always [`Event::End`]. Dropping it cancels the job.
///
/// Events wait here for a slow reader, so it delays nobody and holds at most its own output.
#[derive(Debug)]
pub struct Events {
    id: u64,
    events: mpsc::Receiver<Event>,
    timing: watch::Receiver<Timing>,
    mailbox: mpsc::Sender<Command>,
    ended: bool,
}

impl Events {
    /// Where the job's time has gone, at least up to the last event taken.
    pub fn timing(&self) -> Timing {
        *self.timing.borrow()
    }
}

impl Stream for Events {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Event>> {
        if self.ended {
            return Poll::Ready(None);
        }
        let event = ready!(self.events.poll_recv(context));
        let event = event.unwrap_or(Event::End(Err(Failure::Stopped)));
        self.ended = matches!(event, Event::End(_));
        Poll::Ready(Some(event))
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        if !self.ended {
            // If the mailbox is full, the job is cancelled when its next event finds no reader.
            let _ = self.mailbox.try_send(Command::Cancel(self.id));
        }
    }
}
