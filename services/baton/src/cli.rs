//! The command line. Every option has a `BATON_*` variable, which the option overrides.

use baton_coordinator::{Layout, Settings};
use baton_model::{Parallelism, Strategy};
use clap::{Args, Parser, Subcommand, value_parser};

use crate::device::{Choice, KvCache};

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
}

impl Cli {
    pub fn log_filter(&self) -> String {
        let default = match self.command {
            Command::Coordinator(_) | Command::Worker(_) => "error,baton=info",
            _ => "error,baton=warn",
        };
        self.log.as_deref().unwrap_or(default).into()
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
}

/// A model, and how one group holds it.
#[derive(Args)]
pub struct Group {
    /// A name on the Hugging Face hub, or a folder
    #[arg(env = "BATON_MODEL", default_value = DEFAULT_MODEL)]
    pub model: String,
    /// Ranks in a group, each with its own requests and its share of the experts [default: 1]
    #[arg(long, env = "BATON_RANKS", value_name = "N", value_parser = value_parser!(u32).range(1..=256))]
    pub ranks: Option<u32>,
    /// Or ranks in a group that splits heads and experts, and runs every request on all of them
    #[arg(long, env = "BATON_TENSOR_PARALLEL", value_name = "N", value_parser = value_parser!(u32).range(1..=256), conflicts_with = "ranks")]
    pub tensor_parallel: Option<u32>,
    /// How ranks exchange tokens: one-sided, nccl-send-recv, nccl-all-gather or sockets [default: the first that works]
    #[arg(long, env = "BATON_STRATEGY", value_name = "NAME")]
    pub strategy: Option<Strategy>,
    /// Sequences that a worker runs at once [default: what suits its device]
    #[arg(long, env = "BATON_MAX_SEQUENCES", value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub max_sequences: Option<u32>,
    /// Tokens in a worker's KV cache [default: what suits its device]
    #[arg(long, env = "BATON_CACHE_TOKENS", value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub cache_tokens: Option<u32>,
    /// Tokens in a prompt and its reply together [default: the model's, if the cache holds it]
    #[arg(long, env = "BATON_MAX_CONTEXT", value_name = "N", value_parser = value_parser!(u32).range(2..))]
    pub max_context: Option<u32>,
}

impl Group {
    pub fn layout(&self) -> Layout {
        match self.tensor_parallel {
            Some(ranks) => Layout { ranks, parallelism: Parallelism::Tensor },
            None => Layout { ranks: self.ranks.unwrap_or(1), parallelism: Parallelism::Data },
        }
    }

    /// A coordinator's settings, as far as these options give them.
    pub fn settings(&self) -> Settings {
        Settings {
            layout: self.layout(),
            strategy: self.strategy,
            max_sequences: self.max_sequences,
            cache_tokens: self.cache_tokens,
            max_context: self.max_context,
            ..Settings::default()
        }
    }
}

#[derive(Args)]
pub struct Cluster {
    #[command(flatten)]
    pub group: Group,
    /// What requests call the model [default: MODEL]
    #[arg(long, env = "BATON_SERVED_NAME", value_name = "NAME")]
    pub served_name: Option<String>,
    /// The longest that a prompt waits to start together with those of other ranks
    #[arg(long, env = "BATON_PREFILL_HOLD_MS", value_name = "MS", default_value_t = Settings::default().prefill_hold.as_millis() as u32)]
    pub prefill_hold_ms: u32,
    /// The longest that a rank may take over one stage of warmup
    #[arg(long, env = "BATON_WARMUP_TIMEOUT", value_name = "SECONDS", default_value_t = Settings::default().warmup_timeout.as_secs() as u32, value_parser = value_parser!(u32).range(1..))]
    pub warmup_timeout: u32,
    /// Requests that may wait while every worker is full
    #[arg(long, env = "BATON_MAX_QUEUE", value_name = "N", default_value_t = Settings::default().queue)]
    pub max_queue: usize,
    /// Where to serve the OpenAI API; port 0 takes a free one
    #[arg(long, env = "BATON_HTTP", value_name = "ADDR", default_value = DEFAULT_HTTP)]
    pub http: String,
    /// Where to serve gRPC; port 0 takes a free one
    #[arg(long, env = "BATON_GRPC", value_name = "ADDR", default_value = DEFAULT_GRPC)]
    pub grpc: String,
    /// What workers must present; needed unless --internal is on loopback
    #[arg(long, env = "BATON_SECRET", hide_env_values = true)]
    pub secret: Option<String>,
}

#[derive(Args)]
pub struct Worker {
    /// The coordinator's --internal address
    #[arg(long, env = "BATON_COORDINATOR", value_name = "ADDR", default_value = DEFAULT_INTERNAL)]
    pub coordinator: String,
    /// The coordinator's --secret
    #[arg(long, env = "BATON_SECRET", hide_env_values = true)]
    pub secret: Option<String>,
    /// What its group does
    #[arg(long, env = "BATON_ROLE", default_value = "both")]
    pub role: String,
    /// Its group
    #[arg(long, env = "BATON_GROUP", value_name = "G", default_value_t = 0)]
    pub group: u32,
    /// Its place in the group
    #[arg(long, env = "BATON_RANK", value_name = "I", default_value_t = 0)]
    pub rank: u32,
    /// Where the other ranks of its group reach it, as HOST or HOST:PORT; beyond loopback it needs --secret
    #[arg(long, env = "BATON_ADVERTISE", value_name = "ADDR", default_value = "127.0.0.1")]
    pub advertise: String,
    /// Where the model runs
    #[arg(long, env = "BATON_DEVICE", default_value = "auto")]
    pub device: Choice,
    /// The KV cache's type on a GPU; fp8 holds twice the tokens, a little less exactly
    #[arg(long, env = "BATON_KV_CACHE", default_value = "bf16")]
    pub kv_cache: KvCache,
    /// Workers on this machine, which share its devices
    #[arg(long, env = "BATON_LOCAL_WORKERS", value_name = "N", default_value_t = 1)]
    pub local_workers: u32,
    /// Its place among those, which picks its GPU
    #[arg(long, env = "BATON_LOCAL_INDEX", value_name = "I", default_value_t = 0)]
    pub local_index: u32,
    /// Set by `baton up`: exit when standard input closes
    #[arg(long, hide = true)]
    pub supervised: bool,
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
}

/// The URL of a server that the user named with or without a scheme.
pub fn url(address: &str) -> String {
    let scheme = if address.contains("://") { "" } else { "http://" };
    format!("{scheme}{}", address.trim_end_matches('/'))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_option_has_its_variable_and_is_documented() {
        let page = include_str!("../../../docs/cli.md");
        let cli = Cli::command();
        let options = cli.get_subcommands().chain([&cli]).flat_map(clap::Command::get_arguments);
        for option in options.filter(|option| !option.is_hide_set()) {
            let Some(long) = option.get_long() else { continue };
            let variable = format!("BATON_{}", long.to_uppercase().replace('-', "_"));
            assert_eq!(option.get_env(), Some(variable.as_ref()));
            assert!(page.contains(&format!("| `--{long}")), "docs/cli.md lacks --{long}");
        }
    }
}
