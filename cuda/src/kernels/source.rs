//! The kernels' source, with a model's shapes filled in.

use std::collections::HashSet;
use std::fmt::Write;

use baton_model::{Config, ExpertGroups, MAX_TOP_LOGPROBS, Result, Routing};
use rayon::prelude::*;

use super::{Module, Product, Sink, constants};
use crate::driver;
use crate::shapes::{local_experts, prefill_tile, token_experts};

macro_rules! sources {
    ($($name:literal)*) => { [$(($name, include_str!(concat!("../../kernels/", $name)))),*] };
}

pub(super) const SOURCES: &[(&str, &str)] = &sources!(
    "decode.cu" "embed.cu" "exchange.cu" "gemm.cu" "gemv.cu" "merge.cu" "norm.cu" "pages.cu"
    "prefill.cu" "rotate.cu" "route.cu" "sample.cu" "widen.cu"
    "bias.cu" "compressed.cu" "latent.cu" "per_head.cu" "latent.cuh" "router.cuh" "guess.cuh"
    "recur.cu" "scan.cu" "solve.cu" "delta.cuh" "strides.cuh"
    "experts.cuh" "layout.cuh" "numbers.cuh" "parts.cuh" "ptx.cuh" "rotary.cuh" "step.cuh"
    "cluster.cuh" "tiles.cuh" "wgmma.cuh"
);

impl Module {
    /// The text to compile: the constants, then the file.
    pub(super) fn source(self, config: &Config) -> String {
        let routing =
            config.routing.unwrap_or(Routing { experts: 1, top_k: 1, inner: 0, normalize: true });
        let groups = config.expert_groups.unwrap_or(ExpertGroups { count: 0, kept: 0, scale: 1.0 });
        let own = config.shard.experts(routing.experts);
        let mut integers = vec![
            ("VOCAB", config.vocab),
            ("HIDDEN", config.hidden),
            ("HEADS", config.heads),
            ("KV_HEADS", config.kv_heads),
            ("HEAD_DIM", config.head_dim),
            ("ROTARY_PAIRS", config.rotary_frequencies.len()),
            ("GATED", config.gated.into()),
            ("PREFILL_ROWS", prefill_tile(config).0),
            ("PREFILL_KEYS", prefill_tile(config).1),
            ("EXPERTS", routing.experts),
            ("RANKS", config.shard.ranks as usize),
            ("RANK", config.shard.rank as usize),
            ("FIRST_EXPERT", own.start),
            ("LOCAL_EXPERTS", local_experts(config).max(1)),
            ("TOP_K", token_experts(config).max(1)),
            ("SHARED_EXPERT", (config.shared_inner > 0).into()),
            ("SHARED_GATED", config.shared_gated.into()),
            ("EXPERT_GROUPS", groups.count),
            ("KEPT_GROUPS", groups.kept),
            ("QUERY_RANK", config.latent.map_or(0, |latent| latent.query_rank)),
            ("NORMALIZE_ROUTING", routing.normalize.into()),
            ("MAX_TOP_LOGPROBS", MAX_TOP_LOGPROBS.into()),
            (
                "FP8_CACHE",
                matches!(self, Self::Rotate { fp8_cache: true } | Self::Decode { fp8_cache: true })
                    .into(),
            ),
        ];
        if let Some(shape) = config.recurrent {
            integers.extend([("KEY_HEADS", shape.key_heads), ("VALUE_HEADS", shape.value_heads)]);
        }
        integers.extend(constants::ALL);
        integers.extend(crate::descriptor::RECORD_BYTES);
        if let Self::Gemm(product) | Self::Gemv { product, .. } = self {
            let Product { fp8, routed, sink } = product;
            integers.extend([
                ("FP8", fp8.into()),
                ("ROUTED", routed.into()),
                ("SINK", sink as usize),
            ]);
        }
        if let Self::Gemv { channels, columns, .. } = self {
            integers.extend([("CHANNELS", channels), ("COLUMNS", columns)]);
        }
        if let Self::PerHead { fp8 } = self {
            integers.push(("FP8", fp8.into()));
        }
        let floats = [
            ("ROUTING_SCALE", groups.scale),
            ("ROTARY_GAIN", config.latent.map_or(1.0, |latent| latent.rotary_gain)),
            ("NORM_EPS", config.norm_eps),
            ("ATTENTION_SCALE", config.attention_scale),
            ("EMBEDDING_SCALE", config.embedding_scale),
            ("RESIDUAL_SCALE", config.residual_scale),
            ("LOGIT_SCALE", config.logit_scale),
        ];
        let mut source = String::new();
        let integers = integers.iter().map(|(name, value)| (name, value.to_string()));
        for (name, value) in
            integers.chain(floats.iter().map(|(name, value)| (name, format!("{value:e}f"))))
        {
            writeln!(source, "#define {name} {value}").expect("a string takes any write");
        }
        source + "#include \"" + self.file() + "\"\n"
    }
}

/// All that a compiled kernel depends on besides the model's constants.
pub fn fingerprint() -> Result<String> {
    Ok(format!(
        "{:?}{:?}{SOURCES:?}",
        driver::compiler_version()?,
        (driver::COMPILER_OPTIONS, constants::ALL)
    ))
}

/// Compiles every kernel for `config`, in both precisions.
/// It needs NVRTC and no GPU.
pub fn compile_all(config: &Config) -> Result<()> {
    use Module::*;

    driver::compiler_version()?;
    let mut modules = vec![Embed, Norm, Bias, Route, Exchange, Pages, Sample];
    for fp8 in [false, true] {
        modules.extend(match config.latent {
            Some(_) => vec![Compressed, PerHead { fp8 }, Latent],
            None => {
                vec![Rotate { fp8_cache: fp8 }, Widen, Prefill, Decode { fp8_cache: fp8 }, Merge]
            }
        });
    }
    modules.extend(config.recurrent.iter().flat_map(|_| [Solve, Scan, Recur]));
    let dense =
        [Sink::Bf16, Sink::F32, Sink::Gate, Sink::Add, Sink::Route].map(|sink| (false, sink));
    for (routed, sink) in dense.into_iter().chain([(true, Sink::Gate), (true, Sink::Add)]) {
        for fp8 in [false, true] {
            let product = Product { fp8, routed, sink };
            modules.push(Gemv { product, channels: config.hidden, columns: config.hidden });
            modules.push(Gemm(product.as_gemm()));
        }
    }
    let modules: HashSet<_> = modules.into_iter().collect();
    let compile = |module: &Module| driver::compile(module.file(), &module.source(config), SOURCES);
    modules.par_iter().try_for_each(|module| compile(module).map(drop))
}
