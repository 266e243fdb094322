//! A coordinator's listeners. They are taken first of all, so that a port that is in use or unsafe,
//! or a certificate that is unfit, costs no download and no load.

use std::fmt;
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use baton_gateway::Tls;
use tokio::net::{TcpListener, TcpSocket, lookup_host};
use tokio_util::sync::CancellationToken;

use crate::cli::{Cluster, Public};
use crate::probes::Probes;

/// Connections that may wait to be accepted. One that finds no room tries again only after a second.
const BACKLOG: u32 = 4096;

/// The addresses that were really bound.
#[derive(Clone, Copy)]
pub struct Addresses {
    http: SocketAddr,
    grpc: SocketAddr,
    pub internal: SocketAddr,
    tls: bool,
}

impl Addresses {
    pub fn http(&self) -> String {
        format!("{}://{}", if self.tls { "https" } else { "http" }, self.http)
    }

    pub fn grpc(&self) -> String {
        format!("{}{}", if self.tls { "https://" } else { "" }, self.grpc)
    }
}

impl fmt::Display for Addresses {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (http, grpc, internal) = (self.http(), self.grpc(), self.internal);
        write!(out, "  HTTP      {http}\n  gRPC      {grpc}\n  Internal  {internal}")
    }
}

pub struct Ports {
    pub addresses: Addresses,
    pub public: baton_gateway::Ports,
    pub internal: TcpListener,
    pub probes: Probes,
}

impl Ports {
    pub async fn bind(options: &Cluster, internal: &str, drain: CancellationToken) -> Result<Self> {
        let Public { http, grpc, api_key, tls_cert, tls_key, max_request_mib } = &options.public;
        let keys: Vec<_> = api_key.iter().map(|key| key.trim().to_owned()).collect();
        ensure!(
            keys.iter().all(|key| !key.is_empty() && key.bytes().all(|it| it.is_ascii_graphic())),
            "each key of --api-key must be one or more printable ASCII characters, with no space"
        );
        let files = tls_cert.as_ref().zip(tls_key.as_ref());
        let tls = files.map(|(chain, key)| Tls::load(chain, key)).transpose()?;
        let bind = async |option: &str, address: &str| {
            let listener = listen(address).await;
            listener.with_context(|| format!("cannot listen on {address} (set by --{option})"))
        };
        let (http, grpc) = (bind("http", http).await?, bind("grpc", grpc).await?);
        let internal = bind("internal", internal).await?;
        let addresses = Addresses {
            http: http.local_addr()?,
            grpc: grpc.local_addr()?,
            internal: internal.local_addr()?,
            tls: tls.is_some(),
        };
        baton_coordinator::check_port(addresses.internal, options.secret.as_deref())?;
        let probes = Probes::open(options.lifecycle.probes.as_deref())?;
        let max_request_bytes = (*max_request_mib as usize) << 20;
        let public = baton_gateway::Ports { http, grpc, keys, tls, max_request_bytes, drain };
        Ok(Self { addresses, public, internal, probes })
    }
}

async fn listen(address: &str) -> Result<TcpListener> {
    let address = lookup_host(address).await?.next().context("it names no host")?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket.listen(BACKLOG)?)
}
