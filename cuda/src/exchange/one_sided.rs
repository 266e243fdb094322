//! Kernels write straight into the peers' memory, mapped through CUDA IPC, so an exchange is only a
//! barrier between streams.
//!
//! Each inbox has a flag for each peer, of two words. The peer sets the first, and this rank's
//! stream waits for it and clears it, which a graph can repeat. Only this rank's host sets the
//! second, and nothing clears it: from then on no wait holds.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use baton_model::faults::{self, Point};
use baton_model::{Endpoint, Error, Result};

use super::{Connection, FLAGS, MAX_RANKS, PROBES, Setup, Transport};
use crate::driver::{Buffer, Gpu, Mapped, Mark, Signal};
use crate::program::{Link, Program};

/// Limits the GPU's hardware queues, of which releasing needs one to itself.
const QUEUES: &str = "CUDA_DEVICE_MAX_CONNECTIONS";

struct OneSided {
    gpu: Gpu,
    /// A stream that is free while the other waits.
    aside: Gpu,
    ended: Arc<AtomicBool>,
    rank: usize,
    /// The other ranks, and their workspaces.
    peers: Vec<(usize, Mapped)>,
    workspace: Arc<Buffer>,
}

fn flag(workspace: u64, inbox: usize, sender: usize) -> u64 {
    workspace + (FLAGS + (inbox * MAX_RANKS + sender) * 8) as u64
}

fn injected(point: Point, setup: &Setup, cause: &str) -> Result<()> {
    match faults::is_set(point, setup.shard.rank) {
        true => Err(Error::Device(format!("{cause} (injected)"))),
        false => Ok(()),
    }
}

pub fn open(setup: &Setup, bytes: usize) -> Result<Connection> {
    let allocate = || {
        if std::env::var(QUEUES).is_ok_and(|queues| queues == "1") {
            return Err(Error::Device(format!(
                "with {QUEUES}=1 a waiting stream cannot be released"
            )));
        }
        let workspace = setup.workspace(bytes)?;
        injected(Point::OneSidedWorkspace, setup, "the workspace failed to initialise")?;
        Ok((workspace.export()?, Arc::new(workspace)))
    };
    let ((_, workspace), handles) = setup.agree(allocate(), |(handle, _)| handle.clone())?;

    let rank = setup.shard.rank as usize;
    let map = |(peer, handle): (usize, &bytes::Bytes)| {
        injected(Point::PeerAccessAbsent, setup, "there is no access to peers")?;
        Ok((peer, Mapped::open(&setup.gpu, handle)?))
    };
    let probe = || {
        let peers = handles
            .iter()
            .enumerate()
            .filter(|(peer, _)| *peer != rank)
            .map(map)
            .collect::<Result<_>>();
        let (gpu, workspace) = (setup.gpu.clone(), workspace.clone());
        let written = peers.and_then(|peers| {
            OneSided {
                aside: gpu.aside()?,
                ended: setup.ended.clone(),
                gpu,
                rank,
                peers,
                workspace,
            }
            .write_probes(setup)
        });
        let (transport, _) = setup.agree(written, |_| Vec::new())?;
        setup.agree(transport.check_probes(setup), |_| Vec::new())
    };
    let (opened, _) = probe().inspect_err(|_| {
        // Memory comes back only once no peer maps it, so all unmap before any frees.
        let _ = setup.agree(Ok(()), |()| Vec::new());
    })?;
    Ok(opened)
}

impl OneSided {
    fn write_probes(self, setup: &Setup) -> Result<Self> {
        injected(Point::ProbeError, setup, "the probe failed")?;
        if !faults::is_set(Point::PeerWritesDropped, setup.shard.rank) {
            let own = (PROBES + 4 * self.rank) as u64;
            self.gpu.signal(
                self.peers
                    .iter()
                    .map(|(_, mapped)| Signal::Write(mapped.address + own, self.rank as u32 + 1)),
            )?;
        }
        self.gpu.wait()?;
        Ok(self)
    }

    fn check_probes(self, setup: &Setup) -> Result<Connection> {
        let arrived = self.workspace.read::<u32>(PROBES, MAX_RANKS)?;
        let mut bases = vec![self.workspace.address(); setup.shard.ranks as usize];
        for (peer, mapped) in &self.peers {
            if arrived[*peer] != *peer as u32 + 1
                || mapped.read(PROBES + 4 * self.rank)? != self.rank as u32 + 1
            {
                return Err(Error::Device(format!(
                    "writes between ranks {} and {peer} do not arrive",
                    self.rank
                )));
            }
            bases[*peer] = mapped.address;
        }
        let post = setup.post(&self.workspace, &bases, true, false)?;
        let transport = Arc::new(self);
        let link = Link::new(Box::new(transport.clone()), setup.peers.clone(), setup.shard.rank);
        Ok(Connection { link, post, shared: Some(transport.workspace.clone()), transport })
    }

    /// Plans a barrier after which every peer's writes to `inbox` have arrived. A flag is cleared
    /// before its peer can set it again, as that peer must first pass the other inbox's barrier.
    fn meet(self: &Arc<Self>, program: &mut Program, inbox: usize) -> Result<()> {
        let this = self.clone();
        program.call(Box::new(move || {
            let tell = this
                .peers
                .iter()
                .map(|(_, mapped)| Signal::Write(flag(mapped.address, inbox, this.rank), 1));
            let own =
                this.peers.iter().map(|(peer, _)| flag(this.workspace.address(), inbox, *peer));
            this.gpu.signal(
                tell.chain(own.flat_map(|flag| [Signal::Wait(flag), Signal::Write(flag, 0)])),
            )
        }))
    }
}

impl Endpoint<Program> for Arc<OneSided> {
    fn dispatch(&mut self, program: &mut Program) -> Result<()> {
        self.meet(program, 0)
    }

    fn combine(&mut self, program: &mut Program) -> Result<()> {
        self.meet(program, 1)
    }

    fn all_reduce(&mut self, program: &mut Program) -> Result<()> {
        self.meet(program, program.reduction_inbox())
    }
}

impl Transport for OneSided {
    fn wait(&self, mark: &Mark) -> Result<()> {
        mark.wait_unless(&self.ended, || Ok(()))
    }

    fn lost_a_peer(&self) -> bool {
        false
    }

    fn release(&self) -> Result<()> {
        let poison = self.peers.iter().flat_map(|(peer, _)| {
            [0, 1].map(|inbox| flag(self.workspace.address(), inbox, *peer) + 4)
        });
        self.aside.signal(poison.map(|address| Signal::Write(address, 1)))?;
        self.aside.wait()
    }
}
