//! One worker's process, and those that take its place. Each exits when its standard input closes,
//! so even a parent that is killed leaves none behind. What they log is passed on, above the progress
//! bars.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow};
use baton_coordinator::{WorkerState, WorkerStatus};
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStdout, Command};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;

use crate::logging;
use crate::probes::Vitals;

/// Looks within which a process must join: a minute's worth.
const LOOKS_TO_JOIN: u32 = 600;
/// Looks within which one that shows its vitals must show them again.
const LOOKS_TO_SHOW: u32 = 50;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LAST_PAUSE: Duration = Duration::from_secs(30);

/// Each task ends when its process has, with its index and the reason.
pub type Exits = JoinSet<(usize, Error)>;

/// Dropping it kills the process.
pub struct Process {
    index: usize,
    command: Command,
    life: Option<Life>,
    /// Before the next restart. It doubles with each, until one of them gets ready.
    pause: Duration,
    due: Option<Instant>,
}

struct Life {
    pid: Option<u32>,
    /// For how many more looks it need give no sign of life.
    looks_left: u32,
    vitals: watch::Receiver<Vitals>,
    /// Kills it, for this reason if one is sent.
    kill: oneshot::Sender<String>,
}

impl Process {
    pub fn new(index: usize, mut command: Command) -> Self {
        // Ctrl-C is for the parent alone, which would else take it for a worker's failure.
        command.stdin(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        Self { index, command, life: None, pause: Duration::ZERO, due: None }
    }

    pub fn start(&mut self, exits: &mut Exits) -> Result<()> {
        let mut child = self.command.spawn().context("cannot start a worker")?;
        let (index, (kill, killed)) = (self.index, oneshot::channel());
        let (shown, vitals) = watch::channel(Vitals::default());
        if let Some(output) = child.stdout.take() {
            tokio::spawn(read_vitals(output, shown));
        }
        self.life = Some(Life { pid: child.id(), looks_left: LOOKS_TO_JOIN, vitals, kill });
        self.due = None;
        exits.spawn(async move { (index, supervise(child, index, killed).await) });
        Ok(())
    }

    /// Kills it if it has lost its seat or never took it, as it may be frozen and hold a device.
    /// `seated` is whichever worker is in that seat.
    pub fn tend(&mut self, seated: Option<&WorkerStatus>) {
        let Some(life) = &mut self.life else { return };
        match seated.filter(|worker| Some(worker.pid) == life.pid) {
            Some(worker) if worker.state == WorkerState::Failed => {
                self.kill(worker.error.clone().unwrap_or_default());
            }
            Some(worker) => {
                life.looks_left = 0;
                if worker.state == WorkerState::Ready {
                    self.pause = Duration::ZERO;
                }
            }
            None if life.looks_left == 0 => self.life = None,
            None => life.looks_left -= 1,
        }
    }

    /// The same for a parent that knows only what the process shows, which is given.
    pub fn tend_by_vitals(&mut self) -> Vitals {
        let Some(life) = &mut self.life else { return Vitals::default() };
        if life.vitals.has_changed().unwrap_or(false) {
            life.looks_left = LOOKS_TO_SHOW;
        }
        let vitals = *life.vitals.borrow_and_update();
        match life.looks_left.checked_sub(1) {
            Some(left) => life.looks_left = left,
            None => self.kill("it is frozen".into()),
        }
        if vitals.ready {
            self.pause = Duration::ZERO;
        }
        vitals
    }

    /// Asks it to drain.
    pub fn terminate(&self) {
        let pid = self.life.as_ref().and_then(|life| Pid::from_raw(life.pid?.cast_signed()));
        // It may just have exited.
        let _ = pid.map(|pid| kill_process(pid, Signal::TERM));
    }

    fn kill(&mut self, reason: String) {
        if let Some(life) = self.life.take() {
            drop(life.kill.send(reason));
        }
    }

    /// Says why it ended, and sets the time for the next.
    pub fn exited(&mut self, cause: &Error) {
        let pause = self.pause;
        let when = if pause.is_zero() { "now".into() } else { format!("in {pause:?}") };
        logging::say(format_args!("{cause:#}; restarting it {when}"));
        (self.life, self.due) = (None, Some(Instant::now() + pause));
        self.pause = (pause * 2).clamp(FIRST_PAUSE, LAST_PAUSE);
    }

    pub fn is_due(&self) -> bool {
        self.due.is_some_and(|due| due <= Instant::now())
    }
}

async fn read_vitals(output: ChildStdout, shown: watch::Sender<Vitals>) {
    let mut lines = BufReader::new(output).split(b'\n');
    while let Ok(Some(line)) = lines.next_segment().await {
        // NCCL logs to standard output.
        match serde_json::from_slice(&line) {
            Ok(vitals) => drop(shown.send_replace(vitals)),
            Err(_) => logging::say(String::from_utf8_lossy(&line)),
        }
    }
}

async fn supervise(mut child: Child, index: usize, killed: oneshot::Receiver<String>) -> Error {
    // Taken, because waiting for a child closes the input that it still holds.
    let _lifeline = child.stdin.take();
    let mut lines = BufReader::new(child.stderr.take().expect("it was piped")).split(b'\n');
    let mut cause = None;
    let relay = async {
        while let Ok(Some(line)) = lines.next_segment().await {
            cause = logging::relay(index, &String::from_utf8_lossy(&line)).or(cause.take());
        }
    };
    tokio::select! {
        () = relay => {}
        reason = killed => {
            cause = reason.ok().or(cause);
            drop(child.start_kill());
        }
    }
    match (child.wait().await, cause) {
        (_, Some(cause)) => anyhow!("worker {index}: {cause}"),
        (Ok(status), None) => anyhow!("worker {index} ended with {status}"),
        (Err(error), None) => anyhow!("worker {index} cannot be waited for: {error}"),
    }
}
