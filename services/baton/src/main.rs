//! The `baton` command, which plays every role. Command line and wiring only.

mod chat;
mod cli;
mod coordinator;
mod device;
mod logging;
mod plan;
mod probes;
mod process;
mod signals;
mod source;
mod status;
mod terminal;
mod traces;
mod trial;
mod up;
mod worker;

use std::process::ExitCode;

use anyhow::Result;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use cli::{Cli, Command};
use signals::until_signal;
use traces::Traces;

fn main() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|first| first == trial::ARGUMENT) {
        return trial::run();
    }
    keep_nccl_out_of_shared_memory();
    allow_many_connections();
    let Err(error) = run(Cli::read()) else { return ExitCode::SUCCESS };
    logging::say_why_it_failed(&error);
    ExitCode::FAILURE
}

/// A container's `/dev/shm` is 64 MiB unless someone has thought of it, and NCCL would outgrow that.
#[expect(unsafe_code)]
fn keep_nccl_out_of_shared_memory() {
    const VARIABLE: &str = "NCCL_SHM_DISABLE";
    if std::env::var_os(VARIABLE).is_none() {
        // SAFETY: the process has no other thread yet. NCCL takes this from nowhere else.
        unsafe { std::env::set_var(VARIABLE, "1") };
    }
}

/// The usual soft limit is 1,024 open files, and each HTTP stream takes one.
fn allow_many_connections() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // Where that is refused, the soft limit is all there is.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

fn run(cli: Cli) -> Result<()> {
    let log = cli.logging();
    let runtime = tokio::runtime::Runtime::new()?;
    let traces = match cli.command {
        Command::Up(_) | Command::Coordinator(_) => runtime.block_on(async { Traces::start() }),
        _ => Ok(None),
    };
    // First, so that a failure of the exporter is told in the format that was asked for.
    logging::start(&log, traces.as_ref().ok().and_then(Option::as_ref))?;
    let traces = traces?;
    let result = runtime.block_on(async {
        match cli.command {
            Command::Up(options) => up::run(options, &log).await,
            Command::Coordinator(options) => {
                until_signal(|drain| coordinator::run(options, drain)).await
            }
            Command::Worker(options) => until_signal(|drain| worker::run(options, drain)).await,
            Command::Chat(options) => chat::run(options).await,
            Command::Plan(options) => plan::run(&options),
            Command::Status(options) => status::run(&options),
            Command::Bench(options) => baton_bench::run(*options, &mut std::io::stdout()).await,
        }
    });
    traces.into_iter().for_each(Traces::finish);
    // A download may be in progress, and must not hold the exit up.
    runtime.shutdown_background();
    result
}
