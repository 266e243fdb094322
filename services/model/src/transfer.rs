//! Moves cached pages between workers, beside their steps and never on the thread that runs them.
//!
//! A store knows nothing of leases. Its caller holds one on every page that it names until the call
//! returns, and asks to read only pages whose steps have finished.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use crate::{Page, Result};

/// A way to move pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Transport {
    /// The receiver's GPU reads the sender's cache, on one host.
    Ipc,
    /// NCCL sends and receives, on a communicator of the pair's own.
    Nccl,
    /// Bytes through both hosts.
    Grpc,
}

impl Transport {
    /// Every transport, best first.
    pub const ALL: [Self; 3] = [Self::Ipc, Self::Nccl, Self::Grpc];

    fn name(self) -> &'static str {
        match self {
            Self::Ipc => "ipc",
            Self::Nccl => "nccl",
            Self::Grpc => "grpc",
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Transport {
    type Err = String;

    fn from_str(name: &str) -> std::result::Result<Self, String> {
        crate::group::named(name, Self::ALL, Self::name)
    }
}

/// How a rank keeps its cache. Two ranks can pair if all but `heads` agree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheLayout {
    /// Names the element type and the order of elements within a head.
    pub format: String,
    /// Tokens in a page. Zero in a store of recurrent states, whose pages are rows.
    pub page_tokens: u32,
    /// Bytes of one KV head of one page, all layers together.
    pub head_bytes: usize,
    /// The KV heads that this rank holds, numbered as in the whole model.
    pub heads: Range<usize>,
}

/// Some heads of some pages. As bytes they come page by page, then layer by layer, then by head.
#[derive(Clone, Debug)]
pub struct Span<'a> {
    /// This rank's pages, or in [`RemoteCache::pull`] the peer's.
    pub pages: &'a [Page],
    /// Numbered as in the whole model.
    pub heads: Range<usize>,
}

/// A rank's cache as transfers see it. Calls block, may come from any threads at once, and refuse
/// pages and heads that the cache does not have. An error harms no step.
pub trait PageStore: Send + Sync {
    /// Describes the cache.
    fn layout(&self) -> &CacheLayout;

    /// Copies a span out. `bytes` has exactly its size.
    fn read(&self, span: Span, bytes: &mut [u8]) -> Result<()>;

    /// Copies a span in.
    fn write(&self, span: Span, bytes: &[u8]) -> Result<()>;

    /// The transports that need no host memory, if the device has them.
    fn direct(&self) -> Option<&dyn DirectStore>;
}

/// [`Transport::Ipc`] and [`Transport::Nccl`]. An error in setting one up means "not this one".
pub trait DirectStore: Send + Sync {
    /// On the sender: what a receiver needs to [`attach`](Self::attach).
    fn export(&self) -> Result<Vec<u8>>;

    /// On the receiver: maps the sender's cache, and probes it by a real read.
    fn attach(&self, exported: &[u8]) -> Result<Box<dyn RemoteCache>>;

    /// On one side: what both pass to [`join`](Self::join).
    fn invite(&self) -> Result<Vec<u8>>;

    /// On both sides at once. Setting `broken` ends this wait and any later one of the pair.
    fn join(
        &self,
        invitation: &[u8],
        sends: bool,
        broken: Arc<AtomicBool>,
    ) -> Result<Box<dyn Pair>>;
}

/// A sender's cache, mapped. While it lives the sender's memory does too, even if that has died.
pub trait RemoteCache: Send + Sync {
    /// Copies the sender's span into as many of this rank's pages.
    fn pull(&self, from: Span, to: &[Page]) -> Result<()>;
}

/// One end of a two-sided link. Both ends name spans of the same sizes in the same order. After an
/// error it is of no more use, and by then it has stopped touching the cache.
pub trait Pair: Send {
    /// Sends a span.
    fn send(&mut self, span: Span) -> Result<()>;

    /// Receives a span, or with `keep` false drains as much into scratch and writes no page.
    fn receive(&mut self, span: Span, keep: bool) -> Result<()>;
}
