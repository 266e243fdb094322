//! The [`Backend`]: one rank on one GPU.

use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;

use baton_model::{
    Backend, Config, DeltaWeights, Error, ExpertLoad, Forward, HeadNorms, LatentWeights, Limits,
    MlpWeights, PageStore, Peers, Picked, Profile, Result, Shape, Steering, Step, Strategy, Weight,
};

use crate::descriptor::{Descriptor, bucket};
use crate::driver::{Buffer, Gpu};
use crate::exchange::Connection;
use crate::kernels::Library;
use crate::load::Load;
use crate::program::{self, Attending, Mixing, Program, Recurring, Router, Setting};
use crate::queue::Queue;
use crate::shapes::local_experts;
use crate::store::Store;
use crate::timing::Timings;
use crate::weights::{Matrix, Mlps, Weights};
use crate::workspace::{Space, Workspace};
use crate::{Estimate, tuning};

/// A Hopper GPU, made for one rank of one model.
pub struct Cuda {
    pub(crate) gpu: Gpu,
    /// Before any weight is loaded.
    estimate: Estimate,
    limits: Option<Limits>,
    pub(crate) queue: Queue,
    pub(crate) connection: Option<Connection>,
    /// The last epoch's workspace, which peers may still write to until all have disconnected.
    retired: Option<Arc<Buffer>>,
    pub(crate) library: Library,
    weights: Weights,
    /// Each layer's, for tuning.
    pub(crate) experts: Vec<Mlps>,
    pub(crate) descriptor: Descriptor,
    pub(crate) program: Program,
    /// Operations that wait for the next one, which decides their output's precision.
    mixing: Option<Mixing>,
    routing: Option<Router>,
    load: Option<Arc<dyn ExpertLoad>>,
    pub(crate) timing: Option<(Timings, Buffer)>,
}

impl Cuda {
    /// Opens GPU `ordinal`, whose memory `sharers` workers split evenly.
    pub fn new(config: &Config, ordinal: usize, sharers: usize) -> Result<Self> {
        let gpu = Gpu::open(ordinal)?;
        // A share is counted from the total, so that workers that start together get equal ones.
        let estimate = Estimate::new(config, 0, (gpu.memory()?.1 / sharers) as u64)?;
        let mut weights = Weights::new(&gpu)?;
        let setting = Setting {
            config: config.clone(),
            multiprocessors: gpu.multiprocessors,
            workspace: Workspace::default(),
            rotary_frequencies: weights.vector(&config.rotary_frequencies)?,
            pages: 0,
            state_slots: 0,
            fp8_cache: false,
            few_tokens: program::few_tokens(config),
            stamps: None,
            post: None,
            tactics: Vec::new(),
        };
        Ok(Self {
            estimate: Estimate {
                device: gpu.name.clone(),
                multiprocessors: gpu.multiprocessors,
                ..estimate
            },
            limits: None,
            queue: Queue::default(),
            connection: None,
            retired: None,
            library: Library::new(&gpu, config),
            weights,
            experts: Vec::new(),
            descriptor: Descriptor::new(config, gpu.multiprocessors),
            program: Program::new(setting),
            mixing: None,
            routing: None,
            load: None,
            timing: None,
            gpu,
        })
    }

    /// Keeps keys and values in FP8, unscaled.
    pub fn with_fp8_cache(mut self, fp8_cache: bool) -> Result<Self> {
        self.estimate = self.estimate.clone().with_fp8_cache(fp8_cache)?;
        self.program.setting.fp8_cache = fp8_cache;
        Ok(self)
    }

    fn reserved(&self) -> Result<Limits> {
        self.limits.ok_or_else(|| Error::Step("no memory has been reserved".into()))
    }

    /// Times the kernels of every step, which must then run one at a time. For a group of one.
    pub fn time_kernels(&mut self) -> Result<Timings> {
        const LAYER_LAUNCHES: usize = 64;
        let stamps =
            Buffer::new(&self.gpu, 8 * LAYER_LAUNCHES * (self.estimate.config.all_layers() + 1))?;
        self.program.setting.stamps = Some(stamps.address());
        self.queue.graphs.clear();
        Ok(self.timing.insert((Timings::default(), stamps)).0.clone())
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        self.disconnect();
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
        let (loaded, config) = (self.weights.mlps(mlps)?, &self.estimate.config);
        if config.routing.is_some_and(|routing| {
            (loaded.count, loaded.gate_up.columns) == (local_experts(config), routing.inner)
        }) {
            self.experts.push(loaded);
        }
        Ok(loaded)
    }

    fn profile(&self) -> Profile {
        let retired = self.retired.as_ref().map_or(0, |workspace| workspace.bytes());
        let free = (self.gpu.memory().unwrap_or_default().0 + retired) as u64;
        let memory = self.estimate.memory.saturating_sub(self.weights.bytes as u64).min(free);
        Estimate { memory, ..self.estimate.clone() }.profile()
    }

    fn workspace_bytes(&self, limits: &Limits, strategy: Option<Strategy>) -> u64 {
        self.estimate.workspace_bytes(limits, strategy)
    }

    fn connect(
        &mut self,
        strategy: Strategy,
        limits: &Limits,
        peers: Arc<dyn Peers>,
    ) -> Result<()> {
        self.retired = None;
        let connection =
            Connection::open(&self.gpu, &self.estimate.config, limits, strategy, peers)?;
        self.program.setting.post = Some(self.connection.insert(connection).post);
        Ok(())
    }

    fn disconnect(&mut self) {
        // Graphs and launches hold the connection's parts, and NCCL will not let go before them.
        self.queue.graphs.clear();
        self.program.launches.clear();
        if let Some(connection) = self.connection.take() {
            (self.retired, self.program.setting.post) = (connection.shared.clone(), None);
        }
        // A failure here is the device's, and the next launch reports it.
        let _ = self.gpu.wait();
        self.queue.discard();
    }

    fn reserve(&mut self, limits: &Limits) -> Result<()> {
        let plan = self.estimate.plan(limits);
        self.queue = Queue::new(&self.gpu, limits, plan[Space::Descriptor as usize])?;
        self.program.setting.workspace = Workspace::new(&self.gpu, &plan)?;
        self.load = Load::open(&self.gpu, &self.program.setting)?;
        self.program.setting.state_slots = (limits.rows + limits.snapshots) as usize;
        self.descriptor.chunks.iter_mut().for_each(|chunks| chunks.rows = limits.rows);
        (self.program.setting.pages, self.limits) = (limits.pages as usize, Some(*limits));
        Ok(())
    }

    fn tune(&mut self) -> Result<Vec<u8>> {
        self.find_tactics(&self.reserved()?)
    }

    fn set_tactics(&mut self, tactics: &[u8]) -> Result<()> {
        self.program.setting.tactics = tuning::decode(tactics)?;
        self.queue.graphs.clear();
        Ok(())
    }

    fn warmup_shapes(&self, limits: &Limits) -> Vec<Shape> {
        let tokens = limits.context.min(limits.step_tokens);
        let prefill = Shape { sequences: (limits.step_tokens / tokens).min(limits.rows), tokens };
        let mut sizes: Vec<_> = (1..=limits.rows).rev().collect();
        sizes.dedup_by_key(|sequences| bucket(*sequences as usize));
        let decodes = sizes.into_iter().rev().map(|sequences| Shape { sequences, tokens: 1 });
        // Only a chunk in a step of few tokens projects a recurrent layer's gates by `gemv`.
        let short = self.estimate.config.recurrent;
        let short = short.map(|_| Shape { sequences: 1, tokens: tokens.min(2) });
        std::iter::once(prefill).chain(short).chain(decodes).collect()
    }

    fn launch(&mut self, step: &Step, forward: Forward<Self>) -> Result<()> {
        self.enqueue(step, forward)
    }

    fn steer(&mut self, steerings: &[Steering]) -> Result<()> {
        self.enqueue_draws(steerings)
    }

    fn finish(&mut self) -> Result<Vec<Picked>> {
        self.dequeue()
    }

    fn page_store(&mut self) -> Result<Arc<dyn PageStore>> {
        self.reserved()?;
        Ok(Arc::new(Store::of_pages(&self.gpu, &self.program.setting)?))
    }

    fn state_store(&mut self) -> Result<Arc<dyn PageStore>> {
        self.reserved()?;
        Ok(Arc::new(Store::of_states(&self.gpu, &self.program.setting)?))
    }

    fn expert_load(&self) -> Option<Arc<dyn ExpertLoad>> {
        self.load.clone()
    }

    fn cache_checksum(&mut self) -> Result<u64> {
        const AT_ONCE: usize = 64 << 20;
        let mut hasher = DefaultHasher::new();
        for space in [Space::Cache, Space::States] {
            let kept = self.program.setting.workspace.get(space);
            for offset in (0..kept.bytes()).step_by(AT_ONCE) {
                hasher.write(&kept.read::<u8>(offset, AT_ONCE.min(kept.bytes() - offset))?);
            }
        }
        Ok(hasher.finish())
    }

    fn residual(&mut self) -> Result<Vec<f32>> {
        let first = self.program.launches.len();
        self.program.settle()?;
        self.library.require(self.program.modules())?;
        self.run(first, false)?;
        self.program.read_stream()
    }

    fn embed(&mut self, table: &Matrix) -> Result<()> {
        self.program.embed(table)
    }

    fn project(&mut self, norm: &u64, qkv: &Matrix) -> Result<()> {
        self.program.project(*norm, qkv)
    }

    fn add_bias(&mut self, bias: &u64) -> Result<()> {
        self.program.add_bias(*bias)
    }

    fn attend(&mut self, layer: usize, norms: Option<&HeadNorms<u64>>) -> Result<()> {
        self.mixing = Some(Mixing::Attention(Attending {
            layer,
            norms: norms.map_or([0; 2], |norms| [norms.query, norms.key]),
        }));
        Ok(())
    }

    fn attend_latent(&mut self, layer: usize, weights: &LatentWeights<u64, Matrix>) -> Result<()> {
        self.mixing = Some(Mixing::Latent(layer, weights.clone()));
        Ok(())
    }

    fn recur(
        &mut self,
        layer: usize,
        norm: &u64,
        weights: &DeltaWeights<u64, Matrix>,
    ) -> Result<()> {
        let recurring = Recurring { layer, norm: *norm, weights: weights.clone() };
        self.mixing = Some(Mixing::Recurrent(recurring));
        Ok(())
    }

    fn add_attended(&mut self, output: &Matrix) -> Result<()> {
        let mixing =
            self.mixing.take().ok_or_else(|| Error::Step("nothing was attended".into()))?;
        self.program.add_attended(mixing, output, self.connection.as_mut().map(|to| &mut to.link))
    }

    fn add_dense(&mut self, norm: &u64, mlp: &Mlps) -> Result<()> {
        self.program.add_dense(*norm, mlp, self.connection.as_mut().map(|to| &mut to.link))?;
        self.give_head_start()
    }

    fn route(&mut self, norm: &u64, router: &Matrix, bias: Option<&u64>) -> Result<()> {
        self.routing = Some(Router { norm: *norm, matrix: *router, bias: *bias.unwrap_or(&0) });
        Ok(())
    }

    fn add_experts(&mut self, experts: &Mlps) -> Result<()> {
        let router = self.routing.take().ok_or_else(|| Error::Step("nothing was routed".into()))?;
        self.program.add_experts(
            router,
            experts,
            self.connection.as_mut().map(|to| &mut to.link),
        )?;
        self.give_head_start()
    }

    fn sample(&mut self, norm: &u64, head: &Matrix) -> Result<()> {
        self.program.sample(*norm, head)
    }
}
