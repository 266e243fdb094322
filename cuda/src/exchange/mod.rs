//! A rank's connection to its group for one epoch: one workspace for all layers, and an endpoint.
//!
//! The device's thread never blocks in the driver on a peer. It polls, so it sees the epoch end, and
//! dropping the connection then releases its stream. The steps in flight run on over garbage, which
//! may reach a peer: that is why the worker uses a step's answers only once all ranks confirm it.

mod nccl;
mod one_sided;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use baton_model::{Config, Error, Limits, Peers, Result, Shard, Strategy};
use bytes::Bytes;

use crate::descriptor::bucket;
use crate::driver::{Buffer, Gpu, Mark};
use crate::program::{Link, Post};
use crate::shapes::parcel_bytes;

pub const STRATEGIES: [Strategy; 3] =
    [Strategy::OneSided, Strategy::NcclSendRecv, Strategy::NcclAllGather];
/// A token's target ranks are the bits of a word.
pub const MAX_RANKS: usize = 32;

/// The workspace starts with a word for each rank to probe, the table of bases, and two flags for
/// each rank. The inboxes follow, and for NCCL an outbox.
const PROBES: usize = 0;
const BASES: usize = PROBES + 4 * MAX_RANKS;
const FLAGS: usize = BASES + 8 * MAX_RANKS;
const INBOXES: usize = FLAGS + 16 * MAX_RANKS;

fn inbox_bytes(config: &Config, limits: &Limits) -> usize {
    config.shard.ranks as usize * bucket(limits.step_tokens as usize) * parcel_bytes(config, false)
}

/// The size of a strategy's workspace.
pub fn bytes(config: &Config, limits: &Limits, strategy: Strategy) -> usize {
    INBOXES + inbox_bytes(config, limits) * if strategy == Strategy::OneSided { 2 } else { 3 }
}

/// What a transport does besides exchanging.
trait Transport: Send + Sync {
    /// Waits for the stream to reach `mark`, unless the epoch ends first.
    fn wait(&self, mark: &Mark) -> Result<()>;
    /// Whether it has failed because a peer went away.
    fn lost_a_peer(&self) -> bool;
    /// Lets the stream past every wait for a peer.
    fn release(&self) -> Result<()>;
}

/// What both transports are set up from.
struct Setup {
    gpu: Gpu,
    shard: Shard,
    peers: Arc<dyn Peers>,
    ended: Arc<AtomicBool>,
    inbox_bytes: usize,
}

impl Setup {
    /// Tells every rank how a stage went here, and fails on all if it failed on any. Returns this
    /// rank's result, and what `share` made of each rank's.
    fn agree<T>(
        &self,
        own: Result<T>,
        share: impl FnOnce(&T) -> Vec<u8>,
    ) -> Result<(T, Vec<Bytes>)> {
        let message = match &own {
            Ok(result) => [vec![1], share(result)].concat(),
            Err(error) => format!("\0{error}").into_bytes(),
        };
        let heard = self.peers.exchange(vec![message.into(); self.shard.ranks as usize]);
        let (own, mut heard) = (own?, heard?);
        for (rank, message) in heard.iter_mut().enumerate() {
            if message.split_to(message.len().min(1))[..] != [1] {
                return Err(Error::Device(format!(
                    "rank {rank}: {}",
                    String::from_utf8_lossy(message)
                )));
            }
        }
        Ok((own, heard))
    }

    fn workspace(&self, bytes: usize) -> Result<Buffer> {
        let buffer = Buffer::to_share(&self.gpu, bytes)?;
        buffer.put(0, &[0u8; INBOXES])?;
        self.gpu.wait()?;
        Ok(buffer)
    }

    /// The post of a workspace in which kernels write to `outboxes` from each rank's `bases`.
    fn post(
        &self,
        workspace: &Buffer,
        bases: &[u64],
        direct: bool,
        collective: bool,
    ) -> Result<Post> {
        workspace.put(BASES, bases)?;
        let [first, second, outbox] =
            [0, 1, 2].map(|index| (INBOXES + index * self.inbox_bytes) as u64);
        let base = workspace.address();
        let outboxes = if direct { [first, second] } else { [outbox; 2] };
        Ok(Post {
            inboxes: [base + first, base + second],
            bytes: self.inbox_bytes,
            bases: base + BASES as u64,
            outboxes,
            direct,
            collective,
        })
    }
}

/// A transport that has passed its probe.
pub struct Connection {
    pub link: Link,
    pub post: Post,
    /// The workspace, if peers map it. It must outlast their connections too.
    pub shared: Option<Arc<Buffer>>,
    transport: Arc<dyn Transport>,
}

impl Connection {
    /// All ranks call it together. If it fails, nothing is held and no peer is left waiting.
    pub fn open(
        gpu: &Gpu,
        config: &Config,
        limits: &Limits,
        strategy: Strategy,
        peers: Arc<dyn Peers>,
    ) -> Result<Self> {
        let ended = Arc::new(AtomicBool::new(false));
        let flag = ended.clone();
        peers.on_abort(Box::new(move || flag.store(true, Ordering::Relaxed)));
        let setup = Setup {
            gpu: gpu.clone(),
            shard: config.shard,
            peers,
            ended,
            inbox_bytes: inbox_bytes(config, limits),
        };
        let bytes = bytes(config, limits, strategy);
        match strategy {
            Strategy::OneSided => one_sided::open(&setup, bytes),
            _ => nccl::open(&setup, bytes, strategy == Strategy::NcclAllGather),
        }
    }

    /// Waits for the stream to reach `mark`, unless the epoch ends first.
    pub fn wait(&self, mark: &Mark) -> Result<()> {
        self.transport.wait(mark).map_err(|error| self.blame(error))
    }

    /// A transport fails when a peer goes away, which ends the epoch and not this rank.
    pub fn blame(&self, error: Error) -> Error {
        if !self.transport.lost_a_peer() {
            return error;
        }
        tracing::warn!("the exchange ended: {error}");
        Error::Aborted
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if let Err(error) = self.transport.release() {
            tracing::warn!("the exchange could not be released: {error}");
        }
    }
}
