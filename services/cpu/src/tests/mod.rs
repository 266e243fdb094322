//! Tests of the back end, and through it of the forward pass and its guard.

mod epochs;
mod groups;
mod invariance;
mod kernels;
mod ranks;
mod reference;
mod sampling;
mod state;
mod steps;

use baton_model::seeded::{Draft, VOCAB};
use baton_model::{
    Checkpoint, Chunk, Engine, Input, Limits, Page, Pick, Picked, Read, Row, Sampling, Shard, Step,
};

use crate::Cpu;
use crate::cache::PAGE_TOKENS;
use crate::machine::Machine;

const LIMITS: Limits =
    Limits { rows: 4, pages: 32, context: 128, step_tokens: 160, step_reads: 128, snapshots: 2 };
const GREEDY: Pick = Pick::Sample(Sampling::GREEDY);

fn engine(draft: &Draft, cores: usize) -> Box<dyn Engine> {
    rank(draft, Shard::ALONE, cores)
}

fn rank(draft: &Draft, shard: Shard, cores: usize) -> Box<dyn Engine> {
    let dir = tempfile::tempdir().unwrap();
    draft.write(dir.path()).unwrap();
    let checkpoint = Checkpoint::open(dir.path(), shard).unwrap();
    let machine = Machine { name: "test".into(), cores, memory: 1 << 30 };
    let cpu = Cpu::on(machine, checkpoint.config(), 1).unwrap();
    let mut engine = baton_model::load(&checkpoint, cpu, &mut |_, _| ()).unwrap();
    engine.reserve(&LIMITS).unwrap();
    engine
}

fn random_text(rng: &mut fastrand::Rng, len: usize) -> Vec<u32> {
    (0..len).map(|_| rng.u32(1..VOCAB as u32)).collect()
}

fn run(engine: &mut dyn Engine, chunks: Vec<Chunk>) -> Vec<Picked> {
    engine.launch(&Step { chunks, group_tokens: 0, steered: false }).unwrap();
    engine.finish().unwrap()
}

/// One sequence's place in the cache, and how far it has come.
struct Sequence {
    row: Row,
    pages: Vec<Page>,
    cached: u32,
}

impl Sequence {
    fn new(row: u32, pages: impl IntoIterator<Item = u32>) -> Self {
        Self { row: Row(row), pages: pages.into_iter().map(Page).collect(), cached: 0 }
    }

    /// The next chunk, which lists only the pages that it opens.
    fn chunk(&mut self, input: Input, reads: Vec<Read>) -> Chunk {
        let pages = |tokens: u32| (tokens as usize).div_ceil(PAGE_TOKENS);
        let mut chunk = Chunk {
            row: self.row,
            cached: self.cached,
            input,
            new_pages: vec![],
            reads,
            snapshots: Default::default(),
        };
        chunk.new_pages = self.pages[pages(self.cached)..pages(chunk.end())].to_vec();
        self.cached = chunk.end();
        chunk
    }

    /// The next `count` tokens of `text`, each read for the log-probability of its successor.
    fn score(&mut self, text: &[u32], count: usize) -> Chunk {
        let rest = &text[self.cached as usize..];
        let read = |(offset, &next)| Read { offset, pick: Pick::Given(next), logprobs: Some(3) };
        self.chunk(
            Input::Tokens(rest[..count].to_vec()),
            (0..).zip(&rest[1..=count]).map(read).collect(),
        )
    }
}

/// Scores all of `text` in one step of its own.
fn score_alone(draft: &Draft, text: &[u32]) -> Vec<Picked> {
    run(&mut *engine(draft, 1), vec![Sequence::new(0, 0..8).score(text, text.len() - 1)])
}
