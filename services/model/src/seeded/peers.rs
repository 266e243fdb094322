//! [`Peers`] in memory, for ranks that are threads of one process.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

use bytes::Bytes;

use crate::{Error, Peers, Result};

/// One epoch of a group: each rank's end of it, in order.
pub fn peers(ranks: u32) -> Vec<Arc<dyn Peers>> {
    let ranks = ranks as usize;
    let inboxes = vec![vec![VecDeque::new(); ranks]; ranks];
    let state = Mutex::new(State { inboxes, ended: false, releases: Vec::new() });
    let epoch = Arc::new(Epoch { state, changed: Condvar::new() });
    (0..ranks).map(|rank| Arc::new(End { rank, epoch: epoch.clone() }) as _).collect()
}

struct Epoch {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// By receiver, then sender.
    inboxes: Vec<Vec<VecDeque<Bytes>>>,
    ended: bool,
    releases: Vec<Box<dyn FnOnce() + Send>>,
}

struct End {
    rank: usize,
    epoch: Arc<Epoch>,
}

impl End {
    fn state(&self) -> MutexGuard<'_, State> {
        self.epoch.state.lock().expect("no rank panics under the lock")
    }
}

impl Peers for End {
    fn exchange(&self, outgoing: Vec<Bytes>) -> Result<Vec<Bytes>> {
        let mut state = self.state();
        for (inbox, message) in state.inboxes.iter_mut().zip(outgoing) {
            inbox[self.rank].push_back(message);
        }
        self.epoch.changed.notify_all();
        while !state.ended {
            let inbox = &mut state.inboxes[self.rank];
            if !inbox.iter().any(VecDeque::is_empty) {
                return Ok(inbox.iter_mut().filter_map(VecDeque::pop_front).collect());
            }
            state = self.epoch.changed.wait(state).expect("no rank panics under the lock");
        }
        Err(Error::Aborted)
    }

    fn abort(&self) {
        let mut state = self.state();
        state.ended = true;
        for release in state.releases.drain(..) {
            std::thread::spawn(release);
        }
        self.epoch.changed.notify_all();
    }

    fn on_abort(&self, release: Box<dyn FnOnce() + Send>) {
        let mut state = self.state();
        if state.ended {
            std::thread::spawn(release);
        } else {
            state.releases.push(release);
        }
    }
}
