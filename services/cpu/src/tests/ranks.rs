//! A group whose ranks are threads.

use std::sync::Arc;

use baton_model::seeded::peers;
use baton_model::{Parallelism, Peers, Result, Strategy};

use super::*;

pub struct Ranks(pub Vec<Box<dyn Engine>>);

impl Ranks {
    pub fn new(draft: &Draft, ranks: u32, parallelism: Parallelism) -> Self {
        let shards = Shard { rank: 0, ranks, parallelism }.group();
        let mut group = Self(shards.map(|shard| rank(draft, shard, 1)).collect());
        group.connect(&peers(ranks)).into_iter().for_each(Result::unwrap);
        group
    }

    /// Does `work` on all ranks at once.
    pub fn each<T: Send>(&mut self, work: impl Fn(usize, &mut dyn Engine) -> T + Sync) -> Vec<T> {
        let work = &work;
        std::thread::scope(|scope| {
            let ranks = self.0.iter_mut().enumerate();
            let threads: Vec<_> = ranks
                .map(|(rank, engine)| scope.spawn(move || work(rank, &mut **engine)))
                .collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    /// Starts an epoch.
    pub fn connect(&mut self, peers: &[Arc<dyn Peers>]) -> Vec<Result<()>> {
        self.each(|rank, engine| engine.connect(Strategy::Sockets, &LIMITS, peers[rank].clone()))
    }

    /// One step, with each rank's chunks.
    pub fn try_step(&mut self, chunks: &[Vec<Chunk>]) -> Vec<Result<Vec<Picked>>> {
        let tokens = |chunks: &Vec<Chunk>| chunks.iter().map(Chunk::tokens).sum();
        let group_tokens = chunks.iter().map(tokens).max().unwrap();
        self.each(|rank, engine| {
            engine.launch(&Step { chunks: chunks[rank].clone(), group_tokens, steered: false })?;
            engine.finish()
        })
    }

    pub fn step(&mut self, chunks: &[Vec<Chunk>]) -> Vec<Vec<Picked>> {
        self.try_step(chunks).into_iter().map(Result::unwrap).collect()
    }
}
