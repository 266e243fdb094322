//! Pages to copy, and the way to call that off.

use baton_model::Page;
use tokio::sync::watch;

/// The error of a copy that was called off, which says nothing against its link.
pub const STOPPED: &str = "it was stopped";

/// Set once its other half is dropped.
#[derive(Clone)]
pub struct Stop(watch::Receiver<()>);

impl Stop {
    pub fn new() -> (watch::Sender<()>, Self) {
        let (going, stop) = watch::channel(());
        (going, Self(stop))
    }

    pub fn is_set(&self) -> bool {
        self.0.has_changed().is_err()
    }

    pub async fn wait(&self) {
        drop(self.0.clone().changed().await);
    }
}

#[derive(Clone)]
pub struct Job {
    /// Whether its pages are rows of recurrent state.
    pub state: bool,
    pub from: Vec<Page>,
    pub to: Vec<Page>,
    pub stop: Stop,
}

impl Job {
    pub fn split(&self, pages: usize) -> impl Iterator<Item = Self> {
        let parts = self.from.chunks(pages).zip(self.to.chunks(pages));
        parts.map(|(from, to)| Self {
            from: from.into(),
            to: to.into(),
            stop: self.stop.clone(),
            state: self.state,
        })
    }
}
