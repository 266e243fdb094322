//! `baton plan`: warmup's planner, run on an estimate of a GPU that needs only `config.json`.

use anyhow::{Error, Result, ensure};
use baton_coordinator::{Plan, Planner};
use baton_cuda::Estimate;
use baton_model::{Config, Limits, Parallelism, Strategy, weight_bytes};

use crate::cli;
use crate::device::KvCache;
use crate::source::{Part, Source};

const GIB: f64 = (1u64 << 30) as f64;
/// A larger group is taken to span hosts, between which there are no one-sided writes.
const GPUS_IN_A_HOST: u32 = 8;

pub fn run(options: &cli::Plan) -> Result<()> {
    let (model, settings) = (&options.group.model, options.group.settings());
    let (layout, gpu_bytes) = (settings.layout, (options.gpu_memory * GIB) as u64);
    let source = Source::new(model, options.group.revision.as_deref())?;
    let folder = source.fetch(Part::Config, layout.shard(0))?;
    let (mut weights, mut ranks) = (0, Vec::new());
    for shard in (0..layout.ranks).map(|rank| layout.shard(rank)) {
        let bytes = weight_bytes(&folder, shard)?;
        let estimate = Estimate::new(&Config::read_shard(&folder, shard)?, bytes, gpu_bytes)?;
        let (needed, size) = (gib(bytes), gib(gpu_bytes));
        ensure!(
            bytes < gpu_bytes,
            "a rank's weights take {needed} of a GPU's {size}; use more ranks"
        );
        ranks.push(estimate.with_fp8_cache(options.kv_cache == KvCache::Fp8)?);
        weights = weights.max(bytes);
    }

    let offered = ranks[0].profile().strategies;
    let works = |one| one != Strategy::OneSided || layout.ranks <= GPUS_IN_A_HOST;
    let strategy =
        offered.iter().copied().find(|&one| settings.strategy.map_or(works(one), |set| set == one));
    ensure!(strategy.is_some() || offered.is_empty(), "--strategy names one that GPUs do not have");
    let profiles: Vec<_> = ranks.iter().map(|rank| rank.profile().into()).collect();
    let planner = Planner::new(&profiles, &settings).map_err(Error::msg)?;
    let prices = |rank: &Estimate| {
        planner.candidates().map(|limits| rank.workspace_bytes(&limits, strategy)).collect()
    };
    let plan = planner.decide(&ranks.iter().map(prices).collect::<Vec<_>>()).map_err(Error::msg)?;

    let Plan { limits, workspace_bytes, cache_bytes, cache_tokens, state_bytes, lowered } = plan;
    let Limits { rows, pages, context, step_tokens, snapshots, .. } = limits;
    let split = match (strategy, layout.parallelism) {
        (None, _) => "1 rank".into(),
        (Some(by), Parallelism::Data) => format!("{} ranks, exchanging by {by}", layout.ranks),
        (Some(by), Parallelism::Tensor) => {
            format!("{} tensor-parallel ranks, exchanging by {by}", layout.ranks)
        }
    };
    let rest = gpu_bytes.saturating_sub(weights + workspace_bytes + cache_bytes + state_bytes);
    println!("{model} on {split}. On each GPU of {}:", gib(gpu_bytes));
    println!("  Weights     {:>10}", gib(weights));
    println!("  Workspaces  {:>10}", gib(workspace_bytes));
    println!("  KV cache    {:>10}  {pages} pages, {cache_tokens} tokens", gib(cache_bytes));
    if state_bytes > 0 {
        let slots = rows + snapshots;
        println!(
            "  State       {:>10}  {slots} slots, {snapshots} for snapshots",
            gib(state_bytes)
        );
    }
    println!("  The rest    {:>10}  for the driver, or unused", gib(rest));
    println!("  Limits      {rows} sequences, a context of {context}, {step_tokens} tokens a step");
    lowered.iter().for_each(|line| println!("{line}"));
    Ok(())
}

fn gib(bytes: u64) -> String {
    format!("{:.2} GiB", bytes as f64 / GIB)
}
