//! The workers that are children of this process, and the loop that keeps them running.

mod one;

use anyhow::{Error, Result};
use tokio::process::Command;
use tokio::time::sleep;

use crate::probes::LOOK;
use one::Exits;
pub use one::Process;

#[derive(Default)]
pub struct Processes {
    all: Vec<Process>,
    running: Exits,
}

impl Processes {
    pub fn count(&self) -> usize {
        self.all.len()
    }

    pub fn start(&mut self, command: Command) -> Result<()> {
        let mut process = Process::new(self.all.len(), command);
        process.start(&mut self.running)?;
        self.all.push(process);
        Ok(())
    }

    /// Runs `work`, which fails if a process exits meanwhile.
    pub async fn all_live<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            result = work => result,
            Some(exit) = self.running.join_next() => Err(exit?.1),
        }
    }

    /// Restarts those that exit, and has `look` tend them now and then.
    pub async fn keep_running(&mut self, mut look: impl FnMut(&mut [Process])) -> Error {
        loop {
            for process in self.all.iter_mut().filter(|process| process.is_due()) {
                if let Err(cause) = process.start(&mut self.running) {
                    process.exited(&cause);
                }
            }
            look(&mut self.all);
            tokio::select! {
                () = sleep(LOOK) => {}
                Some(exit) = self.running.join_next() => match exit {
                    Ok((index, cause)) => self.all[index].exited(&cause),
                    Err(panic) => return panic.into(),
                },
            }
        }
    }

    /// Asks each to drain, and waits until all have gone.
    pub async fn drain(mut self, mut look: impl FnMut(&mut [Process])) {
        self.all.iter().for_each(Process::terminate);
        while !self.running.is_empty() {
            look(&mut self.all);
            sleep(LOOK).await;
            while self.running.try_join_next().is_some() {}
        }
    }

    /// Kills them and waits, so that their devices are free when it returns.
    pub async fn stop(self) {
        drop(self.all);
        self.running.join_all().await;
    }
}
