//! The ranks of one group in one epoch, with a TCP connection between each two.
//!
//! A connection lasts for one epoch, so nothing from an old one can arrive. Ending the epoch closes
//! them all, and a rank that sees one close ends it too: an abort and a death look the same. The
//! caller's thread writes, and a thread for each peer reads, so two writers cannot block each other
//! and the end is noticed even while the device's thread is stuck.
//!
//! The kernels of two ranks keep probing each other, which finds a cut between them however slow
//! either rank is.

mod door;
mod frame;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::io::{self, BufReader};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use baton_model::{Error, Peers, Result};
use bytes::Bytes;
use socket2::{SockRef, TcpKeepalive};
use tokio::sync::{Notify, watch};

pub use door::{Door, Key, call_for_pages};

/// A peer cannot start an exchange before it has this rank's part of the one before.
const MOST_AHEAD: usize = 2;

/// The time between probes of a quiet connection, which cannot be shorter.
const PROBE: Duration = Duration::from_secs(1);

type Release = Box<dyn FnOnce() + Send>;

pub struct Mesh {
    pub epoch: u64,
    pub rank: usize,
    /// The time within which a cut must be noticed.
    patience: Duration,
    stalls: watch::Sender<String>,
    /// By rank. This rank's own stays empty.
    streams: Vec<OnceLock<TcpStream>>,
    state: Mutex<State>,
    changed: Condvar,
    /// Rung for each frame and at the end, for a thread that also waits for other things.
    pub bell: Notify,
}

#[derive(Default)]
struct State {
    inboxes: Vec<VecDeque<Bytes>>,
    /// Why the epoch ended, once it has.
    ended: Option<String>,
    /// Whether its coordinator is gone, so that its number says nothing of the next.
    forgotten: bool,
    releases: Vec<Release>,
    waiting: bool,
}

impl Mesh {
    fn new(
        epoch: u64,
        rank: usize,
        ranks: usize,
        patience: Duration,
        stalls: watch::Sender<String>,
    ) -> Self {
        let state = State { inboxes: vec![VecDeque::new(); ranks], ..State::default() };
        let streams = (0..ranks).map(|_| OnceLock::new()).collect();
        let (state, changed, bell) = (Mutex::new(state), Condvar::new(), Notify::new());
        Self { epoch, rank, patience, stalls, streams, state, changed, bell }
    }

    pub fn ranks(&self) -> usize {
        self.streams.len()
    }

    /// Waits until every peer is connected.
    pub fn form(&self) -> Result<()> {
        self.wait(|_| self.peers().all(|peer| self.streams[peer].get().is_some())).map(drop)
    }

    /// Whether a peer has begun an exchange, or the epoch has ended.
    pub fn is_called(&self) -> bool {
        let state = self.state();
        state.ended.is_some() || state.inboxes.iter().any(|inbox| !inbox.is_empty())
    }

    /// Whether this rank is waiting for a peer.
    pub fn is_waiting(&self) -> bool {
        self.state().waiting
    }

    /// Ends the epoch, and gives the reason for which it first ended.
    pub fn end(&self, reason: impl Into<String>) -> String {
        let mut state = self.state();
        let reason = state.ended.get_or_insert(reason.into()).clone();
        for stream in self.streams.iter().filter_map(OnceLock::get) {
            // It fails only if the connection is closed already.
            let _ = stream.shutdown(Shutdown::Both);
        }
        for release in state.releases.drain(..) {
            std::thread::spawn(release);
        }
        self.changed.notify_all();
        self.bell.notify_one();
        reason
    }

    /// Ends the epoch and has the group's requests moved, as the next is not likely to fare better.
    /// False if it had ended.
    pub fn stall(&self, reason: String) -> bool {
        let mut state = self.state();
        let is_first = state.ended.is_none();
        if is_first {
            state.ended = Some(reason.clone());
            self.stalls.send_replace(reason.clone());
        }
        drop(state);
        self.end(reason);
        is_first
    }

    fn lose(&self, peer: usize, error: &io::Error) {
        use io::ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut};
        let reason = format!("lost rank {peer}: {error}");
        match error.kind() {
            TimedOut | HostUnreachable | NetworkUnreachable => drop(self.stall(reason)),
            _ => drop(self.end(reason)),
        }
    }

    /// Takes the connection to `peer`, unless there is no such peer or it is connected.
    fn attach(self: &Arc<Self>, peer: usize, stream: TcpStream) -> io::Result<()> {
        stream.set_nonblocking(false)?;
        stream.set_nodelay(true)?;
        let socket = SockRef::from(&stream);
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(PROBE).with_interval(PROBE))?;
        let limit = self.patience.saturating_sub(PROBE).clamp(PROBE, Duration::from_hours(24));
        socket.set_tcp_user_timeout(Some(limit))?;
        let (reader, state) = (stream.try_clone()?, self.state());
        let slot = self.streams.get(peer).filter(|_| peer != self.rank && state.ended.is_none());
        if slot.is_some_and(|slot| slot.set(stream).is_ok()) {
            let mesh = self.clone();
            std::thread::spawn(move || {
                let Err(error) = mesh.listen(peer, BufReader::new(reader));
                mesh.lose(peer, &error);
            });
            self.changed.notify_all();
        }
        Ok(())
    }

    fn listen(
        &self,
        peer: usize,
        mut stream: BufReader<TcpStream>,
    ) -> io::Result<std::convert::Infallible> {
        loop {
            let frame = frame::read(&mut stream)?;
            let mut state = self.state();
            if state.inboxes[peer].len() == MOST_AHEAD {
                return Err(io::Error::other("it is out of step"));
            }
            state.inboxes[peer].push_back(frame);
            let whole = self.has_all(&state);
            drop(state);
            if whole {
                self.changed.notify_all();
            }
            self.bell.notify_one();
        }
    }

    fn peers(&self) -> impl Iterator<Item = usize> {
        // Each rank starts with its successor, so that they do not all write to rank 0 first.
        (self.rank + 1..self.ranks()).chain(0..self.rank)
    }

    fn has_all(&self, state: &State) -> bool {
        self.peers().all(|peer| !state.inboxes[peer].is_empty())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics while it holds the state")
    }

    fn wait(&self, ready: impl Fn(&State) -> bool) -> Result<MutexGuard<'_, State>> {
        let waits = |state: &mut State| {
            state.waiting = state.ended.is_none() && !ready(state);
            state.waiting
        };
        let state = self.changed.wait_while(self.state(), waits).expect("as for `state`");
        if state.ended.is_some() { Err(Error::Aborted) } else { Ok(state) }
    }
}

impl Peers for Mesh {
    fn exchange(&self, mut parts: Vec<Bytes>) -> Result<Vec<Bytes>> {
        assert_eq!(parts.len(), self.ranks(), "an exchange has a part for each rank");
        self.form()?;
        for peer in self.peers() {
            let stream = self.streams[peer].get().expect("the mesh has formed");
            if let Err(error) = frame::write(stream, &parts[peer]) {
                self.lose(peer, &error);
            }
        }
        let mut state = self.wait(|state| self.has_all(state))?;
        for peer in self.peers() {
            parts[peer] = state.inboxes[peer].pop_front().expect("every peer has sent its part");
        }
        Ok(parts)
    }

    fn abort(&self) {
        self.end("the device aborted an exchange");
    }

    fn on_abort(&self, release: Release) {
        let mut state = self.state();
        match state.ended {
            Some(_) => drop(std::thread::spawn(release)),
            None => state.releases.push(release),
        }
    }
}
