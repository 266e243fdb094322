//! What each block adds to the residual stream, row by row.

use baton_model::{Dtype, ExpertGroups, Latent, Routing};

use crate::layer::{Block, Shapes};
use crate::rig::{Slice, rigs};
use crate::ties::is_near_tie;

/// Heads and routing as in Qwen3.
pub const FP8: Shapes = Shapes {
    dtype: Dtype::Fp8,
    vocab: 1001,
    hidden: 384,
    inner: 384,
    heads: [16, 2, 128],
    head_norms: true,
    gated: false,
    fp8_cache: false,
    step_tokens: 4096,
    routing: Routing { experts: 12, top_k: 4, inner: 0, normalize: true },
    expert_groups: None,
    shared: [false; 2],
    latent: None,
    recurrent: None,
};
/// Deeper than one round of any kernel's threads, with heads narrower than a scale.
const FP8_WIDE: Shapes = Shapes {
    hidden: 2304,
    inner: 128,
    heads: [6, 1, 64],
    routing: Routing { experts: 130, top_k: 8, inner: 0, normalize: false },
    ..FP8
};
/// SmolLM2's widths, which end in half a tile.
const BF16_ODD: Shapes = Shapes {
    dtype: Dtype::Bf16,
    hidden: 576,
    inner: 320,
    heads: [9, 3, 64],
    head_norms: false,
    routing: Routing { experts: 7, top_k: 3, inner: 0, normalize: true },
    ..FP8
};
/// The largest group of heads, and one expert a token.
const BF16_GROUPED: Shapes = Shapes {
    dtype: Dtype::Bf16,
    hidden: 1024,
    inner: 1152,
    heads: [32, 2, 128],
    routing: Routing { experts: 3, top_k: 1, inner: 0, normalize: false },
    ..FP8
};

const R1: Latent = Latent { query_rank: 384, rank: 512, plain: 128, value: 128, rotary_gain: 1.0 };
/// R1's head and routing, with a rank's share of its heads.
pub const DEEPSEEK: Shapes = Shapes {
    inner: 128,
    heads: [16, 1, 576],
    latent: Some(R1),
    routing: Routing { experts: 256, top_k: 8, inner: 0, normalize: true },
    expert_groups: Some(ExpertGroups { count: 8, kept: 4, scale: 2.5 }),
    shared: [true, false],
    ..FP8
};
/// Heads that fill neither of two tiles, queries that are not compressed, and groups across lanes.
const DEEPSEEK_ODD: Shapes = Shapes {
    dtype: Dtype::Bf16,
    hidden: 192,
    heads: [67, 1, 320],
    head_norms: false,
    latent: Some(Latent { query_rank: 0, rank: 256, rotary_gain: 1.2, ..R1 }),
    routing: Routing { experts: 60, top_k: 3, inner: 0, normalize: false },
    expert_groups: Some(ExpertGroups { count: 5, kept: 2, scale: 0.5 }),
    ..DEEPSEEK
};
/// Qwen3-Next's experts.
const GATED_SHARE: Shapes = Shapes {
    inner: 128,
    routing: Routing { experts: 512, top_k: 10, inner: 0, normalize: true },
    shared: [true; 2],
    ..FP8
};

pub const ALL: [Shapes; 4] = [FP8, FP8_WIDE, BF16_ODD, BF16_GROUPED];
/// Qwen3-Next's attention.
const GATED: Shapes = Shapes { heads: [16, 2, 256], gated: true, ..FP8 };
const BOTH_CACHES: [Shapes; 8] = [
    GATED,
    Shapes { dtype: Dtype::Bf16, fp8_cache: true, heads: [3, 1, 256], ..GATED },
    FP8,
    FP8_WIDE,
    BF16_ODD,
    BF16_GROUPED,
    Shapes { fp8_cache: true, ..FP8 },
    Shapes { fp8_cache: true, ..BF16_ODD },
];

/// Runs the steps on both back ends, and fails if any row of what `block` adds is further from the
/// reference than rounding explains.
pub fn compare(block: Block, all: &[Shapes], steps: &[Vec<Slice>]) {
    let fails = |&&shapes: &&Shapes| {
        // Rounding the input of the last product to FP8 costs 2.7% on average.
        let tolerance = match shapes {
            Shapes { fp8_cache: true, .. } => 0.12,
            // A compressed query is rounded so too, which shows through the softmax.
            Shapes { dtype: Dtype::Fp8, latent: Some(_), .. }
                if matches!(block, Block::Attention) =>
            {
                0.07
            }
            Shapes { dtype: Dtype::Fp8, .. } => 0.045,
            // Without head norms, rounding queries and keys shows through the softmax.
            Shapes { head_norms: false, .. } if matches!(block, Block::Attention) => 0.04,
            _ => 0.025,
        };
        let (mut cpu, mut gpu) = rigs(&shapes);
        let mut errors = Vec::new();
        for (index, slices) in (0..).zip(steps) {
            // The first half of the steps run as tuned, and the rest go through every tactic.
            if usize::from(index) >= steps.len() / 2 {
                gpu.force_tactics([index % 6, index % 9]);
            }
            let before = cpu.residual(Block::Embed, slices);
            assert_eq!(gpu.residual(Block::Embed, slices), before, "the embedding of {shapes:?}");
            let (want, got) = (cpu.residual(block, slices), gpu.residual(block, slices));
            assert_eq!(got.len(), want.len());
            let rows = before
                .chunks(shapes.hidden)
                .zip(want.chunks(shapes.hidden))
                .zip(got.chunks(shapes.hidden));
            let rows = rows.filter_map(|((before, want), got)| {
                let error = (distance(got, want) / distance(before, want)).abs();
                let may_differ = || matches!(block, Block::Experts) && is_near_tie(&shapes, before);
                // Another last expert explains only part of a row, and never NaN.
                (!((tolerance..0.5).contains(&error) && may_differ())).then_some(error)
            });
            errors.push(rows.max_by(f32::total_cmp).unwrap_or(0.0));
        }
        println!("{block:?}, {:?} of width {}: {errors:.3?}", shapes.dtype, shapes.hidden);
        !errors.iter().all(|&error| error < tolerance)
    };
    let failures: Vec<_> = std::thread::scope(|scope| {
        let runs: Vec<_> =
            all.iter().map(|shapes| scope.spawn(move || Some(shapes).filter(fails))).collect();
        runs.into_iter().filter_map(|run| run.join().unwrap()).collect()
    });
    assert!(failures.is_empty(), "{failures:?}");
}

pub fn distance(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt()
}

/// Steps of one chunk. They grow and then shrink, so that a small one meets a large one's leavings.
fn token_counts() -> Vec<Vec<Slice>> {
    let counts =
        [0, 1, 2, 3, 5, 7, 8, 9, 63, 64, 65, 127, 128, 129, 255, 257, 1023, 1025, 2177, 17, 4, 1];
    counts.map(|count| (count > 0).then(|| Slice::new(0, 0..count)).into_iter().collect()).into()
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn dense_mlps_match_the_cpu() {
    compare(Block::Dense, &ALL, &token_counts());
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn routing_and_experts_match_the_cpu() {
    compare(Block::Experts, &ALL, &token_counts());
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn routing_in_groups_and_shared_experts_match_the_cpu() {
    // A factor on the logits changes which sigmoids win with their bias. At this width there is none.
    let [whole, odd] = [DEEPSEEK, DEEPSEEK_ODD].map(|shapes| Shapes { hidden: 128, ..shapes });
    compare(Block::Experts, &[whole, odd, GATED_SHARE], &token_counts());
}

/// Steps from lists of (row, new tokens), each row going on from where it was.
pub fn continuing(steps: impl IntoIterator<Item = Vec<(u32, u32)>>) -> Vec<Vec<Slice>> {
    let mut lengths = std::collections::HashMap::new();
    let mut slice = |(row, tokens)| {
        let length = lengths.entry(row).or_insert(0);
        *length += tokens;
        Slice::new(row, *length - tokens..*length)
    };
    steps.into_iter().map(|step| step.into_iter().map(&mut slice).collect()).collect()
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn prefill_attention_matches_the_cpu() {
    let whole = [2, 3, 15, 16, 17, 63, 64, 65, 127, 128, 129, 255, 257, 700];
    let steps = [
        vec![],
        vec![(14, 5)],
        vec![(14, 2), (15, 3)],
        (0..).zip(whole).collect(),
        (0..).zip(whole.into_iter().rev()).collect(),
        vec![(15, 3001)],
        vec![(15, 2)],
        vec![(15, 130)],
        vec![(15, 900)],
    ];
    compare(Block::Attention, &BOTH_CACHES, &continuing(steps));
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn decode_attention_matches_the_cpu_alone_and_beside_prefill() {
    let decodes = |count: u32| (0..count).map(|row| (row, 1)).collect::<Vec<_>>();
    let prompts = (1..).zip([3900, 14, 15, 16, 62, 63]).collect();
    let mixed = vec![(7, 126), (0, 1), (8, 127), (1, 1), (9, 300)];
    let first =
        [decodes(1), decodes(1), prompts, vec![(1, 1)], mixed, vec![(2, 1), (1, 3), (10, 1)]];
    let batches = [2, 3, 8, 9, 33, 129, 257, 7].map(decodes);
    compare(Block::Attention, &BOTH_CACHES, &continuing(first.into_iter().chain(batches)));
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn latent_attention_matches_the_cpu() {
    let decodes = |count: u32| (0..count).map(|row| (row, 1)).collect::<Vec<_>>();
    let prompts = (1..).zip([900, 2, 3, 62, 63, 64, 65, 129]).collect();
    let first = [vec![], decodes(1), prompts, vec![(1, 1)], vec![(1, 5), (0, 1), (4, 7)]];
    let steps = first.into_iter().chain([2, 3, 8, 9, 129, 257, 7].map(decodes));
    let five_heads = Shapes { dtype: Dtype::Bf16, heads: [5, 1, 576], ..DEEPSEEK };
    compare(Block::Attention, &[DEEPSEEK, DEEPSEEK_ODD, five_heads], &continuing(steps));
}
