//! The options of `baton worker`.

use baton_model::Role;
use clap::{Args, value_parser};

use super::{DEFAULT_INTERNAL, Lifecycle};
use crate::device::{Choice, KvCache};

#[derive(Args)]
#[command(args_override_self = true)]
pub struct Worker {
    /// The --internal address of any coordinator, or of a proxy for them
    #[arg(long, env = "BATON_COORDINATOR", value_name = "ADDR", default_value = DEFAULT_INTERNAL)]
    pub coordinator: String,
    /// The coordinator's --secret
    #[arg(long, env = "BATON_SECRET", hide_env_values = true)]
    pub secret: Option<String>,
    /// What its group does: prefill, generation or both
    #[arg(long, env = "BATON_ROLE", default_value = "both")]
    pub role: Role,
    /// Its group, among those of its role: a number, or a name
    #[arg(long, env = "BATON_GROUP", value_name = "G", default_value = "0")]
    pub group: String,
    /// Its place in the group
    #[arg(long, env = "BATON_RANK", value_name = "I", default_value_t = 0)]
    pub rank: u32,
    /// Where other workers reach it, as HOST or HOST:PORT; beyond loopback it needs --secret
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
    /// Run so many ranks, from --rank times N on, each as a process that is restarted if it is lost
    #[arg(long, env = "BATON_PROCESSES", value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=256))]
    pub processes: u32,
    /// Load a model only for a coordinator that was given the same
    #[arg(long, env = "BATON_ROLLOUT", value_name = "TEXT")]
    pub rollout: Option<String>,
    #[command(flatten)]
    pub lifecycle: Lifecycle,
    /// Set by a parent process: exit when standard input closes
    #[arg(long, hide = true)]
    pub supervised: bool,
    /// Set by a parent that is not the coordinator: write vitals to standard output
    #[arg(long, hide = true)]
    pub show_vitals: bool,
}
