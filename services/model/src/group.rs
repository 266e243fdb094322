//! A group of ranks that together hold one model: who holds what, and how they reach each other.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use bytes::Bytes;

use crate::Result;

/// How a model is spread over a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Parallelism {
    /// Each rank attends for its own sequences, and experts are split.
    Data,
    /// All ranks run the same step. Heads, dense MLPs and experts are split, and sums all-reduced.
    Tensor,
}

/// What a group does with a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Role {
    /// All of it.
    Both,
    /// Computes the prompt and the first token, and lends out the pages.
    Prefill,
    /// Pulls those pages and goes on, or does it all.
    Generation,
}

impl Role {
    fn name(self) -> &'static str {
        match self {
            Self::Both => "both",
            Self::Prefill => "prefill",
            Self::Generation => "generation",
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Role {
    type Err = String;

    fn from_str(name: &str) -> std::result::Result<Self, String> {
        named(name, [Self::Both, Self::Prefill, Self::Generation], Self::name)
    }
}

/// One rank's place in its group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shard {
    /// From zero.
    pub rank: u32,
    /// Ranks in the group.
    pub ranks: u32,
    /// Makes no difference to a group of one.
    pub parallelism: Parallelism,
}

impl Shard {
    /// The whole model.
    pub const ALONE: Self = Self { rank: 0, ranks: 1, parallelism: Parallelism::Data };

    /// The experts that this rank holds, of a layer's `total`, under either parallelism.
    pub fn experts(&self, total: usize) -> Range<usize> {
        part(total, self.rank as usize, self.ranks as usize)
    }

    /// Every rank of the group, in order.
    pub fn group(self) -> impl ExactSizeIterator<Item = Self> {
        (0..self.ranks).map(move |rank| Self { rank, ..self })
    }
}

/// One of `parts` runs that cover `total` and differ in length by at most one. The last is longest.
pub(crate) fn part(total: usize, index: usize, parts: usize) -> Range<usize> {
    index * total / parts..(index + 1) * total / parts
}

/// A way to move tokens and sums between ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Strategy {
    /// Writes straight into a peer's GPU memory.
    OneSided,
    /// NCCL sends and receives between each pair.
    NcclSendRecv,
    /// NCCL all-gather and reduce-scatter.
    NcclAllGather,
    /// Host to host, through [`Peers`].
    Sockets,
}

impl Strategy {
    /// Every strategy.
    pub const ALL: [Self; 4] =
        [Self::OneSided, Self::NcclSendRecv, Self::NcclAllGather, Self::Sockets];

    fn name(self) -> &'static str {
        match self {
            Self::OneSided => "one-sided",
            Self::NcclSendRecv => "nccl-send-recv",
            Self::NcclAllGather => "nccl-all-gather",
            Self::Sockets => "sockets",
        }
    }
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Strategy {
    type Err = String;

    fn from_str(name: &str) -> std::result::Result<Self, String> {
        named(name, Self::ALL, Self::name)
    }
}

/// The one of `all` that has the name.
pub(crate) fn named<T: Copy, const N: usize>(
    name: &str,
    all: [T; N],
    name_of: fn(T) -> &'static str,
) -> std::result::Result<T, String> {
    let found = all.into_iter().find(|&known| name_of(known) == name);
    found.ok_or_else(|| format!("`{name}` is not one of {}", all.map(name_of).join(", ")))
}

/// The ranks of one group in one epoch, host to host.
pub trait Peers: Send + Sync {
    /// Sends `outgoing[r]` to rank `r`, and waits for what each rank sent here. This rank's own
    /// entry is passed through. All ranks call it in the same order. Once the epoch has ended it
    /// gives [`Error::Aborted`](crate::Error::Aborted).
    fn exchange(&self, outgoing: Vec<Bytes>) -> Result<Vec<Bytes>>;

    /// Ends the epoch for every rank. Idempotent, and does not block.
    fn abort(&self);

    /// Runs `release` once when the epoch ends for any reason, or at once if it has ended. It runs
    /// where it may block, and not on the device's thread, which may be stuck in a driver.
    fn on_abort(&self, release: Box<dyn FnOnce() + Send>);
}
