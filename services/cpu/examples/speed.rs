//! Measures this machine's memory bandwidth and, given a checkpoint, the back end's speed with no
//! server in the way.
//!
//! `cargo run --release -p baton-cpu --example speed [CHECKPOINT_DIR]`

use std::hint::black_box;
use std::path::Path;
use std::time::Instant;

use baton_cpu::Cpu;
use baton_model::{
    Checkpoint, Chunk, Engine, Input, Page, Pick, Read, Result, Row, Sampling, Shard, Step,
};
use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

fn main() -> Result<()> {
    println!("memory read: {:.1} GB/s", bandwidth() / 1e9);
    let Some(dir) = std::env::args_os().nth(1) else { return Ok(()) };
    let checkpoint = Checkpoint::open(Path::new(&dir), Shard::ALONE)?;
    let cpu = Cpu::new(checkpoint.config(), 1)?;
    let mut engine = baton_model::load(&checkpoint, cpu, &mut |_, _| ())?;
    let profile = engine.profile();
    engine.reserve(&profile.preferred)?;
    println!("{}", profile.device);

    for (users, cached, tokens) in [
        (1, 128, 1),
        (1, 1024, 1),
        (8, 128, 1),
        (32, 128, 1),
        (1, 0, 64),
        (1, 0, 256),
        (1, 1024, 256),
    ] {
        let vocab = checkpoint.config().vocab as u32;
        let mut run = |cached, tokens| time_step(&mut *engine, vocab, users, cached, tokens);
        for filled in (0..cached).step_by((256 / users) as usize) {
            run(filled, 256 / users)?;
        }
        let repeats = (256 / (users * tokens)).max(4);
        let times = (0..repeats).map(|_| run(cached, tokens)).collect::<Result<Vec<_>>>()?;
        let best = times.into_iter().fold(f64::INFINITY, f64::min);
        let rate = f64::from(users * tokens) / best;
        println!(
            "{users:2} x {tokens:3} new after {cached:4}: {:7.2} ms, {rate:5.1} tokens/s",
            best * 1e3
        );
    }
    Ok(())
}

/// Bytes a second that all cores read from a buffer far larger than the caches, at best.
fn bandwidth() -> f64 {
    let words = vec![1u64; 1 << 27];
    let sum = |part| Arch::new().dispatch(Sum(part));
    let pass = |_| {
        let start = Instant::now();
        black_box(words.par_chunks(1 << 20).map(sum).max());
        size_of_val(&*words) as f64 / start.elapsed().as_secs_f64()
    };
    (0..30).map(pass).fold(0.0, f64::max)
}

/// Reads words with the widest vectors that the machine has.
struct Sum<'a>(&'a [u64]);

impl WithSimd for Sum<'_> {
    type Output = u64;

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) -> u64 {
        self.0.iter().fold(0, |sum, &word| sum.wrapping_add(word))
    }
}

/// Seconds for one step of random tokens.
fn time_step(
    engine: &mut dyn Engine,
    vocab: u32,
    users: u32,
    cached: u32,
    tokens: u32,
) -> Result<f64> {
    let profile = engine.profile();
    let (pages, share) =
        ((cached + tokens).div_ceil(profile.page_tokens), profile.preferred.pages / users);
    let chunk = |user| Chunk {
        row: Row(user),
        cached,
        input: Input::Tokens((0..tokens).map(|_| fastrand::u32(..vocab)).collect()),
        new_pages: (0..pages).map(|page| Page(user * share + page)).collect(),
        reads: vec![Read {
            offset: tokens - 1,
            pick: Pick::Sample(Sampling::GREEDY),
            logprobs: None,
        }],
        snapshots: Default::default(),
    };
    let step = Step { chunks: (0..users).map(chunk).collect(), group_tokens: 0, steered: false };
    let start = Instant::now();
    engine.launch(&step)?;
    engine.finish()?;
    Ok(start.elapsed().as_secs_f64())
}
