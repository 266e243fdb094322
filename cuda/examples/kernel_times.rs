//! Prints where a step's time goes on the GPU: each kernel beside its floor, and its rates.
//!
//! `kernel_times CHECKPOINT [USERSxCONTEXT[+PROMPT]]...` times steps in which so many users decode
//! at that context, beside a prompt of so many tokens.

use std::error::Error;
use std::path::Path;

use baton_cuda::{Cuda, Timed};
use baton_model::{
    Checkpoint, Chunk, Config, Engine, Input, Limits, Page, Pick, Read, Routing, Row, Sampling,
    Shard, Step,
};

/// An H100 SXM's measured rates: reading memory, and FP8 products with block scales.
const BYTES_A_MICROSECOND: f64 = 3.08e6;
const OPERATIONS_A_MICROSECOND: f64 = 1.29e9;
const REPEATS: usize = 5;
const WORKLOADS: [&str; 8] =
    ["1x1150", "8x1150", "64x1150", "256x1150", "256x1150+1792", "1x30000", "0x0+1024", "0x0+8192"];

struct Bench {
    engine: Box<dyn Engine>,
    limits: Limits,
    page_tokens: u32,
    vocab: u32,
    /// The context of each row whose cache is filled.
    filled: Vec<u32>,
}

impl Bench {
    fn chunk(&self, row: u32, first_page: u32, cached: u32, tokens: u32) -> Chunk {
        let ids = (0..tokens).map(|_| fastrand::u32(..self.vocab)).collect();
        let new_pages = (first_page..)
            .take((cached + tokens).div_ceil(self.page_tokens) as usize)
            .map(Page)
            .collect();
        let reads =
            vec![Read { offset: tokens - 1, pick: Pick::Sample(Sampling::GREEDY), logprobs: None }];
        Chunk {
            row: Row(row),
            cached,
            input: Input::Tokens(ids),
            new_pages,
            reads,
            snapshots: Default::default(),
        }
    }

    fn run(&mut self, chunks: Vec<Chunk>) -> baton_model::Result<()> {
        self.engine.launch(&Step { chunks, group_tokens: 0, steered: false })?;
        self.engine.finish().map(drop)
    }

    /// Runs one step of the workload, after filling the caches that it reads.
    fn step(&mut self, users: u32, context: u32, prompt: u32) -> baton_model::Result<()> {
        let pages = (context + 1).div_ceil(self.page_tokens);
        self.filled.retain(|&length| length == context);
        for row in self.filled.len() as u32..users {
            for cached in (0..context).step_by(self.limits.step_tokens as usize) {
                let tokens = self.limits.step_tokens.min(context - cached);
                self.run(vec![self.chunk(row, row * pages, cached, tokens)])?;
            }
            self.filled.push(context);
        }
        let decodes = (0..users).map(|row| self.chunk(row, row * pages, context, 1));
        let prefill =
            (prompt > 0).then(|| self.chunk(users, self.filled.len() as u32 * pages, 0, prompt));
        self.run(decodes.chain(prefill).collect())
    }
}

/// It counts as many experts as an even router would pick.
fn print(workload: &str, launches: &[Timed], tokens: u32, config: &Config) {
    let routed = config.routing.map_or(0.0, |Routing { experts, top_k, .. }| {
        experts as f64 * (1.0 - (1.0 - top_k as f64 / experts as f64).powi(tokens as i32))
    });
    let experts = routed + f64::from(config.shared_inner > 0);
    let line = |name: &str, launches: Vec<&Timed>, per: usize| {
        let [mut time, mut floor, mut all_bytes, mut flops] = [0.0; 4];
        for launch in launches {
            let bytes = launch.bytes as f64 + experts * launch.expert_bytes as f64;
            let operations = launch.operations as f64;
            time += launch.time.as_secs_f64() * 1e6;
            floor += (bytes / BYTES_A_MICROSECOND).max(operations / OPERATIONS_A_MICROSECOND);
            all_bytes += bytes;
            flops += if launch.fp8 { operations } else { operations / 2.0 };
        }
        let (count, each, floor) = (per / REPEATS, time / per as f64, floor / per as f64);
        let (reading, multiplying) = (all_bytes / time / 1e3, flops / time / 1e6);
        println!("{name:24}{count:6}{each:10.1}{floor:10.1}{reading:10.0}{multiplying:10.0}");
    };
    println!("{workload:24} count   µs each     floor      GB/s   TFLOP/s");
    let mut roles = Vec::new();
    for launch in launches {
        if !roles.contains(&launch.role) {
            roles.push(launch.role);
            let same: Vec<_> = launches.iter().filter(|other| other.role == launch.role).collect();
            line(launch.role, same.clone(), same.len());
        }
    }
    line("step", launches.iter().collect(), REPEATS);
    println!();
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let folder =
        arguments.next().ok_or("usage: kernel_times CHECKPOINT [USERSxCONTEXT[+PROMPT]]...")?;
    let mut workloads: Vec<_> = arguments.collect();
    if workloads.is_empty() {
        workloads = WORKLOADS.map(String::from).into();
    }

    let checkpoint = Checkpoint::open(Path::new(&folder), Shard::ALONE)?;
    let config = checkpoint.config();
    let mut gpu = Cuda::new(config, 0, 1)?;
    let timings = gpu.time_kernels()?;
    let mut engine = baton_model::load(&checkpoint, gpu, &mut |_, _| ())?;
    let profile = engine.profile();
    let states = u64::from(profile.preferred.rows) * profile.state_bytes;
    let taken = states + engine.workspace_bytes(&profile.preferred, None);
    let pages = profile.memory.saturating_sub(taken) / profile.page_bytes;
    let limits = Limits { pages: profile.preferred.pages.min(pages as u32), ..profile.preferred };
    engine.reserve(&limits)?;
    let tactics = engine.tune()?;
    engine.set_tactics(&tactics)?;
    let (page_tokens, vocab) = (profile.page_tokens, config.vocab as u32);
    let mut bench = Bench { engine, limits, page_tokens, vocab, filled: Vec::new() };

    for workload in workloads {
        let sizes = workload
            .split(['x', '+'])
            .map(str::parse)
            .chain([Ok(0)])
            .collect::<Result<Vec<u32>, _>>()?;
        let [users, context, prompt, ..] = sizes[..] else {
            return Err(format!("{workload} is not USERSxCONTEXT[+PROMPT]").into());
        };
        let mut launches = Vec::new();
        for repeat in 0..2 * REPEATS {
            bench.step(users, context, prompt)?;
            if repeat >= REPEATS {
                launches.extend(timings.last_step());
            }
        }
        print(&workload, &launches, users + prompt, config);
    }
    Ok(())
}
