//! Pages over NCCL, packed through a buffer and a stream of the pair's own, so that a stalled pair
//! holds up no other.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use baton_model::{Error, Pair, Result, Span};

use super::lane::{Lane, Side};
use super::{SEAL, Shared};
use crate::driver::{Buffer, Collective, Communicator};

const STAGING_BYTES: usize = 32 << 20;
const SENDER: u32 = 0;
const RECEIVER: u32 = 1;

pub struct Nccl {
    // It goes first, as freeing the rest waits for its kernels.
    communicator: Communicator,
    lane: Lane,
    staging: Buffer,
    shared: Arc<Shared>,
}

impl Nccl {
    /// Connects, and probes by sending a word.
    pub(super) fn join(
        shared: Arc<Shared>,
        invitation: &[u8],
        sends: bool,
        broken: Arc<AtomicBool>,
    ) -> Result<Self> {
        let lane = Lane::new(&shared.gpu, &shared.config)?;
        let staging =
            Buffer::new(&lane.gpu, Shared::staging_bytes(&shared.geometry, STAGING_BYTES))?;
        staging.put(0, &[if sends { SEAL } else { 0 }])?;
        let communicator = Communicator::join(
            &lane.gpu,
            invitation,
            if sends { SENDER } else { RECEIVER },
            2,
            broken,
        )?;
        let pair = Self { communicator, lane, staging, shared };
        pair.pass(sends, 4)?;
        match pair.staging.read::<u32>(0, 1)?[0] {
            SEAL => Ok(pair),
            _ => Err(Error::Device("NCCL did not bring the peer's probe".into())),
        }
    }

    /// Sends the staged bytes or receives them, and waits.
    fn pass(&self, sends: bool, bytes: usize) -> Result<()> {
        let (way, at) = (
            if sends { Collective::Send(RECEIVER) } else { Collective::Receive(SENDER) },
            self.staging.address(),
        );
        let passed = self
            .communicator
            .run(way, at, at, bytes)
            .and_then(|()| self.communicator.wait(&self.lane.gpu.mark()?));
        passed.inspect_err(|_| {
            self.communicator.abort();
            // The first error is the one to report.
            let _ = self.lane.finish();
        })
    }
}

impl Pair for Nccl {
    fn send(&mut self, span: Span) -> Result<()> {
        let cache = self.shared.side(&span)?;
        self.shared.geometry.runs(&span, STAGING_BYTES).try_for_each(|run| {
            self.lane.copy(&run, cache, Side::Packed(self.staging.address()))?;
            self.pass(true, run.bytes().len())
        })
    }

    fn receive(&mut self, span: Span, keep: bool) -> Result<()> {
        let cache = self.shared.side(&span)?;
        for run in self.shared.geometry.runs(&span, STAGING_BYTES) {
            self.pass(false, run.bytes().len())?;
            if keep {
                self.lane.copy(&run, Side::Packed(self.staging.address()), cache)?;
            }
        }
        self.lane.finish()
    }
}
