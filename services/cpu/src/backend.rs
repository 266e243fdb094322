//! The [`Backend`] itself. A step's operations are collected and then run together inside the
//! thread pool, whose threads therefore stay awake through a step and sleep between steps.

use std::sync::Arc;

use baton_model::{
    Backend, Config, Dtype, Error, Forward, HeadNorms, Limits, MlpWeights, Peers, Picked, Profile,
    Result, Shape, Step, Strategy, Weight,
};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::cache::{Cache, PAGE_TOKENS};
use crate::machine::Machine;
use crate::pass::{Pass, Workspace};
use crate::product::Products;
use crate::routes::Routes;

pub type Vector = Arc<[f32]>;
type Operation = Box<dyn FnOnce(&mut Pass) + Send>;

/// Tokens of cache, and of context, that are planned unless the user asks for more.
const PREFERRED_TOKENS: usize = 32_768;

/// This machine's processor, as one worker's device.
pub struct Cpu {
    config: Config,
    machine: Machine,
    sharers: usize,
    pool: ThreadPool,
    weight_bytes: u64,
    /// The most MLP channels that one token uses in a layer.
    inner: usize,
    /// Present once memory is reserved.
    pass: Option<Pass>,
    operations: Vec<Operation>,
    /// The norm of the last `route`, which its experts share.
    routed_norm: Option<Vector>,
}

impl Cpu {
    /// Takes an even share of the cores and memory among `sharers` workers.
    pub fn new(config: &Config, sharers: usize) -> Result<Self> {
        Self::on(Machine::detect()?, config, sharers.max(1))
    }

    pub(crate) fn on(machine: Machine, config: &Config, sharers: usize) -> Result<Self> {
        let pool = ThreadPoolBuilder::new()
            .num_threads(machine.threads(sharers))
            .thread_name(|index| format!("baton-cpu-{index}"))
            .build()
            .map_err(|cause| Error::Device(format!("cannot start the CPU's threads: {cause}")))?;
        Ok(Self {
            config: config.clone(),
            machine,
            sharers,
            pool,
            weight_bytes: 0,
            inner: 0,
            pass: None,
            operations: Vec::new(),
            routed_norm: None,
        })
    }

    /// Counts a weight and reads it in, so that the first request does not wait for the disk.
    fn take_in(&mut self, weight: &Weight) -> Result<()> {
        const SMALLEST_PAGE: usize = 4096;
        if weight.values.dtype == Dtype::F32 {
            return Err(Error::Checkpoint("matrices must be bf16 or FP8, not f32".into()));
        }
        let bytes = &weight.values.bytes;
        std::hint::black_box(bytes.iter().step_by(SMALLEST_PAGE).fold(0, |all, byte| all ^ byte));
        self.weight_bytes += bytes.len() as u64;
        Ok(())
    }

    fn queue(&mut self, operation: impl FnOnce(&mut Pass) + Send + 'static) -> Result<()> {
        self.operations.push(Box::new(operation));
        Ok(())
    }
}

fn reserved(pass: &mut Option<Pass>) -> Result<&mut Pass> {
    pass.as_mut().ok_or_else(|| Error::Step("no memory has been reserved".into()))
}

impl Backend for Cpu {
    type Vector = Vector;
    type Matrix = Arc<[Weight]>;
    type Mlps = Arc<[MlpWeights]>;

    fn vector(&mut self, values: &[f32]) -> Result<Vector> {
        Ok(values.into())
    }

    fn matrix(&mut self, parts: &[Weight]) -> Result<Self::Matrix> {
        parts.iter().try_for_each(|part| self.take_in(part))?;
        Ok(parts.into())
    }

    fn mlps(&mut self, mlps: &[MlpWeights]) -> Result<Self::Mlps> {
        let slots = self.config.routing.unwrap_or(Routes::DENSE).top_k.min(mlps.len());
        for mlp in mlps {
            mlp.weights().into_iter().try_for_each(|weight| self.take_in(weight))?;
            self.inner = self.inner.max(slots * Products::stride(mlp.gate.values.rows));
        }
        Ok(mlps.into())
    }

    fn profile(&self) -> Profile {
        let threads = self.pool.current_num_threads();
        let plural = if threads == 1 { "" } else { "s" };
        Profile {
            device: format!("{}, {threads} thread{plural}", self.machine.name),
            page_tokens: PAGE_TOKENS as u32,
            page_bytes: Cache::page_bytes(&self.config) as u64,
            memory: self.machine.budget(self.weight_bytes, self.sharers),
            preferred: Limits {
                rows: 32,
                pages: (PREFERRED_TOKENS / PAGE_TOKENS) as u32,
                context: self.config.max_context.min(PREFERRED_TOKENS) as u32,
                step_tokens: 256,
                step_reads: 64,
            },
            mixed_step_tokens: 64,
            depth: 1,
            keys_per_token: self.config.keys_per_token(),
            max_context: self.config.max_context as u32,
            strategies: Vec::new(),
        }
    }

    fn workspace_bytes(&self, limits: &Limits, _: Option<Strategy>) -> u64 {
        let workspace = Workspace::plan(&self.config, self.inner, limits);
        workspace.bytes(&self.config, limits, self.pool.current_num_threads()) as u64
    }

    fn connect(&mut self, strategy: Strategy, _: &Limits, _: Arc<dyn Peers>) -> Result<()> {
        Err(Error::Device(format!("the CPU cannot exchange by {strategy}")))
    }

    fn disconnect(&mut self) {}

    fn reserve(&mut self, limits: &Limits) -> Result<()> {
        let workspace = Workspace::plan(&self.config, self.inner, limits);
        self.pass = Some(Pass::new(&self.config, limits, &workspace)?);
        Ok(())
    }

    fn tune(&mut self) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    fn set_tactics(&mut self, _: &[u8]) -> Result<()> {
        Ok(())
    }

    /// Nothing is compiled or tuned, so one token is enough to prove that the model runs.
    fn warmup_shapes(&self, _: &Limits) -> Vec<Shape> {
        vec![Shape { sequences: 1, tokens: 1 }]
    }

    fn launch(&mut self, step: &Step, forward: Forward<Self>) -> Result<()> {
        self.operations.clear();
        if !step.chunks.is_empty() {
            forward(self)?;
        }
        let (pass, operations) = (reserved(&mut self.pass)?, &mut self.operations);
        self.pool.install(|| {
            pass.begin(step);
            operations.drain(..).for_each(|operation| operation(pass));
        });
        Ok(())
    }

    fn finish(&mut self) -> Result<Vec<Picked>> {
        Ok(std::mem::take(&mut reserved(&mut self.pass)?.picks))
    }

    fn cache_checksum(&mut self) -> Result<u64> {
        Ok(reserved(&mut self.pass)?.attention.cache.checksum())
    }

    fn residual(&mut self) -> Result<Vec<f32>> {
        Ok(reserved(&mut self.pass)?.stream().to_vec())
    }

    fn embed(&mut self, table: &Self::Matrix) -> Result<()> {
        let table = table.clone();
        self.queue(move |pass| pass.embed(&table[0]))
    }

    fn project(&mut self, norm: &Vector, qkv: &Self::Matrix) -> Result<()> {
        let (norm, qkv) = (norm.clone(), qkv.clone());
        self.queue(move |pass| pass.project(&norm, &qkv))
    }

    fn attend(&mut self, layer: usize, norms: Option<&HeadNorms<Vector>>) -> Result<()> {
        let norms = norms.map(|n| HeadNorms { query: n.query.clone(), key: n.key.clone() });
        self.queue(move |pass| pass.attend(layer, norms.as_ref()))
    }

    fn add_attended(&mut self, output: &Self::Matrix) -> Result<()> {
        let output = output.clone();
        self.queue(move |pass| pass.add_attended(&output))
    }

    fn add_dense(&mut self, norm: &Vector, mlp: &Self::Mlps) -> Result<()> {
        let (norm, mlp) = (norm.clone(), mlp.clone());
        self.queue(move |pass| pass.add_dense(&norm, &mlp))
    }

    fn route(&mut self, norm: &Vector, router: &Self::Matrix) -> Result<()> {
        let dense = || Error::Step("a model without experts cannot route".into());
        let routing = self.config.routing.ok_or_else(dense)?;
        self.routed_norm = Some(norm.clone());
        let (norm, router) = (norm.clone(), router.clone());
        self.queue(move |pass| pass.route(routing, &norm, &router))
    }

    fn add_experts(&mut self, experts: &Self::Mlps) -> Result<()> {
        let unrouted = || Error::Step("experts must follow their router".into());
        let (norm, experts) = (self.routed_norm.take().ok_or_else(unrouted)?, experts.clone());
        self.queue(move |pass| pass.add_experts(&norm, &experts))
    }

    fn sample(&mut self, norm: &Vector, head: &Self::Matrix) -> Result<()> {
        let (norm, head) = (norm.clone(), head.clone());
        self.queue(move |pass| pass.sample(&norm, &head))
    }
}
