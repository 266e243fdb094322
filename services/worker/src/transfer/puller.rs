//! A generation worker's links and the pulls that are under way on them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use baton_proto::v1::cluster::{Copied, Pull, Pulled, Resume, order::Kind as Order, report};
use futures::future::join_all;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use super::far::Far;
use super::job::{Job, Stop};
use super::link::Link;
use super::{Stock, to_pages};
use crate::mesh::Key;

pub struct Puller {
    stock: Arc<Stock>,
    key: Key,
    reports: mpsc::Sender<report::Kind>,
    /// The device thread's, which must still close when the coordinator goes.
    inbox: mpsc::WeakSender<Order>,
    /// By incarnation.
    links: HashMap<u64, Link>,
    /// By request. Dropping one stops its pull.
    going: HashMap<u64, watch::Sender<()>>,
    pulls: JoinSet<()>,
}

impl Puller {
    pub fn new(
        stock: Arc<Stock>,
        key: Key,
        reports: mpsc::Sender<report::Kind>,
        inbox: mpsc::WeakSender<Order>,
    ) -> Self {
        let (links, going, pulls) = Default::default();
        Self { stock, key, reports, inbox, links, going, pulls }
    }

    /// Obeys an order about transfers, and gives back any other.
    pub async fn take(&mut self, order: Order) -> Option<Order> {
        match order {
            Order::Pair(peer) => {
                let Some(fars) = Far::all(&peer, self.key, &self.stock) else {
                    return Some(Order::Pair(peer));
                };
                self.links.insert(peer.incarnation, Link::start(fars, self.reports.clone()));
            }
            Order::Unpair(incarnation) => drop(self.links.remove(&incarnation)),
            Order::Pull(pull) => self.start(pull),
            Order::StopPull(request) => drop(self.going.remove(&request)),
            Order::Reserve(_) => {
                // The group starts afresh, and any page may be given out again.
                self.going.clear();
                while self.pulls.join_next().await.is_some() {}
                return Some(order);
            }
            order => return Some(order),
        }
        None
    }

    fn start(&mut self, pull: Pull) {
        while self.pulls.try_join_next().is_some() {}
        self.going.retain(|_, going| !going.is_closed());
        let (began, (going, stop)) = (Instant::now(), Stop::new());
        self.going.insert(pull.request, going);
        let link = |incarnation: &u64| self.links.get(incarnation).cloned();
        let links =
            pull.senders.iter().map(link).collect::<Option<Vec<_>>>().zip(link(&pull.lender));
        let (reports, inbox) = (self.reports.clone(), self.inbox.clone());
        self.pulls.spawn(async move {
            // A queue that has closed means that the worker is stopping.
            let go_on = async |order: fn(Resume) -> Order| {
                if let Some((resume, inbox)) = pull.then.zip(inbox.upgrade()) {
                    drop(inbox.send(order(resume)).await);
                }
            };
            let fetched = async {
                let (senders, lender) = links.ok_or("there is no link to its sender")?;
                let copies = copy(&senders, &pull, &stop).await?;
                go_on(Order::StartEarly).await;
                lender.check(pull.lease, &stop).await.map(|()| copies)
            };
            let (copies, error) = match fetched.await {
                Ok(copies) => (copies, None),
                Err(error) => (Vec::new(), Some(error)),
            };
            let (sound, micros) = (error.is_none(), began.elapsed().as_micros() as u64);
            // First, so that the coordinator expects the tokens.
            let pulled = Pulled { request: pull.request, error, copies, micros };
            drop(reports.send(report::Kind::Pulled(pulled)).await);
            if sound {
                go_on(Order::Resume).await;
            }
        });
    }
}

/// Copies from each sender, and returns only when none can write any more.
async fn copy(senders: &[Link], pull: &Pull, stop: &Stop) -> Result<Vec<Copied>, String> {
    let job = |state, from: &[u32], to: &[u32]| Job {
        state,
        from: to_pages(from),
        to: to_pages(to),
        stop: stop.clone(),
    };
    let pages = (!pull.from.is_empty()).then(|| job(false, &pull.from, &pull.to));
    let jobs: Vec<_> = pages
        .into_iter()
        .chain(pull.state.map(|rows| job(true, &[rows.from], &[rows.to])))
        .collect();
    join_all(senders.iter().map(|link| link.copy(&jobs))).await.into_iter().collect()
}
