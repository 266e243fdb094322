//! The options that become a coordinator's settings.

use std::time::Duration;

use baton_coordinator::{Layout, Settings};
use baton_model::{Parallelism, Strategy, Transport};
use clap::{Args, value_parser};

use super::{DEFAULT_MODEL, Lifecycle, Public};

/// A model, and how one group holds it.
#[derive(Args)]
pub struct Group {
    /// A name on the Hugging Face hub, or a folder
    #[arg(env = "BATON_MODEL", default_value = DEFAULT_MODEL)]
    pub model: String,
    /// A branch, tag or commit of a hub model [default: main]
    #[arg(long, env = "BATON_REVISION")]
    pub revision: Option<String>,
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

fn layout(ranks: Option<u32>, tensor_parallel: Option<u32>) -> Option<Layout> {
    let data = ranks.map(|ranks| Layout { ranks, parallelism: Parallelism::Data });
    tensor_parallel.map(|ranks| Layout { ranks, parallelism: Parallelism::Tensor }).or(data)
}

impl Group {
    /// A coordinator's settings, as far as these options give them.
    pub fn settings(&self) -> Settings {
        Settings {
            layout: layout(self.ranks, self.tensor_parallel).unwrap_or(Settings::default().layout),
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
    #[command(flatten)]
    pub sides: Sides,
    /// What requests call the model [default: MODEL]
    #[arg(long, env = "BATON_SERVED_NAME", value_name = "NAME")]
    pub served_name: Option<String>,
    /// The longest that a prompt waits to start together with those of other ranks
    #[arg(long, env = "BATON_PREFILL_HOLD_MS", value_name = "MS", default_value_t = Settings::default().prefill_hold.as_millis() as u32)]
    pub prefill_hold_ms: u32,
    /// The longest that a rank may take over one stage of warmup
    #[arg(long, env = "BATON_WARMUP_TIMEOUT", value_name = "SECONDS", default_value_t = Settings::default().warmup_timeout.as_secs() as u32, value_parser = value_parser!(u32).range(1..))]
    pub warmup_timeout: u32,
    /// The longest that a worker may be silent, or its step make no progress
    #[arg(long, env = "BATON_WORKER_TIMEOUT", value_name = "SECONDS", default_value_t = Settings::default().worker_timeout.as_secs() as u32, value_parser = value_parser!(u32).range(1..))]
    pub worker_timeout: u32,
    /// The longest that requests with no deadline wait for a restart when no group is left
    #[arg(long, env = "BATON_RESTART_WAIT", value_name = "SECONDS", default_value_t = Settings::default().restart_wait.as_secs() as u32)]
    pub restart_wait: u32,
    /// Requests that may wait while every worker is full
    #[arg(long, env = "BATON_MAX_QUEUE", value_name = "N", default_value_t = Settings::default().queue)]
    pub max_queue: usize,
    #[command(flatten)]
    pub public: Public,
    #[command(flatten)]
    pub lifecycle: Lifecycle,
    /// What workers must present; needed unless --internal is on loopback
    #[arg(long, env = "BATON_SECRET", hide_env_values = true)]
    pub secret: Option<String>,
}

impl Cluster {
    /// A coordinator's settings, but for the model.
    pub fn settings(&self) -> Settings {
        let sides = &self.sides;
        Settings {
            prefill_layout: layout(sides.prefill_ranks, sides.prefill_tensor_parallel),
            generation_layout: layout(sides.generation_ranks, sides.generation_tensor_parallel),
            local_prefill_tokens: sides.local_prefill_tokens,
            transport: sides.transport,
            transfer_timeout: Duration::from_secs(sides.transfer_timeout.into()),
            prefill_hold: Duration::from_millis(self.prefill_hold_ms.into()),
            warmup_timeout: Duration::from_secs(self.warmup_timeout.into()),
            worker_timeout: Duration::from_secs(self.worker_timeout.into()),
            restart_wait: Duration::from_secs(self.restart_wait.into()),
            queue: self.max_queue,
            secret: self.secret.clone(),
            ..self.group.settings()
        }
    }
}

/// How prefill and generation groups differ, and how requests pass between them.
#[derive(Args)]
pub struct Sides {
    /// --ranks, for prefill groups only
    #[arg(long, env = "BATON_PREFILL_RANKS", value_name = "N", value_parser = value_parser!(u32).range(1..=256))]
    prefill_ranks: Option<u32>,
    /// --tensor-parallel, for prefill groups only
    #[arg(long, env = "BATON_PREFILL_TENSOR_PARALLEL", value_name = "N", value_parser = value_parser!(u32).range(1..=256), conflicts_with = "prefill_ranks")]
    prefill_tensor_parallel: Option<u32>,
    /// --ranks, for generation groups only
    #[arg(long, env = "BATON_GENERATION_RANKS", value_name = "N", value_parser = value_parser!(u32).range(1..=256))]
    generation_ranks: Option<u32>,
    /// --tensor-parallel, for generation groups only
    #[arg(long, env = "BATON_GENERATION_TENSOR_PARALLEL", value_name = "N", value_parser = value_parser!(u32).range(1..=256), conflicts_with = "generation_ranks")]
    generation_tensor_parallel: Option<u32>,
    /// A generation worker computes a prompt itself if it lacks at most so many of its tokens
    #[arg(long, env = "BATON_LOCAL_PREFILL_TOKENS", value_name = "N", default_value_t = Settings::default().local_prefill_tokens)]
    local_prefill_tokens: u32,
    /// How the KV cache reaches generation workers: ipc, nccl or grpc [default: the first that works]
    #[arg(long, env = "BATON_TRANSPORT", value_name = "NAME")]
    transport: Option<Transport>,
    /// The longest that a transfer may make no progress before its prompt is computed again
    #[arg(long, env = "BATON_TRANSFER_TIMEOUT", value_name = "SECONDS", default_value_t = Settings::default().transfer_timeout.as_secs() as u32, value_parser = value_parser!(u32).range(1..))]
    transfer_timeout: u32,
}
