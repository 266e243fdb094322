//! The [`Backend`]: loads weights, reserves memory, and keeps two steps in flight.
//!
//! A step in which every sequence decodes replays a graph. Any other lasts long enough for the host
//! to launch its kernels one by one and stay ahead.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use baton_model::{
    Backend, Config, Error, Forward, HeadNorms, Limits, MlpWeights, Picked, Profile, Result, Shape,
    Step, Weight,
};

use crate::descriptor::{Answer, Descriptor, PAGE_TOKENS, Sizes};
use crate::driver::{Buffer, Gpu, Graph, Mark, Pinned};
use crate::kernels::Library;
use crate::program::{self, Attending, Program, Setting};
use crate::timing::{Timed, Timings};
use crate::weights::{Matrix, Mlps, Weights};
use crate::workspace::{self, Space, Workspace};

const DEPTH: u32 = 2;
/// Memory that the driver takes for a process before it loads anything, and as it loads kernels
/// and graphs.
const CONTEXT_BYTES: usize = 768 << 20;
const GROWTH_BYTES: usize = 768 << 20;

/// The host's side of one step.
struct Slot {
    descriptor: Pinned,
    answers: Pinned,
    /// What each read asked for.
    logprobs: Vec<Option<u8>>,
}

/// A Hopper GPU, made for one model.
pub struct Cuda {
    gpu: Gpu,
    sharers: usize,
    graphs: HashMap<usize, Graph>,
    library: Library,
    weights: Weights,
    descriptor: Descriptor,
    program: Program,
    /// What a token needs between the two products of the widest MLP.
    inner: [usize; 2],
    idle: Vec<Slot>,
    in_flight: VecDeque<(Slot, Mark)>,
    tokens: usize,
    /// Operations that wait for the next one, which decides their output's precision.
    attending: Option<Attending>,
    routing: Option<(u64, Matrix)>,
    timing: Option<(Timings, Buffer)>,
}

fn check_shapes(config: &Config) -> Result<()> {
    let Config { hidden, head_dim, vocab, .. } = *config;
    let group = config.heads / config.kv_heads;
    let (experts, top_k) =
        config.routing.map_or((0, 0), |routing| (routing.experts, routing.top_k));
    let needs = [
        ([64, 128].contains(&head_dim), "a head size of 64 or 128", head_dim),
        (hidden % 64 == 0, "a hidden size of 64n", hidden),
        (group <= 16, "at most 16 query heads to a KV head", group),
        (experts <= 1024, "at most 1,024 experts", experts),
        (top_k <= 32, "at most 32 experts a token", top_k),
        (vocab <= 1 << 19, "a vocabulary of at most 524,288", vocab),
    ];
    match needs.iter().find(|(holds, ..)| !holds) {
        Some((_, need, actual)) => {
            Err(Error::Checkpoint(format!("the GPU needs {need}, not {actual}")))
        }
        None => Ok(()),
    }
}

impl Cuda {
    /// Opens GPU `ordinal`, whose memory `sharers` workers split evenly.
    pub fn new(config: &Config, ordinal: usize, sharers: usize) -> Result<Self> {
        check_shapes(config)?;
        let gpu = Gpu::open(ordinal)?;
        let mut weights = Weights::new(&gpu)?;
        let setting = Setting {
            config: config.clone(),
            multiprocessors: gpu.multiprocessors,
            workspace: Workspace::default(),
            rotary_frequencies: weights.vector(&config.rotary_frequencies)?,
            pages: 0,
            few_tokens: program::few_tokens(1, config.hidden.max(config.heads * config.head_dim)),
            stamps: None,
        };
        Ok(Self {
            sharers,
            graphs: HashMap::new(),
            library: Library::new(&gpu, config),
            weights,
            descriptor: Descriptor::new(config, gpu.multiprocessors),
            program: Program::new(setting),
            inner: [0; 2],
            idle: Vec::new(),
            in_flight: VecDeque::new(),
            tokens: 0,
            attending: None,
            routing: None,
            timing: None,
            gpu,
        })
    }

    /// Times the kernels of every step from now on. Steps must then run one at a time.
    pub fn time_kernels(&mut self) -> Result<Timings> {
        let stamps = Buffer::new(&self.gpu, 8 * 32 * (self.config().layers + 1))?;
        self.program.setting.stamps = Some(stamps.address());
        self.graphs.clear();
        Ok(self.timing.insert((Timings::default(), stamps)).0.clone())
    }

    fn config(&self) -> &Config {
        &self.program.setting.config
    }

    fn plan(&self, limits: &Limits) -> Vec<usize> {
        workspace::plan(self.config(), limits, &self.descriptor, self.inner)
    }

    /// Makes the list of launches, and loads their kernels.
    fn prepare(&mut self, sizes: Sizes, forward: Forward<Self>) -> Result<()> {
        self.program.begin(sizes, self.descriptor.keys);
        forward(self)?;
        self.program.end();
        self.library.require(self.program.launches.iter().map(|launch| launch.kernel.0))
    }

    fn run(&self, first: usize) -> Result<()> {
        self.program.launches[first..].iter().enumerate().try_for_each(|(index, launch)| {
            self.library.get(launch.kernel).launch(launch.grid, launch.arguments, index > 0)
        })
    }

    fn replay(&mut self, tokens: usize, forward: Forward<Self>) -> Result<()> {
        let splits = self.descriptor.max_splits(tokens);
        let sizes = Sizes { tokens, reads: tokens, lone_tokens: tokens, splits, tiles: 0 };
        let missing = !self.graphs.contains_key(&tokens);
        if missing || self.timing.is_some() {
            self.prepare(sizes, forward)?;
        }
        if missing {
            self.graphs.insert(tokens, Graph::record(&self.gpu, || self.run(0))?);
        }
        self.graphs[&tokens].launch()
    }

    fn publish_timings(&self) -> Result<()> {
        let Some((timings, stamps)) = &self.timing else { return Ok(()) };
        let stamps = stamps.read::<u64>(self.program.launches.len())?;
        let timed = stamps.windows(2).zip(&self.program.launches).map(|(stamps, launch)| Timed {
            time: Duration::from_nanos(stamps[1].saturating_sub(stamps[0])),
            ..launch.work
        });
        timings.set(timed.collect());
        Ok(())
    }
}

impl Backend for Cuda {
    type Vector = u64;
    type Matrix = Matrix;
    type Mlps = Mlps;

    fn vector(&mut self, values: &[f32]) -> Result<u64> {
        self.weights.vector(values)
    }

    fn matrix(&mut self, parts: &[Weight]) -> Result<Matrix> {
        self.weights.matrix(parts)
    }

    fn mlps(&mut self, mlps: &[MlpWeights]) -> Result<Mlps> {
        let inner = mlps[0].gate.values.rows;
        let rows = self.config().routing.map_or(1, |routing| routing.top_k.min(mlps.len()));
        self.inner[usize::from(mlps.len() > 1)] = inner;
        let few_tokens = &mut self.program.setting.few_tokens;
        *few_tokens = program::few_tokens(rows, inner).min(*few_tokens);
        self.weights.mlps(mlps)
    }

    fn profile(&self) -> Profile {
        // A share is counted from the total, so that workers that start together get equal ones.
        let (free, total) = self.gpu.memory().unwrap_or_default();
        let share = (total / self.sharers).saturating_sub(CONTEXT_BYTES + self.weights.bytes);
        let memory = share.min(free).saturating_sub(GROWTH_BYTES);
        let page_bytes = self.config().layers * workspace::layer_page_bytes(self.config());
        let (rows, context) = (512, self.config().max_context as u32);
        let pages = (memory / page_bytes)
            .min(rows as usize * context.div_ceil(PAGE_TOKENS) as usize) as u32;
        Profile {
            device: self.gpu.name.clone(),
            page_tokens: PAGE_TOKENS,
            page_bytes: page_bytes as u64,
            memory: memory as u64,
            preferred: Limits {
                rows,
                pages,
                context,
                step_tokens: crate::tune("STEP", 8192) as u32,
                step_reads: 1024,
            },
            mixed_step_tokens: crate::tune("MIXED", 2048) as u32,
            depth: DEPTH,
        }
    }

    fn workspace_bytes(&self, limits: &Limits) -> u64 {
        self.plan(&Limits { pages: 0, ..*limits }).iter().sum::<usize>() as u64
    }

    fn reserve(&mut self, limits: &Limits) -> Result<()> {
        let plan = self.plan(limits);
        let slot = |_| {
            let descriptor = Pinned::new(&self.gpu, plan[Space::Descriptor as usize])?;
            let answers = Pinned::new(&self.gpu, size_of::<Answer>() * limits.step_reads as usize)?;
            Ok(Slot { descriptor, answers, logprobs: Vec::new() })
        };
        self.idle = (0..DEPTH).map(slot).collect::<Result<_>>()?;
        self.program.setting.workspace = Workspace::new(&self.gpu, &plan)?;
        self.program.setting.pages = limits.pages as usize;
        Ok(())
    }

    fn warmup_shapes(&self, limits: &Limits) -> Vec<Shape> {
        let tokens = limits.context.min(limits.step_tokens);
        let prefill = Shape { sequences: (limits.step_tokens / tokens).min(limits.rows), tokens };
        let mut sizes: Vec<_> = (1..=limits.rows).collect();
        sizes.dedup_by_key(|sequences| program::bucket(*sequences as usize));
        std::iter::once(prefill)
            .chain(sizes.into_iter().map(|sequences| Shape { sequences, tokens: 1 }))
            .collect()
    }

    fn launch(&mut self, step: &Step, forward: Forward<Self>) -> Result<()> {
        let slot =
            self.idle.last_mut().ok_or_else(|| Error::Step("no slot is free for it".into()))?;
        let sizes = self.descriptor.describe(step);
        let on_device = self.program.setting.workspace.get(Space::Descriptor);
        let bytes = self.descriptor.write(
            slot.descriptor.as_mut_bytes(),
            on_device.address(),
            slot.answers.address(),
        );
        on_device.write(0, &slot.descriptor, bytes)?;
        slot.logprobs.clear();
        slot.logprobs
            .extend(step.chunks.iter().flat_map(|chunk| &chunk.reads).map(|read| read.logprobs));
        self.tokens = sizes.tokens;
        if sizes.tiles == 0 && sizes.reads > 0 {
            self.replay(program::bucket(sizes.tokens), forward)?;
        } else {
            self.prepare(sizes, forward)?;
            self.run(0)?;
        }
        let done = self.gpu.mark()?;
        self.in_flight.extend(self.idle.pop().map(|slot| (slot, done)));
        Ok(())
    }

    fn finish(&mut self) -> Result<Vec<Picked>> {
        let (slot, done) =
            self.in_flight.pop_front().ok_or_else(|| Error::Step("none is in flight".into()))?;
        done.wait()?;
        let answers = slot.answers.as_slice::<Answer>().iter().zip(&slot.logprobs);
        let picked = answers.map(|(answer, &logprobs)| answer.picked(logprobs)).collect();
        self.idle.push(slot);
        self.publish_timings()?;
        Ok(picked)
    }

    fn residual(&mut self) -> Result<Vec<f32>> {
        let first = self.program.launches.len();
        self.program.settle()?;
        self.library.require(self.program.launches.iter().map(|launch| launch.kernel.0))?;
        self.run(first)?;
        self.program.setting.workspace.get(Space::Residual).read(self.tokens * self.config().hidden)
    }

    fn embed(&mut self, table: &Matrix) -> Result<()> {
        self.program.embed(table)
    }

    fn project(&mut self, norm: &u64, qkv: &Matrix) -> Result<()> {
        self.program.project(*norm, qkv)
    }

    fn attend(&mut self, layer: usize, norms: Option<&HeadNorms<u64>>) -> Result<()> {
        self.attending = Some(Attending {
            layer,
            norms: norms.map_or([0; 2], |norms| [norms.query, norms.key]),
        });
        Ok(())
    }

    fn add_attended(&mut self, output: &Matrix) -> Result<()> {
        let attending =
            self.attending.take().ok_or_else(|| Error::Step("nothing was attended".into()))?;
        self.program.add_attended(attending, output)
    }

    fn add_dense(&mut self, norm: &u64, mlp: &Mlps) -> Result<()> {
        self.program.add_dense(*norm, mlp)
    }

    fn route(&mut self, norm: &u64, router: &Matrix) -> Result<()> {
        self.routing = Some((*norm, *router));
        Ok(())
    }

    fn add_experts(&mut self, experts: &Mlps) -> Result<()> {
        let (norm, router) =
            self.routing.take().ok_or_else(|| Error::Step("nothing was routed".into()))?;
        self.program.add_experts(norm, &router, experts)
    }

    fn sample(&mut self, norm: &u64, head: &Matrix) -> Result<()> {
        self.program.sample(*norm, head)
    }
}
