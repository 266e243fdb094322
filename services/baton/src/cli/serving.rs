//! The options of the public ports, of their clients, and of a server's life under an orchestrator.

use std::path::PathBuf;

use clap::{Args, value_parser};

use super::{DEFAULT_GRPC, DEFAULT_HTTP};

#[derive(Args)]
pub struct Public {
    /// Where to serve the OpenAI API; port 0 takes a free one
    #[arg(long, env = "BATON_HTTP", value_name = "ADDR", default_value = DEFAULT_HTTP)]
    pub http: String,
    /// Where to serve gRPC; port 0 takes a free one
    #[arg(long, env = "BATON_GRPC", value_name = "ADDR", default_value = DEFAULT_GRPC)]
    pub grpc: String,
    /// What clients must present, or several keys with commas between
    #[arg(long, env = "BATON_API_KEY", value_name = "KEY", hide_env_values = true)]
    #[arg(value_delimiter = ',')]
    pub api_key: Vec<String>,
    /// A certificate chain in PEM, with which both ports take only TLS
    #[arg(long, env = "BATON_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// Its private key in PEM
    #[arg(long, env = "BATON_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// The largest HTTP body or gRPC message that is read
    #[arg(long, env = "BATON_MAX_REQUEST_MIB", value_name = "MIB", value_parser = value_parser!(u32).range(1..=1024))]
    #[arg(default_value_t = (baton_gateway::MAX_REQUEST_BYTES >> 20) as u32)]
    pub max_request_mib: u32,
}

#[derive(Args)]
pub struct Lifecycle {
    /// Where to answer /startupz, /readyz and /livez
    #[arg(long, env = "BATON_PROBES", value_name = "ADDR")]
    pub probes: Option<String>,
    /// The longest that requests are waited for after SIGTERM
    #[arg(long, env = "BATON_DRAIN_TIMEOUT", value_name = "SECONDS", default_value_t = 60)]
    pub drain_timeout: u32,
}

#[derive(Args)]
pub struct Client {
    /// The cluster's API key, if it has one
    #[arg(long, env = "BATON_API_KEY", value_name = "KEY", hide_env_values = true)]
    api_key: Option<String>,
}

impl Client {
    /// The value of the `authorization` header. The variable may be a server's, which lists keys.
    pub fn authorization(&self) -> Option<String> {
        Some(format!("Bearer {}", self.api_key.as_ref()?.split(',').next()?.trim()))
    }
}
