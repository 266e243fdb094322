//! One `baton` process with its output captured. Dropping it kills it.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::process::Pid;
pub use rustix::process::Signal;

use crate::{eventually, within};

/// Long enough to download a real model.
const START_PATIENCE: Duration = Duration::from_mins(30);

/// The command `baton ARGUMENTS`, with none of the caller's `BATON_*` or `OTEL_*` settings, on the
/// CPU and on free ports. The executable is `BATON_BIN`, or else the one that Cargo built for the test.
pub fn baton(arguments: &[&str]) -> Command {
    let executable = ["BATON_BIN", "CARGO_BIN_EXE_baton"].into_iter().find_map(std::env::var_os);
    let mut command = Command::new(executable.expect("outside `cargo test`, set BATON_BIN"));
    for (name, _) in std::env::vars_os() {
        if ["BATON_", "OTEL_"].iter().any(|start| name.to_string_lossy().starts_with(start)) {
            command.env_remove(name);
        }
    }
    command.envs(
        ["HTTP", "GRPC", "INTERNAL", "PROBES"].map(|port| (format!("BATON_{port}"), "127.0.0.1:0")),
    );
    // Tests freeze workers to line requests up.
    command.env("BATON_WORKER_TIMEOUT", "600");
    command.env("BATON_DEVICE", "cpu").args(arguments);
    command
}

/// Sends a signal to a process that the test started, or to a worker of one.
pub fn signal(pid: u32, signal: Signal) {
    rustix::process::kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), signal).unwrap();
}

/// Whether there is such a process, even one that has ended and not been waited for.
pub fn is_running(pid: u32) -> bool {
    rustix::process::test_kill_process(Pid::from_raw(pid.cast_signed()).unwrap()).is_ok()
}

/// A running command. If the test panics, its standard error is shown.
pub struct Process {
    child: Child,
    stdout: Capture,
    stderr: Capture,
}

/// What a process left behind.
#[derive(Debug)]
pub struct Ended {
    /// How it ended.
    pub status: ExitStatus,
    /// All its standard output.
    pub stdout: String,
    /// All its standard error.
    pub stderr: String,
}

impl Process {
    /// Starts `command`.
    pub fn spawn(command: &mut Command) -> Self {
        let command = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().expect("the executable starts");
        let stdout = Capture::new(child.stdout.take().unwrap());
        let stderr = Capture::new(child.stderr.take().unwrap());
        Self { child, stdout, stderr }
    }

    /// Runs `command` to its end, with `input` as all its standard input.
    pub fn run(command: &mut Command, input: &str) -> Ended {
        let mut process = Self::spawn(command);
        process.child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        process.wait()
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Signals the whole process group that it leads, as a terminal does.
    pub fn press_ctrl_c(&self) {
        rustix::process::kill_process_group(Pid::from_child(&self.child), Signal::INT).unwrap();
    }

    /// Waits for a line of standard output that starts with `label`, and gives the rest of it.
    pub fn printed(&mut self, label: &str) -> String {
        within(START_PATIENCE, &format!("`{label}` is printed"), || {
            let text = self.stdout.text();
            let found = text.lines().find_map(|line| line.trim().strip_prefix(label));
            assert!(found.is_some() || self.child.try_wait().unwrap().is_none(), "it exited");
            found.map(|rest| rest.trim().into())
        })
    }

    /// The status that its probe at `path` gives, or 0 if nothing answers.
    pub fn probe(&mut self, path: &str) -> u16 {
        let reply = crate::agent(None).get(self.printed("Probes") + path).call();
        reply.map_or(0, |reply| reply.status().as_u16())
    }

    /// Waits until its start-up, readiness and liveness probes pass or fail as given.
    #[track_caller]
    pub fn until_probes(&mut self, wanted: [bool; 3]) {
        eventually(&format!("the probes say {wanted:?}"), || {
            let found = ["/startupz", "/readyz", "/livez"].map(|path| self.probe(path));
            (found == wanted.map(|passes| if passes { 200 } else { 503 })).then_some(())
        });
    }

    /// Whether it has exited.
    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Waits for a line of standard error that holds `words`.
    pub fn logged(&self, words: &str) -> String {
        eventually(&format!("`{words}` is logged"), || self.log(words).into_iter().next())
    }

    /// The lines of standard error so far that hold `words`.
    pub fn log(&self, words: &str) -> Vec<String> {
        self.stderr.text().lines().filter(|line| line.contains(words)).map(String::from).collect()
    }

    /// Waits for it to exit and for its output to close.
    pub fn wait(&mut self) -> Ended {
        let status = eventually("the process exits", || self.child.try_wait().unwrap());
        Ended { status, stdout: self.stdout.all(), stderr: self.stderr.all() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        if std::thread::panicking() {
            eprintln!("standard error of process {}:\n{}", self.pid(), self.stderr.text());
        }
    }
}

impl Ended {
    /// Checks that it failed cleanly, with a last line that names each of `causes`.
    #[track_caller]
    pub fn failed_with(&self, causes: &[&str]) {
        let last = self.stderr.lines().last().unwrap_or_default();
        assert_eq!(self.status.code(), Some(1), "{self:#?}");
        assert!(last.starts_with("error: ") && !self.stderr.contains("panicked"), "{self:#?}");
        assert!(
            causes.iter().all(|cause| last.contains(cause)),
            "`{last}` lacks one of {causes:?}"
        );
    }
}

/// The whole lines that have come from a pipe.
struct Capture {
    text: Arc<Mutex<String>>,
    reader: JoinHandle<()>,
}

impl Capture {
    fn new(pipe: impl Read + Send + 'static) -> Self {
        let text = Arc::new(Mutex::new(String::new()));
        let shared = text.clone();
        let reader = std::thread::spawn(move || {
            for line in BufReader::new(pipe).lines() {
                shared.lock().unwrap().push_str(&(line.unwrap() + "\n"));
            }
        });
        Self { text, reader }
    }

    fn text(&self) -> String {
        self.text.lock().unwrap().clone()
    }

    fn all(&self) -> String {
        eventually("the output closes", || self.reader.is_finished().then(|| self.text()))
    }
}
