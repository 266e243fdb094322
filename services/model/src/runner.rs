//! The one [`Engine`]: a network on a back end, behind the guard that checks its steps.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::guard::Guard;
use crate::network::{Loaded, forward};
use crate::{
    Backend, Checkpoint, Chunk, Engine, Error, ExpertLoad, Input, Limits, Page, PageStore, Peers,
    Pick, Picked, Profile, Read, Result, Row, Sampling, Shape, Snapshots, Steering, Step, Strategy,
};

/// Puts a checkpoint on a back end that was made for its config. `progress` is given the bytes
/// done and their total.
pub fn load<B: Backend + 'static>(
    checkpoint: &Checkpoint,
    mut backend: B,
    progress: &mut dyn FnMut(u64, u64),
) -> Result<Box<dyn Engine>> {
    let network = checkpoint.network.load(&mut backend, progress)?;
    let (vocab, depth) = (checkpoint.config().vocab as u32, backend.profile().depth);
    let alone = checkpoint.config().shard.ranks == 1;
    Ok(Box::new(Runner {
        backend,
        network,
        identity: checkpoint.identity.clone(),
        folder: checkpoint.folder.clone(),
        vocab,
        guard: None,
        depth,
        in_flight: 0,
        alone,
        peers: None,
    }))
}

struct Runner<B: Backend> {
    backend: B,
    network: Loaded<B>,
    identity: Vec<u8>,
    folder: PathBuf,
    vocab: u32,
    /// Present once memory is reserved.
    guard: Option<Guard>,
    depth: u32,
    in_flight: u32,
    alone: bool,
    /// Present while connected.
    peers: Option<Arc<dyn Peers>>,
}

impl<B: Backend> Runner<B> {
    fn guard(&mut self) -> Result<&mut Guard> {
        self.guard.as_mut().ok_or_else(|| Error::Step("no memory has been reserved".into()))
    }

    /// Peers cannot finish a step in which this rank has failed, wherever it did.
    fn abort_unless<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|_| self.peers.iter().for_each(|peers| peers.abort()))
    }
}

impl<B: Backend> Engine for Runner<B> {
    fn profile(&self) -> Profile {
        self.backend.profile()
    }

    fn identity(&self) -> &[u8] {
        &self.identity
    }

    fn vocabulary(&self) -> (&Path, usize) {
        (&self.folder, self.vocab as usize)
    }

    fn workspace_bytes(&self, limits: &Limits, strategy: Option<Strategy>) -> u64 {
        self.backend.workspace_bytes(limits, strategy)
    }

    fn connect(
        &mut self,
        strategy: Strategy,
        limits: &Limits,
        peers: Arc<dyn Peers>,
    ) -> Result<()> {
        self.disconnect();
        let Profile { device, strategies, .. } = self.profile();
        if !strategies.contains(&strategy) {
            peers.abort();
            return Err(Error::Device(format!("{device} cannot exchange by {strategy}")));
        }
        self.backend.connect(strategy, limits, peers.clone())?;
        self.peers = Some(peers);
        Ok(())
    }

    fn disconnect(&mut self) {
        self.backend.disconnect();
        self.guard.iter_mut().for_each(Guard::forget);
        (self.peers, self.in_flight) = (None, 0);
    }

    fn reserve(&mut self, limits: &Limits) -> Result<()> {
        self.backend.reserve(limits)?;
        self.guard = Some(Guard::new(*limits, self.backend.profile().page_tokens, self.vocab));
        Ok(())
    }

    fn page_store(&mut self) -> Result<Arc<dyn PageStore>> {
        self.backend.page_store()
    }

    fn state_store(&mut self) -> Result<Arc<dyn PageStore>> {
        self.backend.state_store()
    }

    fn expert_load(&self) -> Option<Arc<dyn ExpertLoad>> {
        self.backend.expert_load()
    }

    fn tune(&mut self) -> Result<Vec<u8>> {
        self.backend.tune()
    }

    fn set_tactics(&mut self, tactics: &[u8]) -> Result<()> {
        self.backend.set_tactics(tactics)
    }

    fn warmup_shapes(&self, limits: &Limits) -> Vec<Shape> {
        self.backend.warmup_shapes(limits)
    }

    fn warm_up(&mut self, Shape { sequences, tokens }: Shape) -> Result<()> {
        let pages = tokens.div_ceil(self.guard()?.page_tokens) as usize;
        let pick = Pick::Sample(Sampling::GREEDY);
        // Ids are scattered over the vocabulary so that tokens go to different experts.
        let id = |index: u32| (index + 1).wrapping_mul(0x9e37_79b1) % self.vocab;
        let chunk = |row| Chunk {
            row: Row(row),
            cached: 0,
            input: Input::Tokens((row * tokens..(row + 1) * tokens).map(id).collect()),
            new_pages: vec![Page(0); pages],
            reads: vec![Read { offset: tokens.saturating_sub(1), pick, logprobs: None }],
            snapshots: Snapshots::default(),
        };
        let chunks = (0..sequences).map(chunk).collect();
        self.launch(&Step { chunks, group_tokens: sequences * tokens, steered: false })?;
        self.guard()?.forget();
        self.finish().map(drop)
    }

    fn launch(&mut self, step: &Step) -> Result<()> {
        if self.in_flight == self.depth {
            return Err(Error::Step(format!("the device takes {} in flight", self.depth)));
        }
        if !self.alone && self.peers.is_none() {
            return Err(Error::Step("the rank is not connected to its group".into()));
        }
        self.guard()?.check(step)?;
        let launched = self.backend.launch(step, &|device| forward(&self.network, device));
        self.abort_unless(launched)?;
        self.guard()?.record(step);
        self.in_flight += 1;
        Ok(())
    }

    fn steer(&mut self, steerings: &[Steering]) -> Result<()> {
        self.guard()?.check_steerings(steerings)?;
        let steered = self.backend.steer(steerings);
        self.abort_unless(steered)
    }

    fn finish(&mut self) -> Result<Vec<Picked>> {
        if self.in_flight == 1 {
            self.guard()?.check_steered()?;
        }
        let idle = || Error::Step("none is in flight".into());
        self.in_flight = self.in_flight.checked_sub(1).ok_or_else(idle)?;
        let finished = self.backend.finish();
        self.abort_unless(finished)
    }

    fn cache_checksum(&mut self) -> Result<u64> {
        self.backend.cache_checksum()
    }
}
