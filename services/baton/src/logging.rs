//! This process's logs, as text or as JSON. With JSON, every line of standard error is one object,
//! including messages that are not logs and the lines of a supervised worker.

use std::fmt::Display;
use std::io::{self, IsTerminal};
use std::sync::OnceLock;

use anyhow::{Context, Error, Result};
use clap::ValueEnum;
use serde_json::{Map, Value};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer, fmt};

use crate::terminal::{self, AboveBars};
use crate::traces::Traces;

/// Starts the one line in which a command says why it failed.
pub const ERROR_PREFIX: &str = "error: ";
/// The targets of that line and of other messages in JSON, which no filter hides.
const EXIT: &str = "baton_exit";
const MESSAGE: &str = "baton_message";

static FORMAT: OnceLock<Format> = OnceLock::new();

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

pub struct Settings {
    pub filter: String,
    pub format: Format,
}

/// Sends this process's logs to standard error, and its spans to `traces`.
pub fn start(Settings { filter, format }: &Settings, traces: Option<&Traces>) -> Result<()> {
    let filter = EnvFilter::try_new(filter).context("--log is not a valid filter")?;
    let lines = fmt::layer().with_writer(|| AboveBars);
    let lines = match format {
        Format::Text => lines
            .with_ansi(io::stderr().is_terminal())
            .with_target(false)
            .with_filter(filter)
            .boxed(),
        Format::Json => {
            terminal::hide_bars();
            let filter = filter.add_directive(EXIT.parse()?).add_directive(MESSAGE.parse()?);
            lines.json().flatten_event(true).with_span_list(false).with_filter(filter).boxed()
        }
    };
    tracing_subscriber::registry().with(traces.map(Traces::layer)).with(lines).init();
    FORMAT.get_or_init(|| *format);
    Ok(())
}

fn is_json() -> bool {
    FORMAT.get() == Some(&Format::Json)
}

/// Writes one line, whatever the filter.
pub fn say(line: impl Display) {
    if is_json() { tracing::info!(target: MESSAGE, "{line}") } else { terminal::write_line(line) }
}

/// Writes the last line of a command that has failed.
pub fn say_why_it_failed(error: &Error) {
    match is_json() {
        true => tracing::error!(target: EXIT, "{error:#}"),
        false => terminal::write_line(format_args!("{ERROR_PREFIX}{error:#}")),
    }
}

/// Passes on a line of a supervised worker, unless it says why that failed, which is given instead.
pub fn relay(index: usize, line: &str) -> Option<String> {
    if let Some(cause) = line.strip_prefix(ERROR_PREFIX) {
        return Some(cause.into());
    }
    match serde_json::from_str::<Map<_, _>>(line) {
        Ok(log) if log.get("target").is_some_and(|target| target == EXIT) => {
            return log.get("message").and_then(Value::as_str).map(String::from);
        }
        Ok(mut log) => {
            log.insert("local_index".into(), index.into());
            terminal::write_line(Value::Object(log));
        }
        Err(_) => say(format_args!("worker {index}: {line}")),
    }
    None
}
