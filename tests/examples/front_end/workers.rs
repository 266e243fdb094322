//! Workers that take no time. Unless told to run ahead, each waits until its last step has been
//! read, so that no two tokens of a stream can share a chunk.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use baton_proto::v1::cluster::{Ending, Output, Picked, order, output};
use baton_tests::Puppet;
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval_at};

/// The id of [`WORD`].
const TOKEN: u32 = 260;
/// The text of every token.
pub const WORD: &str = " the";
const CONTEXT: u32 = 1 << 17;

/// What the workers and the clients share. A stream's number is the first id of its prompt.
pub struct Tally {
    /// For each stream, its worker.
    pub streams: Vec<OnceLock<usize>>,
    workers: Vec<Progress>,
    period: Duration,
    running: watch::Sender<bool>,
    delays: Mutex<Vec<Duration>>,
}

struct Progress {
    /// A permit for each token that has been read.
    read: Semaphore,
    stepped: Mutex<Instant>,
}

impl Tally {
    pub fn new(streams: usize, workers: usize, period: Duration) -> Self {
        let progress = |_| Progress { read: Semaphore::new(0), stepped: Instant::now().into() };
        let (streams, workers) =
            (vec![OnceLock::new(); streams], (0..workers).map(progress).collect());
        Self {
            streams,
            workers,
            period,
            running: watch::Sender::new(false),
            delays: Mutex::default(),
        }
    }

    /// Until now a request gets only its first token. A worker may have so many `unread` steps.
    pub fn run(&self, unread: usize) {
        let more = (unread - 1) * self.rows();
        self.workers.iter().for_each(|worker| worker.read.add_permits(more));
        self.running.send_replace(true);
    }

    fn rows(&self) -> usize {
        self.streams.len().div_ceil(self.workers.len())
    }

    /// Notes that a client has a chunk of so many tokens.
    pub fn read(&self, stream: usize, tokens: usize) {
        let worker = &self.workers[*self.streams[stream].get().unwrap()];
        let delay = worker.stepped.lock().unwrap().elapsed();
        self.delays.lock().unwrap().extend(std::iter::repeat_n(delay, tokens));
        worker.read.add_permits(tokens);
    }

    /// For each token since the last call, the time from its worker's last step to its client.
    pub fn take_delays(&self) -> Vec<Duration> {
        std::mem::take(&mut self.delays.lock().unwrap())
    }
}

/// Starts them all on this runtime.
pub async fn join(address: &str, tally: &Arc<Tally>) {
    let rows = tally.rows() as u32;
    let mut joining = JoinSet::new();
    for group in 0..tally.workers.len() {
        let (address, tally) = (address.to_owned(), tally.clone());
        joining.spawn(async move {
            let puppet = Puppet::join(&address, group as u32, rows, CONTEXT).await;
            tokio::spawn(work(puppet, group, tally));
        });
    }
    joining.join_all().await;
}

async fn work(mut puppet: Puppet, group: usize, tally: Arc<Tally>) {
    // Each with the tokens that it has yet to get.
    let mut requests = Vec::new();
    let mut running = tally.running.subscribe();
    loop {
        let order = tokio::select! {
            order = puppet.order() => order,
            _ = running.changed() => break,
        };
        if let order::Kind::Submit(job) = order {
            tally.streams[job.prompt[0] as usize].get_or_init(|| group);
            let started = Output { request: job.id, kind: Some(output::Kind::Started(0)) };
            let mut new = vec![(job.id, job.max_tokens)];
            puppet.step([started].into_iter().chain(step(&mut new)).collect());
            requests.extend(new);
        }
    }
    // Out of step with one another, as real groups are.
    let offset = tally.period * group as u32 / tally.workers.len() as u32;
    let ticks = |period| interval_at(tokio::time::Instant::now() + offset, period);
    let mut ticks = Some(tally.period).filter(|period| !period.is_zero()).map(ticks);
    let progress = &tally.workers[group];
    while !requests.is_empty() {
        progress.read.acquire_many(requests.len() as u32).await.unwrap().forget();
        if let Some(ticks) = &mut ticks {
            ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
            ticks.tick().await;
        }
        *progress.stepped.lock().unwrap() = Instant::now();
        puppet.step(step(&mut requests));
    }
    // Leaving would have its requests replayed.
    std::future::pending().await
}

fn step(requests: &mut Vec<(u64, u32)>) -> Vec<Output> {
    let mut outputs = Vec::with_capacity(requests.len());
    requests.retain_mut(|(request, left)| {
        let mut say = |kind| outputs.push(Output { request: *request, kind: Some(kind) });
        say(output::Kind::Token(Picked { token: TOKEN, ..Default::default() }));
        *left -= 1;
        if *left == 0 {
            say(output::Kind::Ended(Ending::Length.into()));
        }
        *left > 0
    });
    outputs
}
