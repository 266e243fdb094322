//! The command line. Every option has a `BATON_*` variable, which the option overrides.

mod cluster;
mod serving;
mod worker;

use clap::parser::ValueSource;
use clap::{Arg, Args, CommandFactory, FromArgMatches, Parser, Subcommand, value_parser};

use crate::device::{Choice, KvCache};
use crate::logging::{self, Format};
pub use cluster::{Cluster, Group};
pub use serving::{Client, Lifecycle, Public};
pub use worker::Worker;

const DEFAULT_MODEL: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";
pub const DEFAULT_HTTP: &str = "127.0.0.1:8000";
pub const DEFAULT_GRPC: &str = "127.0.0.1:50051";
const DEFAULT_INTERNAL: &str = "127.0.0.1:50052";

#[derive(Parser)]
#[command(version, about)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// What to log: a level, or `target=level` pairs [default: warn for `up`, else info]
    #[arg(long, global = true, env = "BATON_LOG", value_name = "FILTER", display_order = 100)]
    log: Option<String>,
    /// How standard error is written
    #[arg(long, global = true, env = "BATON_LOG_FORMAT", value_name = "FORMAT")]
    #[arg(default_value = "text", display_order = 101)]
    log_format: Format,
}

impl Cli {
    /// Parses the command line, or exits. An option also overrides the variables of those that it
    /// cannot be used with.
    pub fn read() -> Self {
        let mut cli = Self::command();
        if let Some((name, found)) = cli.clone().ignore_errors(true).get_matches().subcommand() {
            let typed = |option: &&Arg| {
                found.value_source(option.get_id().as_str()) == Some(ValueSource::CommandLine)
            };
            cli = cli.mut_subcommand(name, |command| {
                let all = command.clone();
                let bars =
                    |one: &Arg, other: &Arg| all.get_arg_conflicts_with(one).contains(&other);
                command.mut_args(|option| {
                    let mut given = all.get_arguments().filter(typed);
                    let beaten = given.any(|given| bars(given, &option) || bars(&option, given));
                    if beaten { option.env(None) } else { option }
                })
            });
        }
        Self::from_arg_matches(&cli.get_matches()).unwrap_or_else(|error| error.exit())
    }

    pub fn logging(&self) -> logging::Settings {
        let default = match self.command {
            Command::Coordinator(_) | Command::Worker(_) => "error,baton=info",
            _ => "error,baton=warn",
        };
        let filter = self.log.as_deref().unwrap_or(default).into();
        logging::Settings { filter, format: self.log_format }
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Serve a model from a coordinator and its workers on this machine
    Up(Up),
    /// Run a coordinator and its gateway, for workers to join
    Coordinator(Coordinator),
    /// Run one worker
    Worker(Worker),
    /// Talk to a served model
    Chat(Chat),
    /// Show a cluster's workers
    Status(Status),
    /// Show what would fit a GPU, from a model's config alone
    Plan(Plan),
    /// Measure a served model under load
    Bench(Box<baton_bench::Options>),
}

#[derive(Args)]
pub struct Up {
    /// Where the model runs
    #[arg(long, env = "BATON_DEVICE", default_value = "auto")]
    pub device: Choice,
    /// The KV cache's type on a GPU; fp8 holds twice the tokens, a little less exactly
    #[arg(long, env = "BATON_KV_CACHE", default_value = "bf16")]
    pub kv_cache: KvCache,
    /// Copies of the model, each in a group of workers [default: as many as there are GPUs for, or 1]
    #[arg(long, env = "BATON_GROUPS", value_name = "N", value_parser = value_parser!(u32).range(1..=1024))]
    pub groups: Option<u32>,
    /// Or groups that only compute prompts [default: 1 if there are generation groups]
    #[arg(long, env = "BATON_PREFILL", value_name = "N", value_parser = value_parser!(u32).range(0..=1024), conflicts_with = "groups")]
    pub prefill: Option<u32>,
    /// And groups that generate from them [default: 1 if there are prefill groups]
    #[arg(long, env = "BATON_GENERATION", value_name = "N", value_parser = value_parser!(u32).range(1..=1024), conflicts_with = "groups")]
    pub generation: Option<u32>,
    #[command(flatten)]
    pub cluster: Cluster,
    /// Where workers join
    #[arg(long, env = "BATON_INTERNAL", value_name = "ADDR", default_value = "127.0.0.1:0")]
    pub internal: String,
}

#[derive(Args)]
pub struct Coordinator {
    #[command(flatten)]
    pub cluster: Cluster,
    /// Where workers join
    #[arg(long, env = "BATON_INTERNAL", value_name = "ADDR", default_value = DEFAULT_INTERNAL)]
    pub internal: String,
    /// A Kubernetes Lease, whose holder leads while the other coordinators stand by
    #[arg(long, env = "BATON_LEASE", value_name = "NAME")]
    pub lease: Option<String>,
    /// The IP address at which the others and the workers reach it [default: that of --internal]
    #[arg(long, env = "BATON_ADVERTISE", value_name = "IP")]
    pub advertise: Option<String>,
    /// Have only those workers load the model that were given the same
    #[arg(long, env = "BATON_ROLLOUT", value_name = "TEXT")]
    pub rollout: Option<String>,
}

#[derive(Args)]
pub struct Plan {
    #[command(flatten)]
    pub group: Group,
    /// One GPU's memory; the default is an 80 GB H100's
    #[arg(long, env = "BATON_GPU_MEMORY", value_name = "GIB", default_value_t = 79.0)]
    pub gpu_memory: f64,
    /// The KV cache's type on a GPU; fp8 holds twice the tokens, a little less exactly
    #[arg(long, env = "BATON_KV_CACHE", default_value = "bf16")]
    pub kv_cache: KvCache,
}

#[derive(Args)]
pub struct Chat {
    /// Answer this and exit. Without it, each line of input is a turn
    pub message: Option<String>,
    /// The cluster's gRPC address
    #[arg(long, env = "BATON_GRPC", value_name = "ADDR", default_value = DEFAULT_GRPC)]
    pub grpc: String,
    #[command(flatten)]
    pub client: Client,
    /// A system message to start with
    #[arg(long, env = "BATON_SYSTEM", value_name = "TEXT")]
    pub system: Option<String>,
    /// The most tokens in a reply [default: what the context holds]
    #[arg(long, env = "BATON_MAX_TOKENS", value_name = "N")]
    pub max_tokens: Option<u32>,
    /// 0 takes the likeliest token [default: the model's]
    #[arg(long, env = "BATON_TEMPERATURE", value_name = "T")]
    pub temperature: Option<f32>,
    /// Makes replies repeatable
    #[arg(long, env = "BATON_SEED", value_name = "N")]
    pub seed: Option<u64>,
}

#[derive(Args)]
pub struct Status {
    /// The cluster's HTTP address
    #[arg(long, env = "BATON_HTTP", value_name = "ADDR", default_value = DEFAULT_HTTP)]
    pub http: String,
    #[command(flatten)]
    pub client: Client,
}

/// The URL of a server that the user named with or without a scheme.
pub fn url(address: &str) -> String {
    let scheme = if address.contains("://") { "" } else { "http://" };
    format!("{scheme}{}", address.trim_end_matches('/'))
}

#[cfg(test)]
mod tests;
