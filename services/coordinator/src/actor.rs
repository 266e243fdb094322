//! The task that owns the [`Cluster`]: commands in, its actions out. It never waits on a worker or
//! on a reader, so neither can hold up the others.

use std::collections::HashMap;

use baton_proto::v1::cluster::{Hello, News, Order, report};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, timeout_at};

use crate::cluster::{Action, Cluster, LEADER, RequestId, WorkerId};
use crate::{Event, Handle, Job, Office, Refusal, Serving, Settings, Status, Timing};

const MAILBOX: usize = 1024;
/// Orders that may wait for a worker, which is owed only a few for each row, or for the leader.
pub const ORDERS: usize = 1 << 17;

/// Events that a job may have beside its tokens: its start, its scores and its end.
const OTHER_EVENTS: usize = 3;

/// The way to a worker. An error dismisses it.
pub type Orders = mpsc::Sender<Result<Order, tonic::Status>>;

type Accepted = (RequestId, mpsc::Receiver<Event>, watch::Receiver<Timing>);

/// Whose a job is.
pub enum Origin {
    Client,
    /// The queue is never too full for it, as it may be under way.
    Standby {
        open_ended: bool,
    },
}

pub enum Command {
    Submit(Job, Origin, oneshot::Sender<Result<Accepted, Refusal>>),
    Cancel(RequestId),
    Join(WorkerId, Hello, Orders),
    Report(WorkerId, report::Kind),
    Leave(WorkerId),
    Appoint(Office),
    /// The way to the leader, which then counts as the worker [`LEADER`].
    Follow(Orders),
    News(News, Option<Box<Status>>),
    Ping(oneshot::Sender<()>),
}

pub struct Actor {
    cluster: Cluster,
    mailbox: mpsc::Receiver<Command>,
    workers: HashMap<WorkerId, Orders>,
    readers: HashMap<RequestId, (mpsc::Sender<Event>, watch::Sender<Timing>)>,
    serving: watch::Sender<Option<Serving>>,
    status: watch::Sender<Status>,
}

impl Actor {
    pub fn new(settings: Settings) -> (Self, Handle) {
        let cluster = Cluster::new(settings);
        let (sender, mailbox) = mpsc::channel(MAILBOX);
        let (serving, status) = (watch::Sender::new(None), watch::Sender::new(cluster.status()));
        let handle =
            Handle { mailbox: sender, serving: serving.subscribe(), status: status.subscribe() };
        let (workers, readers) = Default::default();
        (Self { cluster, mailbox, workers, readers, serving, status }, handle)
    }

    pub async fn run(mut self) {
        let (mut commands, began) = (Vec::new(), Instant::now());
        loop {
            let receive = self.mailbox.recv_many(&mut commands, MAILBOX);
            let received = match self.cluster.deadline() {
                Some(deadline) => timeout_at(began + deadline, receive).await.ok(),
                None => Some(receive.await),
            };
            if received == Some(0) {
                return;
            }
            self.cluster.tick(began.elapsed());
            commands.drain(..).for_each(|command| self.obey(command));
            // First, so that whoever sees a job end also sees its pages free.
            self.publish();
            while self.act() {
                self.publish();
            }
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Submit(job, origin, reply) => {
                let answer = match origin {
                    Origin::Client => self.cluster.submit(job),
                    Origin::Standby { open_ended } => self.cluster.admit(job, open_ended),
                };
                let answer = answer.map(|(id, max_tokens)| {
                    let (reader, events) = mpsc::channel(max_tokens as usize + OTHER_EVENTS);
                    let (timer, timing) = watch::channel(Timing::default());
                    self.readers.insert(id, (reader, timer));
                    (id, events, timing)
                });
                if let Err(Ok((id, ..))) = reply.send(answer) {
                    self.cancel(id);
                }
            }
            Command::Cancel(id) => self.cancel(id),
            // The end of its stream sends the worker to look for the leader.
            Command::Join(..) if !self.cluster.leads() => {}
            Command::Join(id, hello, orders) => {
                self.workers.insert(id, orders);
                self.cluster.join(id, hello);
            }
            Command::Report(id, report) => self.cluster.report(id, report),
            Command::Leave(id) => self.leave(id),
            Command::Appoint(office) => {
                self.workers.clear();
                self.cluster.appoint(&office);
            }
            Command::Follow(orders) => drop(self.workers.insert(LEADER, orders)),
            // News that comes after the way there has overflowed is of requests since taken back.
            Command::News(..) if !self.workers.contains_key(&LEADER) => {}
            Command::News(news, status) => self.cluster.news(news, status.map(|status| *status)),
            Command::Ping(reply) => _ = reply.send(()),
        }
    }

    /// Carries out the cluster's actions, and says whether one that failed has changed the cluster.
    fn act(&mut self) -> bool {
        let mut changed = false;
        for (id, timing) in self.cluster.take_timings() {
            if let Some((_, timer)) = self.readers.get(&id) {
                timer.send_replace(timing);
            }
        }
        for action in self.cluster.take_actions() {
            match action {
                Action::Order(id, kind) => {
                    let Some(orders) = self.workers.get(&id) else { continue };
                    if orders.try_send(Ok(Order { kind: Some(kind) })).is_err() {
                        self.leave(id);
                        changed = true;
                    }
                }
                Action::Dismiss(id, reason) => {
                    let Some(orders) = self.workers.remove(&id) else { continue };
                    // A worker that is not listening is dismissed by the end of its stream.
                    let _ = orders.try_send(Err(tonic::Status::failed_precondition(reason)));
                }
                Action::Close(id) => drop(self.workers.remove(&id)),
                Action::Event(id, event) => {
                    let Some((reader, _)) = self.readers.get(&id) else { continue };
                    let last = matches!(event, Event::End(_));
                    if reader.try_send(event).is_err() {
                        self.cancel(id);
                        changed = true;
                    } else if last {
                        self.readers.remove(&id);
                    }
                }
            }
        }
        changed
    }

    fn cancel(&mut self, id: RequestId) {
        self.readers.remove(&id);
        self.cluster.cancel(id);
    }

    fn leave(&mut self, id: WorkerId) {
        self.workers.remove(&id);
        self.cluster.leave(id);
    }

    fn publish(&self) {
        let status = self.cluster.status();
        let serving = status.serving;
        self.serving.send_if_modified(|known| std::mem::replace(known, serving) != serving);
        self.status.send_replace(status);
    }
}
