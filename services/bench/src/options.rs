//! The command line of `baton bench`. Every option has a `BATON_*` variable.

use std::num::NonZeroU32;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use clap::{Args, Subcommand, ValueEnum, value_parser};
use hyper::Uri;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The longest prompt or reply that may be asked for, which bounds a request's memory.
pub const MAX_TOKENS: u32 = 10_000_000;

#[derive(Args)]
#[allow(missing_docs, reason = "clap would show the comment as the command's help")]
pub struct Options {
    #[command(subcommand)]
    pub(crate) mode: Mode,
}

#[derive(Subcommand)]
pub enum Mode {
    /// Fixed concurrency: each user sends a request when its last has ended
    Users {
        /// Users at once; a list, such as 1,8,64, is a sweep
        #[arg(required = true, value_delimiter = ',', value_parser = count())]
        users: Vec<u32>,
        /// Requests that each user sends
        #[arg(long, env = "BATON_ROUNDS", value_name = "N", default_value_t = 2, value_parser = count())]
        rounds: u32,
        #[command(flatten)]
        lengths: Lengths,
        #[command(flatten)]
        common: Common,
    },
    /// Poisson arrivals, whether or not the server keeps up
    Rate {
        /// Requests a second; a list, such as 2,4,8, is a sweep
        #[arg(required = true, value_delimiter = ',', value_parser = positive)]
        rates: Vec<f64>,
        /// Requests at each rate
        #[arg(long, env = "BATON_REQUESTS", value_name = "N", default_value_t = 200, value_parser = count())]
        requests: u32,
        #[command(flatten)]
        lengths: Lengths,
        #[command(flatten)]
        common: Common,
    },
    /// Generation alone: timed only while every user is past its prefill
    Generation {
        /// Users at once; a list is a sweep
        #[arg(required = true, value_delimiter = ',', value_parser = count())]
        users: Vec<u32>,
        #[command(flatten)]
        lengths: Lengths,
        #[command(flatten)]
        common: Common,
    },
    /// Replay a JSONL trace, such as Mooncake's
    Trace {
        #[command(flatten)]
        replay: Replay,
        #[command(flatten)]
        common: Common,
    },
    /// Compare earlier runs, with no server
    Report {
        /// Files written by --json
        #[arg(required = true)]
        files: Vec<PathBuf>,
        #[command(flatten)]
        outputs: Outputs,
    },
}

#[derive(Args)]
pub struct Lengths {
    /// Tokens in a prompt, after any shared prefix
    #[arg(long, env = "BATON_INPUT", value_name = "N", default_value_t = 1024, value_parser = count())]
    pub input: u32,
    /// Tokens in a reply
    #[arg(long, env = "BATON_OUTPUT", value_name = "N", default_value_t = 256, value_parser = count())]
    pub output: u32,
    /// How far both lengths vary either way
    #[arg(long, env = "BATON_SPREAD", value_name = "PERCENT", default_value_t = 20, value_parser = value_parser!(u32).range(..100))]
    pub spread: u32,
    /// Tokens of a shared prefix before each prompt
    #[arg(long, env = "BATON_PREFIX_TOKENS", value_name = "N", value_parser = count())]
    pub prefix_tokens: Option<u32>,
    /// Different prefixes, which users take in turn
    #[arg(long, env = "BATON_PREFIXES", value_name = "N", default_value_t = 1, value_parser = count(), requires = "prefix_tokens")]
    pub prefixes: u32,
}

#[derive(Args)]
pub struct Replay {
    /// One request a line
    pub file: PathBuf,
    /// Replay this many times faster; a list is a sweep
    #[arg(long, env = "BATON_SPEED", value_name = "X", default_value = "1", value_delimiter = ',', value_parser = positive)]
    pub speed: Vec<f64>,
    /// Ignore the timestamps and deal the lines to this many users; a list is a sweep
    #[arg(long, env = "BATON_USERS", value_name = "N", value_delimiter = ',', value_parser = count(), conflicts_with = "speed")]
    pub users: Vec<u32>,
    /// Read only the first N requests
    #[arg(long, env = "BATON_FIRST", value_name = "N", value_parser = count())]
    pub first: Option<u32>,
    /// Tokens that each of `hash_ids` stands for
    #[arg(long, env = "BATON_BLOCK_TOKENS", value_name = "N", default_value = "512")]
    pub block_tokens: NonZeroU32,
}

#[derive(Args)]
pub struct Common {
    /// The name of these runs in tables and charts [default: the model's]
    #[arg(long, env = "BATON_LABEL", value_name = "TEXT")]
    pub label: Option<String>,
    /// Users in a short untimed first pass; 0 skips it
    #[arg(long, env = "BATON_WARM", value_name = "N", default_value_t = 1)]
    pub warm: u32,
    #[command(flatten)]
    pub server: Server,
    #[command(flatten)]
    pub limits: Limits,
    #[command(flatten)]
    pub outputs: Outputs,
}

#[derive(Args)]
#[command(next_help_heading = "Server")]
pub struct Server {
    /// An OpenAI server as http:// or https://, or Baton's gRPC as grpc:// or grpcs://
    #[arg(long, env = "BATON_URL", default_value = "http://127.0.0.1:8000", value_parser = url)]
    pub url: Uri,
    /// Sent as a bearer token
    #[arg(long, env = "BATON_API_KEY", value_name = "KEY", hide_env_values = true)]
    pub api_key: Option<String>,
    /// The model to ask for [default: the first that the server lists]
    #[arg(long, env = "BATON_SERVED_NAME", value_name = "NAME")]
    pub served_name: Option<String>,
    /// How prompts are sent
    #[arg(long, env = "BATON_PROMPTS", value_name = "FORM", default_value = "ids")]
    pub prompts: Form,
    /// Prompts use ids below this [default: the model's over gRPC, else 32000]
    #[arg(long, env = "BATON_VOCAB", value_name = "N", value_parser = count())]
    pub vocab: Option<u32>,
    /// Fields to set in each HTTP request; null removes one
    #[arg(long, env = "BATON_EXTRA_BODY", value_name = "JSON", value_parser = object)]
    pub extra_body: Option<Map<String, Value>>,
    /// When a request counts as failed
    #[arg(long, env = "BATON_TIMEOUT", value_name = "SECONDS", default_value_t = 600.0, value_parser = positive)]
    pub timeout: f64,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Form {
    /// A completion of token ids, whose length is exact
    Ids,
    /// A completion of words
    Text,
    /// A chat of words
    Chat,
}

#[derive(Args, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[command(next_help_heading = "Goodput")]
pub struct Limits {
    /// A good reply's longest time to its first token
    #[arg(long, env = "BATON_MAX_TTFT", value_name = "MS", value_parser = positive)]
    pub max_ttft: Option<f64>,
    /// Its longest mean time for each later token
    #[arg(long, env = "BATON_MAX_TPOT", value_name = "MS", value_parser = positive)]
    pub max_tpot: Option<f64>,
    /// Its longest time from end to end
    #[arg(long, env = "BATON_MAX_E2E", value_name = "MS", value_parser = positive)]
    pub max_e2e: Option<f64>,
}

#[derive(Args)]
#[command(next_help_heading = "Results")]
pub struct Outputs {
    /// Write every figure here
    #[arg(long, env = "BATON_JSON", value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Draw the report here
    #[arg(long, env = "BATON_HTML", value_name = "FILE")]
    pub html: Option<PathBuf>,
}

fn count() -> clap::builder::RangedI64ValueParser<u32> {
    value_parser!(u32).range(1..=i64::from(MAX_TOKENS))
}

fn positive(text: &str) -> Result<f64, &'static str> {
    const RANGE: RangeInclusive<f64> = 1e-3..=1e9;
    text.parse().ok().filter(|x| RANGE.contains(x)).ok_or("must be a number from 0.001 to 1e9")
}

fn object(text: &str) -> serde_json::Result<Map<String, Value>> {
    serde_json::from_str(text)
}

fn url(text: &str) -> Result<Uri, String> {
    let scheme = if text.contains("://") { "" } else { "http://" };
    let url = format!("{scheme}{text}").parse::<Uri>().map_err(|error| error.to_string())?;
    if !matches!(url.scheme_str(), Some("http" | "https" | "grpc" | "grpcs")) {
        return Err("must start with http://, https://, grpc:// or grpcs://".into());
    }
    // The URL is written into results, which people pass around.
    if text.contains(['@', '?']) {
        return Err("may hold no password or query; a key goes in --api-key".into());
    }
    Ok(url)
}
