//! The [`Backend`] itself. A step's operations are collected and then run together inside the
//! thread pool, whose threads therefore stay awake through a step and sleep between steps.

use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;

use baton_model::{
    Backend, Config, DeltaWeights, Dtype, Error, ExpertLoad, Forward, HeadNorms, LatentWeights,
    Limits, Link, MlpWeights, PageStore, Peers, Picked, Profile, Result, Routing, Shape, Steering,
    Step, Strategy, Weight, count_operation, faults,
};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::cache::{PAGE_TOKENS, page_bytes};
use crate::machine::Machine;
use crate::pass::{Group, Pass};
use crate::recurrence::Recurrence;
use crate::sockets::Sockets;
use crate::workspace::Workspace;

pub type Matrix = Arc<[Weight]>;
pub type Vector = Arc<[f32]>;
type Operation = Box<dyn FnOnce(&mut Pass, Group) -> Result<()> + Send>;

/// Tokens of cache, and of context, that are planned unless the user asks for more.
const PREFERRED_TOKENS: usize = 32_768;

/// This machine's processor, as one worker's device.
pub struct Cpu {
    config: Config,
    machine: Machine,
    sharers: usize,
    pool: ThreadPool,
    weight_bytes: u64,
    /// Present while connected to a group.
    link: Option<Link<Pass>>,
    /// Present once memory is reserved.
    pass: Option<Pass>,
    operations: Vec<Operation>,
    /// The last `route`, with the norm that its experts share.
    routed: Option<(Routing, Vector)>,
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
            link: None,
            pass: None,
            operations: Vec::new(),
            routed: None,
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
        self.queue_in_group(|pass, _| {
            operation(pass);
            Ok(())
        })
    }

    fn queue_in_group(
        &mut self,
        operation: impl FnOnce(&mut Pass, Group) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        self.operations.push(Box::new(operation));
        Ok(())
    }
}

fn reserved(pass: &mut Option<Pass>) -> Result<&mut Pass> {
    pass.as_mut().ok_or_else(|| Error::Step("no memory has been reserved".into()))
}

impl Backend for Cpu {
    type Vector = Vector;
    type Matrix = Matrix;
    type Mlps = Arc<[MlpWeights]>;

    fn vector(&mut self, values: &[f32]) -> Result<Vector> {
        Ok(values.into())
    }

    fn matrix(&mut self, parts: &[Weight]) -> Result<Self::Matrix> {
        parts.iter().try_for_each(|part| self.take_in(part))?;
        Ok(parts.into())
    }

    fn mlps(&mut self, mlps: &[MlpWeights]) -> Result<Self::Mlps> {
        mlps.iter().flat_map(MlpWeights::weights).try_for_each(|weight| self.take_in(weight))?;
        Ok(mlps.into())
    }

    fn profile(&self) -> Profile {
        let threads = self.pool.current_num_threads();
        let ranks = self.config.shard.ranks as usize;
        // The machine maps the weights of every rank of the group that may run on it.
        let weight_bytes = self.weight_bytes * ranks.min(self.sharers) as u64;
        let plural = if threads == 1 { "" } else { "s" };
        Profile {
            device: format!("{}, {threads} thread{plural}", self.machine.name),
            page_tokens: PAGE_TOKENS as u32,
            page_bytes: page_bytes(&self.config) as u64,
            state_bytes: self.config.recurrent.map_or(0, Recurrence::slot_bytes) as u64,
            memory: self.machine.budget(weight_bytes, self.sharers),
            preferred: Limits {
                rows: 32,
                pages: (PREFERRED_TOKENS / PAGE_TOKENS) as u32,
                context: self.config.max_context.min(PREFERRED_TOKENS) as u32,
                step_tokens: 256,
                step_reads: 64,
                snapshots: 0,
            },
            mixed_step_tokens: 64,
            depth: 1,
            keys_per_token: self.config.keys_per_token(),
            max_context: self.config.max_context as u32,
            strategies: if ranks > 1 { vec![Strategy::Sockets] } else { Vec::new() },
        }
    }

    fn workspace_bytes(&self, limits: &Limits, strategy: Option<Strategy>) -> u64 {
        let messages = strategy.map_or(0, |_| Sockets::bytes(&self.config, limits));
        (Workspace::bytes(&self.config, limits, self.pool.current_num_threads()) + messages) as u64
    }

    fn connect(&mut self, _: Strategy, limits: &Limits, peers: Arc<dyn Peers>) -> Result<()> {
        let sockets = Sockets::connect(&self.config, limits, peers.clone())?;
        self.link = Some(Link::new(Box::new(sockets), peers, self.config.shard.rank));
        Ok(())
    }

    fn disconnect(&mut self) {
        self.link = None;
    }

    fn reserve(&mut self, limits: &Limits) -> Result<()> {
        self.pass = Some(Pass::new(&self.config, limits)?);
        Ok(())
    }

    fn page_store(&mut self) -> Result<Arc<dyn PageStore>> {
        Ok(reserved(&mut self.pass)?.attention.cache.clone())
    }

    fn state_store(&mut self) -> Result<Arc<dyn PageStore>> {
        let stateless = || Error::Step("this model has no recurrent state".into());
        Ok(reserved(&mut self.pass)?.recurrence.as_ref().ok_or_else(stateless)?.states.clone())
    }

    fn expert_load(&self) -> Option<Arc<dyn ExpertLoad>> {
        Some(self.config.routing.and(self.pass.as_ref())?.load.clone())
    }

    fn tune(&mut self) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    fn set_tactics(&mut self, _: &[u8]) -> Result<()> {
        Ok(())
    }

    /// Nothing is compiled or tuned, so one token proves that the model runs. A group also proves
    /// its fullest exchange, and a smaller one to fall back on.
    fn warmup_shapes(&self, limits: &Limits) -> Vec<Shape> {
        let most = if self.config.shard.ranks > 1 { limits.step_tokens } else { 1 };
        let mut shapes = Vec::from([most, most.div_ceil(4), 1].map(|all| {
            let sequences = all.min(limits.rows);
            Shape { sequences, tokens: (all / sequences).min(limits.context) }
        }));
        shapes.dedup();
        shapes
    }

    fn launch(&mut self, step: &Step, forward: Forward<Self>) -> Result<()> {
        faults::disturb(self.config.shard.rank, step)?;
        self.operations.clear();
        forward(self)?;
        if !step.steered {
            self.queue(|pass| pass.pick(&[]))?;
        }
        let (pass, operations) = (reserved(&mut self.pass)?, &mut self.operations);
        self.pool.install(|| {
            pass.begin(step);
            operations.drain(..).try_for_each(|operation| {
                count_operation();
                operation(pass, self.link.as_mut())
            })
        })
    }

    fn steer(&mut self, steerings: &[Steering]) -> Result<()> {
        let pass = reserved(&mut self.pass)?;
        self.pool.install(|| pass.pick(steerings));
        Ok(())
    }

    fn finish(&mut self) -> Result<Vec<Picked>> {
        Ok(std::mem::take(&mut reserved(&mut self.pass)?.picks))
    }

    fn cache_checksum(&mut self) -> Result<u64> {
        let (pass, mut hasher) = (reserved(&mut self.pass)?, DefaultHasher::new());
        pass.attention.cache.hash(&mut hasher);
        pass.recurrence.iter().for_each(|recurrence| recurrence.states.hash(&mut hasher));
        Ok(hasher.finish())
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

    fn add_bias(&mut self, bias: &Vector) -> Result<()> {
        let bias = bias.clone();
        self.queue(move |pass| pass.bias = Some(bias))
    }

    fn attend(&mut self, layer: usize, norms: Option<&HeadNorms<Vector>>) -> Result<()> {
        let norms = norms.map(|n| HeadNorms { query: n.query.clone(), key: n.key.clone() });
        self.queue(move |pass| pass.attend(layer, norms.as_ref()))
    }

    fn attend_latent(
        &mut self,
        layer: usize,
        weights: &LatentWeights<Vector, Matrix>,
    ) -> Result<()> {
        let plain = || Error::Step("this model has no latent attention".into());
        let (latent, weights) = (self.config.latent.ok_or_else(plain)?, weights.clone());
        self.queue(move |pass| pass.attend_latent(layer, latent, &weights))
    }

    fn recur(
        &mut self,
        layer: usize,
        norm: &Vector,
        weights: &DeltaWeights<Vector, Matrix>,
    ) -> Result<()> {
        let (norm, weights) = (norm.clone(), weights.clone());
        self.queue(move |pass| pass.recur(layer, &norm, &weights))
    }

    fn add_attended(&mut self, output: &Self::Matrix) -> Result<()> {
        let output = output.clone();
        self.queue_in_group(move |pass, group| pass.add_attended(&output, group))
    }

    fn add_dense(&mut self, norm: &Vector, mlp: &Self::Mlps) -> Result<()> {
        let (norm, mlp) = (norm.clone(), mlp.clone());
        self.queue_in_group(move |pass, group| pass.add_dense(&norm, &mlp, group))
    }

    fn route(&mut self, norm: &Vector, router: &Matrix, bias: Option<&Vector>) -> Result<()> {
        let dense = || Error::Step("a model without experts cannot route".into());
        let routing = self.config.routing.ok_or_else(dense)?;
        self.routed = Some((routing, norm.clone()));
        let groups = self.config.expert_groups.zip(bias.cloned());
        let (norm, router) = (norm.clone(), router.clone());
        self.queue(move |pass| pass.route(routing, groups.as_ref(), &norm, &router))
    }

    fn add_experts(&mut self, experts: &Self::Mlps) -> Result<()> {
        let unrouted = || Error::Step("experts must follow their router".into());
        let ((routing, norm), experts) =
            (self.routed.take().ok_or_else(unrouted)?, experts.clone());
        self.queue_in_group(move |pass, group| pass.add_experts(routing, &norm, &experts, group))
    }

    fn sample(&mut self, norm: &Vector, head: &Self::Matrix) -> Result<()> {
        let (norm, head) = (norm.clone(), head.clone());
        self.queue(move |pass| pass.read(&norm, &head))
    }
}
