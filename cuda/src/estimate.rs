//! What a GPU can hold of a model, from sizes alone. The back end plans by the same figures.

use baton_model::{Config, Error, Latent, Limits, Profile, Recurrent, Result, Strategy};

use crate::descriptor::Descriptor;
use crate::kernels::constants::PAGE_TOKENS;
use crate::shapes::{layer_state_bytes, routed_experts, token_experts};
use crate::{exchange, workspace};

/// Steps in flight.
pub(crate) const DEPTH: u32 = 2;
/// Memory that the driver takes for a process before it loads anything.
const CONTEXT_BYTES: u64 = 768 << 20;
/// Memory that it takes later, for kernels and graphs, and that NCCL takes.
const GROWTH_BYTES: u64 = 768 << 20;
/// Those of an H100 SXM or an H200.
const MULTIPROCESSORS: usize = 132;

/// One rank on one GPU.
#[derive(Clone)]
pub struct Estimate {
    pub(crate) config: Config,
    pub(crate) device: String,
    pub(crate) multiprocessors: usize,
    pub(crate) fp8_cache: bool,
    /// The rank's share of the GPU, less its weights.
    pub(crate) memory: u64,
}

impl Estimate {
    /// For a rank with `weight_bytes` of weights, and `gpu_bytes` to itself.
    pub fn new(config: &Config, weight_bytes: u64, gpu_bytes: u64) -> Result<Self> {
        check_shapes(config)?;
        let memory = gpu_bytes.saturating_sub(CONTEXT_BYTES + weight_bytes);
        Ok(Self {
            config: config.clone(),
            device: "GPU".into(),
            multiprocessors: MULTIPROCESSORS,
            fp8_cache: false,
            memory,
        })
    }

    /// Keeps keys and values in FP8.
    pub fn with_fp8_cache(self, fp8_cache: bool) -> Result<Self> {
        if fp8_cache && self.config.latent.is_some() {
            let cause = "the GPU keeps a latent cache only in bf16; drop `--kv-cache fp8`";
            return Err(Error::Checkpoint(cause.into()));
        }
        Ok(Self { fp8_cache, ..self })
    }

    /// See [`Engine::profile`](baton_model::Engine::profile).
    pub fn profile(&self) -> Profile {
        let config = &self.config;
        let (rows, context, ranks) = (512, config.max_context as u32, config.shard.ranks);
        // A rank's workspace grows with the tokens of the whole group.
        let step_tokens = (16_384 / ranks).next_power_of_two().max(2048);
        let preferred = Limits {
            rows,
            pages: rows.saturating_mul(context.div_ceil(PAGE_TOKENS)),
            context,
            step_tokens,
            step_reads: 1024,
            snapshots: 0,
        };
        let bytes = |pages| self.plan(&Limits { pages, ..preferred }).iter().sum::<usize>() as u64;
        Profile {
            device: self.device.clone(),
            page_tokens: PAGE_TOKENS,
            page_bytes: bytes(1) - bytes(0),
            state_bytes: self.state_bytes(),
            memory: self.memory.saturating_sub(GROWTH_BYTES),
            preferred,
            mixed_step_tokens: 3100,
            // Attention runs in bf16, so its operations take longer than the others.
            keys_per_token: config.keys_per_token() * 2 / 3,
            max_context: context,
            strategies: if ranks > 1 { exchange::STRATEGIES.into() } else { Vec::new() },
            depth: DEPTH,
        }
    }

    fn state_bytes(&self) -> u64 {
        self.config.recurrent.map_or(0, |shape| shape.layers * layer_state_bytes(shape)) as u64
    }

    /// See [`Engine::workspace_bytes`](baton_model::Engine::workspace_bytes).
    pub fn workspace_bytes(&self, limits: &Limits, strategy: Option<Strategy>) -> u64 {
        let exchange =
            strategy.map_or(0, |strategy| exchange::bytes(&self.config, limits, strategy));
        let slots = u64::from(limits.rows + limits.snapshots) * self.state_bytes();
        (self.plan(&Limits { pages: 0, ..*limits }).iter().sum::<usize>() + exchange) as u64 - slots
    }

    pub(crate) fn plan(&self, limits: &Limits) -> Vec<usize> {
        let descriptor = Descriptor::new(&self.config, self.multiprocessors);
        workspace::plan(&self.config, self.fp8_cache, limits, &descriptor)
    }
}

fn check_shapes(config: &Config) -> Result<()> {
    let Config { hidden, heads, head_dim, vocab, shared_inner, .. } = *config;
    let (group, ranks) = (heads / config.kv_heads, config.shard.ranks as usize);
    let (experts, top_k) = (routed_experts(config), token_experts(config));
    let inner = config.routing.map_or(0, |routing| routing.inner);
    let turned = 2 * config.rotary_frequencies.len();
    let mut needs = vec![
        (hidden % 64 == 0, "a hidden size of 64n", hidden),
        (experts <= 1024, "at most 1,024 experts", experts),
        (top_k <= 32, "at most 32 experts a token", top_k),
        ([0, inner].contains(&shared_inner), "a shared expert as wide as the others", shared_inner),
        ((20..=400_000).contains(&vocab), "a vocabulary of 20 to 400,000", vocab),
        (ranks <= exchange::MAX_RANKS, "at most 32 ranks in a group", ranks),
    ];
    match config.latent {
        Some(Latent { query_rank, rank, plain, value, .. }) => needs.extend([
            ([256, 512].contains(&rank), "a `kv_lora_rank` of 256 or 512", rank),
            (query_rank % 64 == 0, "a `q_lora_rank` of 64n", query_rank),
            (head_dim - rank == 64, "a `qk_rope_head_dim` of 64", head_dim - rank),
            (plain == 128, "a `qk_nope_head_dim` of 128", plain),
            (value == 128, "a `v_head_dim` of 128", value),
        ]),
        None => needs.extend([
            ([64, 128, 256].contains(&head_dim), "a head size of 64, 128 or 256", head_dim),
            ([64, 128, 256].contains(&turned), "64, 128 or 256 rotary channels", turned),
            (group <= 16, "at most 16 query heads to a KV head", group),
        ]),
    }
    if let Some(shape @ Recurrent { key_dim, value_dim, taps, .. }) = config.recurrent {
        needs.extend([
            (key_dim == 128, "a `linear_key_head_dim` of 128", key_dim),
            (value_dim == 128, "a `linear_value_head_dim` of 128", value_dim),
            (taps == 4, "a `linear_conv_kernel_dim` of 4", taps),
            // `solve` keeps the gates of all of them in shared memory.
            (shape.group() <= 16, "at most 16 value heads to a key head", shape.group()),
        ]);
    }
    match needs.iter().find(|(holds, ..)| !holds) {
        Some((_, need, actual)) => {
            Err(Error::Checkpoint(format!("the GPU needs {need}, not {actual}")))
        }
        None => Ok(()),
    }
}
