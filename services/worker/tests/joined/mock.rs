//! The scheduler's fake engine as one rank of a deep model, on a device whose memory is counted and
//! whose peers' memory it probes. Each step meets its peers at every layer.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, mpsc};

use baton_model::{
    Engine, Error, Limits, PageStore, Peers, Picked, Profile, Result, Shape, Steering, Step,
    Strategy,
};
use bytes::Bytes;

use crate::fabric::{Device, Fabric};
use crate::fake::Fake;
use crate::rig::LIMITS;

const LAYERS: u32 = 58;
/// In pages, as is the workspace of each strategy.
const MEMORY: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The one-sided workspace fails on the last rank, after the others have theirs.
    Workspace,
    /// The last rank's one-sided writes vanish.
    WritesDropped,
    /// The last rank's one-sided probe errs while the others wait for it.
    ProbeError,
    /// The last rank aborts every seventh step, which the others finish with garbage.
    Aborts,
}

/// What the ranks of a group share.
#[derive(Default)]
pub struct Machine {
    pub ranks: u32,
    pub fault: Option<Fault>,
    /// Times that any rank has tried the one-sided strategy.
    pub one_sided_tries: AtomicU32,
    pub last_rank_wrote: AtomicBool,
    pub fabric: Arc<Fabric>,
}

pub struct Mock {
    pub fake: Fake,
    pub machine: Arc<Machine>,
    pub rank: u32,
    /// If set, it finishes one step for each message, and fails once the sender is dropped.
    pub gate: Option<mpsc::Receiver<()>>,
    pub peers: Option<Arc<dyn Peers>>,
    pub workspace: u64,
    /// The `group_tokens` of each step in flight.
    pub flights: VecDeque<u32>,
    /// Finished in this epoch.
    pub steps: u32,
}

impl Default for Mock {
    fn default() -> Self {
        let (fake, (machine, rank, gate, peers, workspace, flights, steps)) =
            (Fake::new(LIMITS, 6, 2), Default::default());
        Self { fake, machine, rank, gate, peers, workspace, flights, steps }
    }
}

impl Mock {
    pub fn hybrid() -> Self {
        Self { fake: Fake::new(LIMITS, 6, 2).hybrid(), ..Self::default() }
    }

    fn suffers(&self, fault: Fault) -> bool {
        self.machine.fault == Some(fault) && self.rank + 1 == self.machine.ranks
    }

    /// Checks that all ranks are at the same point.
    fn meet(&self, peers: &dyn Peers, point: [u32; 3]) -> Result<()> {
        let own = Bytes::from(point.map(u32::to_le_bytes).concat());
        let all = peers.exchange(vec![own.clone(); self.machine.ranks as usize])?;
        assert!(all.iter().all(|part| *part == own), "the ranks are out of step");
        Ok(())
    }

    fn probe(&self, peers: &dyn Peers) -> Result<()> {
        let failure = |reason: &str| Err(Error::Device(reason.into()));
        self.machine.one_sided_tries.fetch_add(1, SeqCst);
        if self.suffers(Fault::ProbeError) {
            return failure("the probe erred");
        }
        let last = self.rank + 1 == self.machine.ranks;
        self.machine.last_rank_wrote.fetch_or(last && !self.suffers(Fault::WritesDropped), SeqCst);
        self.meet(peers, [0; 3])?;
        if self.suffers(Fault::Workspace) {
            failure("the workspace did not initialise")
        } else if self.rank == 0 && !self.machine.last_rank_wrote.load(SeqCst) {
            failure("a peer's write never came")
        } else {
            Ok(())
        }
    }
}

impl Engine for Mock {
    fn profile(&self) -> Profile {
        Profile {
            memory: MEMORY - self.workspace,
            preferred: Limits { pages: 1000, ..LIMITS },
            strategies: vec![Strategy::OneSided, Strategy::NcclSendRecv, Strategy::NcclAllGather],
            ..self.fake.profile()
        }
    }

    fn identity(&self) -> &[u8] {
        self.fake.identity()
    }

    fn page_store(&mut self) -> Result<Arc<dyn PageStore>> {
        Ok(Arc::new(Device { cache: self.fake.page_store()?, fabric: self.machine.fabric.clone() }))
    }

    fn state_store(&mut self) -> Result<Arc<dyn PageStore>> {
        Ok(Arc::new(Device {
            cache: self.fake.state_store()?,
            fabric: self.machine.fabric.clone(),
        }))
    }

    fn vocabulary(&self) -> (&Path, usize) {
        self.fake.vocabulary()
    }

    fn steer(&mut self, steerings: &[Steering]) -> Result<()> {
        self.fake.steer(steerings)
    }

    fn workspace_bytes(&self, _: &Limits, strategy: Option<Strategy>) -> u64 {
        if strategy == Some(Strategy::OneSided) { 60 } else { 50 }
    }

    fn connect(&mut self, by: Strategy, limits: &Limits, peers: Arc<dyn Peers>) -> Result<()> {
        assert_eq!(self.workspace, 0, "the last epoch's workspace is still held");
        if by == Strategy::OneSided {
            self.probe(peers.as_ref())?;
        }
        (self.workspace, self.peers) = (self.workspace_bytes(limits, Some(by)), Some(peers));
        Ok(())
    }

    fn disconnect(&mut self) {
        (self.workspace, self.peers, self.steps) = (0, None, 0);
        self.flights.clear();
        self.fake.disconnect();
    }

    fn reserve(&mut self, limits: &Limits) -> Result<()> {
        let slots = u64::from(limits.rows + limits.snapshots);
        assert!(
            self.workspace + u64::from(limits.pages) + slots * self.profile().state_bytes <= MEMORY
        );
        self.fake.reserve(limits)
    }

    fn tune(&mut self) -> Result<Vec<u8>> {
        self.fake.tune()
    }

    fn set_tactics(&mut self, tactics: &[u8]) -> Result<()> {
        self.fake.set_tactics(tactics)
    }

    fn warmup_shapes(&self, limits: &Limits) -> Vec<Shape> {
        self.fake.warmup_shapes(limits)
    }

    fn warm_up(&mut self, shape @ Shape { sequences, tokens }: Shape) -> Result<()> {
        self.fake.warm_up(shape)?;
        self.peers.iter().try_for_each(|peers| self.meet(peers.as_ref(), [0, sequences, tokens]))
    }

    fn launch(&mut self, step: &Step) -> Result<()> {
        assert!(self.peers.is_none() || step.group_tokens as usize >= step.tokens().max(1));
        self.flights.push_back(step.group_tokens);
        self.fake.launch(step)
    }

    fn finish(&mut self) -> Result<Vec<Picked>> {
        if self.gate.as_ref().is_some_and(|gate| gate.recv().is_err()) {
            return Err(Error::Device("the device fell over".into()));
        }
        let tokens = self.flights.pop_front().unwrap();
        self.steps += 1;
        if let Some(peers) = &self.peers {
            if self.steps == 7 && self.suffers(Fault::Aborts) {
                peers.abort();
                return Err(Error::Aborted);
            } else if self.steps == 7 && self.machine.fault == Some(Fault::Aborts) {
                let garbage = Picked { token: 0, logprob: None, top: Vec::new() };
                return Ok(vec![garbage; self.fake.in_flight[0].reads()]);
            }
            (0..LAYERS)
                .try_for_each(|layer| self.meet(peers.as_ref(), [self.steps, layer, tokens]))?;
        }
        self.fake.finish()
    }

    fn cache_checksum(&mut self) -> Result<u64> {
        self.fake.cache_checksum()
    }
}
