//! Follows a request's grammar on other threads than the device's.
//!
//! A mask is begun as soon as the token before it is read, and is wanted only when the next step's
//! layers have been launched. A request sits steps out while its grammar is compiled, and after a
//! slow mask it waits for each of the next few, so that its neighbours do not. Neither takes one of
//! the threads that make quick masks.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use baton_grammar::{Grammars, Matcher, Next};
use rayon::{ThreadPool, ThreadPoolBuilder};
use tokio::sync::Notify;

use super::lock;

/// A mask that takes longer would hold a step up.
const SLOW: Duration = Duration::from_millis(8);
/// Masks that no step is planned ahead of, after a slow one.
const WARY_MASKS: u32 = 32;
/// Slow masks together get one core in so many.
const CORES_PER_SLOW_THREAD: usize = 4;
/// A follower's readiness while it is compiled, and while its masks are quick.
const NEVER: u32 = 0;
const ALWAYS: u32 = u32::MAX;

/// What a rank's followers share.
pub struct Library {
    folder: PathBuf,
    vocab: usize,
    /// Loaded for the first grammar.
    grammars: OnceLock<Result<Grammars, String>>,
    pub bell: Notify,
    slow: Duration,
    /// Started for the first slow mask.
    slow_lane: LazyLock<ThreadPool>,
}

impl Library {
    pub fn new(folder: &Path, vocab: usize) -> Self {
        Self {
            folder: folder.into(),
            vocab,
            grammars: OnceLock::new(),
            bell: Notify::new(),
            slow: SLOW,
            slow_lane: LazyLock::new(|| {
                let threads = rayon::current_num_threads().div_ceil(CORES_PER_SLOW_THREAD);
                ThreadPoolBuilder::new().num_threads(threads).build().expect("threads can start")
            }),
        }
    }

    fn compile(&self, lark: &str) -> Result<Matcher, String> {
        let grammars = self.grammars.get_or_init(|| Grammars::load(&self.folder, self.vocab));
        // The cause may quote the grammar, and a failure is logged.
        Ok(grammars.as_ref()?.matcher(lark).or(Err("it does not compile"))?)
    }
}

pub struct Follower {
    library: Arc<Library>,
    lark: Arc<str>,
    /// Tokens that the matcher has yet to take. Never locked for long.
    untaken: Mutex<Vec<u32>>,
    progress: Mutex<Progress>,
    /// The greatest length of the sequence after which a draw may be planned.
    ready: AtomicU32,
}

struct Progress {
    matcher: Option<Result<Matcher, String>>,
    /// Of the sequence, as far as the matcher has taken it.
    length: u32,
    /// What may follow that, once there is a matcher.
    next: Result<Next, String>,
    wary: u32,
}

impl Follower {
    /// For a sequence of `prompt` tokens and then `output`.
    pub fn start(
        library: &Arc<Library>,
        lark: Arc<str>,
        prompt: usize,
        output: &[u32],
    ) -> Arc<Self> {
        let progress =
            Progress { matcher: None, length: prompt as u32, next: Err(String::new()), wary: 0 };
        let follower = Arc::new(Self {
            library: library.clone(),
            lark,
            untaken: Mutex::new(output.into()),
            progress: Mutex::new(progress),
            ready: AtomicU32::new(NEVER),
        });
        follower.wake();
        follower
    }

    pub fn is_ready(&self, length: u32) -> bool {
        length <= self.ready.load(Ordering::Acquire)
    }

    pub fn take(self: &Arc<Self>, token: u32) {
        lock(&self.untaken).push(token);
        self.wake();
    }

    /// Works it out on this thread if no other has begun to.
    pub fn next(&self) -> Result<Next, String> {
        self.catch_up().next.clone()
    }

    fn wake(self: &Arc<Self>) {
        let follower = Arc::downgrade(self);
        let work = move || follower.upgrade().iter().for_each(|alive| drop(alive.catch_up()));
        match self.ready.load(Ordering::Acquire) {
            ALWAYS => rayon::spawn(work),
            NEVER => drop(std::thread::spawn(work)),
            _ => self.library.slow_lane.spawn(work),
        }
    }

    fn catch_up(&self) -> MutexGuard<'_, Progress> {
        let mut progress = lock(&self.progress);
        let tokens = std::mem::take(&mut *lock(&self.untaken));
        let Progress { matcher, length, next, wary } = &mut *progress;
        if matcher.is_some() && tokens.is_empty() {
            return progress;
        }
        let first = matcher.is_none();
        let matcher = matcher.get_or_insert_with(|| self.library.compile(&self.lark));
        let began = Instant::now();
        *length += tokens.len() as u32;
        *next = matcher.as_mut().map_err(|cause| cause.clone()).and_then(|matcher| {
            matcher.take(&tokens)?;
            matcher.peek()
        });
        *wary = if !first && began.elapsed() >= self.library.slow {
            WARY_MASKS
        } else {
            wary.saturating_sub(1)
        };
        let ready = if *wary > 0 { *length } else { ALWAYS };
        if self.ready.swap(ready, Ordering::Release) != ALWAYS {
            self.library.bell.notify_one();
        }
        progress
    }
}

#[cfg(test)]
mod tests;
