//! The port at which a worker's peers reach it, and the start of each epoch's mesh.
//!
//! A rank calls those below it, at addresses that come from the coordinator. It opens with a digest
//! of the secret, which is checked before anything else is read, then the epoch and its rank. A
//! caller that gets any of these wrong is hung up on, and nothing else is disturbed.
//!
//! A worker that wants pages gives no epoch but [`TRANSFER`], then the incarnation that it expects,
//! and goes on in gRPC.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, lookup_host};
use tokio::sync::{mpsc, watch};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

use super::Mesh;

/// How long a call may take to be answered, or a caller to say who it is.
const PATIENCE: Duration = Duration::from_secs(20);
/// Callers that may be unidentified at once. Others wait to be accepted.
const CALLERS: usize = 256;
/// The pause after a failure to accept, which is most often a want of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// No epoch has this number.
const TRANSFER: u64 = 0;

pub type Key = [u8; 32];
type Current = Option<Arc<Mesh>>;

/// Dropping it closes the port and ends the epoch.
pub struct Door {
    pub address: SocketAddr,
    pub key: Key,
    /// Changes to the reason whenever an epoch stalls.
    pub stalls: watch::Sender<String>,
    current: watch::Sender<Current>,
    accepting: AbortHandle,
}

impl Door {
    /// Listens at `host` or `host:port`, which must be on loopback unless there is a secret.
    /// Also gives the connections of those that call this `incarnation` for pages.
    pub async fn open(
        at: &str,
        secret: Option<&str>,
        incarnation: u64,
    ) -> io::Result<(Self, mpsc::Receiver<TcpStream>)> {
        let found = match at.parse::<IpAddr>() {
            Ok(ip) => Some(SocketAddr::new(ip, 0)),
            Err(_) if at.contains(':') => lookup_host(at).await?.next(),
            Err(_) => lookup_host((at, 0)).await?.next(),
        };
        let address = found.filter(|address| !address.ip().is_unspecified());
        let address = address.ok_or_else(|| io::Error::other("it names no one host"))?;
        let secret = secret.unwrap_or_default();
        if secret.is_empty() && !address.ip().is_loopback() {
            return Err(io::Error::other("it is not on loopback, so it needs a secret"));
        }
        let listener = TcpListener::bind(address).await?;
        let (address, key) = (listener.local_addr()?, Sha256::digest(secret).into());
        let current = watch::Sender::new(None);
        let (transfers, callers) = mpsc::channel(CALLERS);
        let porter = Porter { key, incarnation, current: current.subscribe(), transfers };
        let accepting = tokio::spawn(accept(listener, porter)).abort_handle();
        Ok((Self { address, key, stalls: watch::Sender::default(), current, accepting }, callers))
    }

    /// The mesh of the latest epoch, whenever it is looked at.
    pub fn current(&self) -> watch::Receiver<Current> {
        self.current.subscribe()
    }

    /// Ends the last epoch, and starts to form the mesh of another.
    pub fn begin(&self, epoch: u64, rank: u32, addresses: &[String], patience: Duration) {
        self.end("a new epoch began");
        let mesh = Arc::new(Mesh::new(
            epoch,
            rank as usize,
            addresses.len(),
            patience,
            self.stalls.clone(),
        ));
        self.current.send_replace(Some(mesh.clone()));
        let greeting = [&self.key[..], &epoch.to_be_bytes(), &rank.to_be_bytes()].concat();
        for (peer, address) in addresses.iter().take(rank as usize).cloned().enumerate() {
            let (mesh, greeting) = (mesh.clone(), greeting.clone());
            tokio::spawn(async move {
                let call = async {
                    let mut stream = timeout(PATIENCE, TcpStream::connect(&address)).await??;
                    stream.write_all(&greeting).await?;
                    mesh.attach(peer, stream.into_std()?)
                };
                if let Err(error) = call.await {
                    mesh.stall(format!(
                        "cannot reach rank {peer} at {address} (its --advertise): {error}"
                    ));
                }
            });
        }
    }

    /// Ends the epoch, if there is one.
    pub fn end(&self, reason: &str) {
        if let Some(mesh) = &*self.current.borrow() {
            mesh.end(reason);
        }
    }

    /// Ends the epoch, and lets the next coordinator number its own as it will.
    pub fn forget(&self) {
        if let Some(mesh) = &*self.current.borrow() {
            mesh.end("the coordinator is gone");
            mesh.state().forgotten = true;
        }
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        self.accepting.abort();
        self.end("the worker is stopping");
    }
}

/// Opens a connection on which to ask a worker for pages.
pub async fn call_for_pages(address: &str, key: Key, incarnation: u64) -> io::Result<TcpStream> {
    let mut stream = timeout(PATIENCE, TcpStream::connect(address)).await??;
    stream.set_nodelay(true)?;
    stream
        .write_all(&[&key[..], &TRANSFER.to_be_bytes(), &incarnation.to_be_bytes()].concat())
        .await?;
    Ok(stream)
}

/// What it takes to admit a caller.
#[derive(Clone)]
struct Porter {
    key: Key,
    incarnation: u64,
    current: watch::Receiver<Current>,
    transfers: mpsc::Sender<TcpStream>,
}

async fn accept(listener: TcpListener, porter: Porter) {
    let mut callers = JoinSet::new();
    loop {
        if callers.len() == CALLERS {
            callers.join_next().await;
        }
        match listener.accept().await {
            Ok((stream, _)) => {
                drop(callers.spawn(timeout(PATIENCE, admit(stream, porter.clone()))))
            }
            Err(_) => sleep(ACCEPT_PAUSE).await,
        }
    }
}

async fn admit(mut stream: TcpStream, porter: Porter) -> Option<()> {
    let Porter { key, incarnation, mut current, transfers } = porter;
    let mut given = Key::default();
    stream.read_exact(&mut given).await.ok()?;
    bool::from(given.ct_eq(&key)).then_some(())?;
    let epoch = stream.read_u64().await.ok()?;
    if epoch == TRANSFER {
        (stream.read_u64().await.ok()? == incarnation).then_some(())?;
        stream.set_nodelay(true).ok()?;
        return transfers.send(stream).await.ok();
    }
    let rank = stream.read_u32().await.ok()? as usize;
    // The caller may have heard of the epoch first.
    let begun = |mesh: &Current| {
        mesh.as_ref().is_some_and(|mesh| mesh.epoch >= epoch && !mesh.state().forgotten)
    };
    let mesh = current.wait_for(begun).await.ok()?.clone();
    let mesh = mesh.filter(|mesh| mesh.epoch == epoch && rank > mesh.rank)?;
    mesh.attach(rank, stream.into_std().ok()?).ok()
}
