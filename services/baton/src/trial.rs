//! Tries a client's grammar in a process of its own, which the kernel ends if it takes too much.
//! Only a grammar that has passed is compiled in the coordinator or in a worker.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};

use rustix::process::{DumpableBehavior, Resource, Rlimit, set_dumpable_behavior, setrlimit};

/// The argument that makes `baton` that process. It is no command for users.
pub const ARGUMENT: &str = "--try-grammar";
const CPU_SECONDS: u64 = 1;
const HEAP_BYTES: u64 = 256 << 20;

/// The cause, if `lark` is too costly. Blocks.
pub fn objection(lark: &str) -> io::Result<Option<String>> {
    // This path outlives an upgrade of the file, and a group of its own is spared Ctrl-C.
    let mut child = Command::new("/proc/self/exe")
        .arg(ARGUMENT)
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?;
    let sent = child.stdin.as_mut().expect("it is piped").write_all(lark.as_bytes());
    let status = child.wait()?;
    sent?;
    let mib = HEAP_BYTES >> 20;
    match status.code() {
        Some(0) => Ok(None),
        Some(_) => Err(io::Error::other(status.to_string())),
        None => {
            Ok(Some(format!("takes over the limit of {CPU_SECONDS} s or {mib} MiB to compile")))
        }
    }
}

/// That process, which reads the grammar from its input. Past either limit, a signal ends it.
pub fn run() -> ExitCode {
    let limit = |stack: usize| {
        set_dumpable_behavior(DumpableBehavior::NotDumpable).expect("a process may forgo its core");
        for (resource, most) in
            [(Resource::Cpu, CPU_SECONDS), (Resource::Data, HEAP_BYTES + stack as u64)]
        {
            // It fails only if the limit is lower already.
            let _ = setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) });
        }
    };
    let tried =
        io::read_to_string(io::stdin()).and_then(|lark| baton_grammar::rehearse(lark, limit));
    if tried.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
