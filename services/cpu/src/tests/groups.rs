//! A group gives the answers of one rank.

use baton_model::Parallelism::{Data, Tensor};
use baton_model::seeded::{Draft, DraftTensor, FileDtype, Seeded};
use half::{bf16, f16};

use super::ranks::Ranks;
use super::*;

const WITH_EXPERTS: [Seeded; 7] = [
    Seeded::Qwen3Next,
    Seeded::DeepSeekV3,
    Seeded::DeepSeekV3Fp8,
    Seeded::Mixtral,
    Seeded::GraniteMoe,
    Seeded::Qwen3Moe,
    Seeded::Qwen3MoeFp8,
];

#[test]
fn every_mix_of_empty_decoding_and_prefilling_ranks_gives_the_bits_of_one_rank() {
    let mut rng = fastrand::Rng::with_seed(4);
    for (model, ranks) in WITH_EXPERTS.into_iter().flat_map(|m| [2, 3, 4].map(|ranks| (m, ranks))) {
        let (draft, mixes) = (model.draft(), 3usize.pow(ranks));
        let mut group = Ranks::new(&draft, ranks, Data);
        let texts: Vec<_> = (0..ranks).map(|_| random_text(&mut rng, mixes / 3 * 4 + 1)).collect();
        let mut sequences: Vec<_> = (0..ranks).map(|row| Sequence::new(row, 0..8)).collect();
        let mut results = vec![Vec::new(); ranks as usize];
        for mix in 0..mixes {
            let chunks = (0..).zip(&mut sequences).zip(&texts).map(|((rank, sequence), text)| {
                let count = [0, 1, 3][mix / 3usize.pow(rank) % 3];
                Vec::from_iter((count > 0).then(|| sequence.score(text, count)))
            });
            for (all, picks) in results.iter_mut().zip(group.step(&chunks.collect::<Vec<_>>())) {
                all.extend(picks);
            }
        }
        for (text, picks) in texts.iter().zip(results) {
            assert_eq!(picks, score_alone(&draft, text), "{model:?} on {ranks} ranks");
        }
    }
}

#[test]
fn full_batches_from_every_rank_may_all_route_to_one() {
    // With a router of zeros, ties send every token to the first experts, which are rank 0's.
    let (mut draft, mut rng) = (Seeded::GraniteMoe.draft(), fastrand::Rng::with_seed(5));
    draft.config["num_experts_per_tok"] = 2.into();
    for (_, router) in draft.tensors.iter_mut().filter(|(name, _)| name.contains("router")) {
        router.bytes.fill(0);
    }
    let mut full = || {
        let first = Sequence::new(0, 0..8).score(&random_text(&mut rng, 101), 100);
        let mut second = Sequence::new(1, 8..16).score(&random_text(&mut rng, 61), 60);
        second.reads.drain(..40);
        assert_eq!(first.tokens() + second.tokens(), LIMITS.step_tokens);
        vec![first, second]
    };
    let (batches, mut alone) = ([(); 4].map(|()| full()), engine(&draft, 1));
    let expected = batches.clone().map(|chunks| run(&mut *alone, chunks));
    for ranks in 2..=4 {
        let picks = Ranks::new(&draft, ranks as u32, Data).step(&batches[..ranks]);
        assert_eq!(picks, expected[..ranks]);
    }
}

#[test]
fn tensor_parallel_ranks_agree_to_the_bit_and_stay_close_to_one_rank() {
    let text = random_text(&mut fastrand::Rng::with_seed(6), 40);
    for (model, most) in Seeded::ALL.into_iter().zip([3, 4, 4, 3, 3, 4, 4, 4, 3, 4, 4, 2]) {
        let draft = model.draft();
        let expected = score_alone(&draft, &text);
        for ranks in 2..=most {
            let (mut group, mut picks) = (Ranks::new(&draft, ranks, Tensor), Vec::new());
            let mut sequence = Sequence::new(0, 0..8);
            for count in [30, 1, 0, 8] {
                let chunks = Vec::from_iter((count > 0).then(|| sequence.score(&text, count)));
                let mut answers = group.step(&vec![chunks; ranks as usize]);
                answers.dedup();
                assert_eq!(answers.len(), 1, "{model:?}'s {ranks} ranks differ");
                picks.extend(answers.remove(0));
            }
            assert_eq!(picks.len(), expected.len());
            for (got, alone) in picks.iter().zip(&expected) {
                let error = (got.logprob.unwrap() - alone.logprob.unwrap()).abs();
                assert!(error < 5e-5, "{model:?} on {ranks} ranks is off by {error}");
            }
        }
    }
}

#[test]
fn fused_and_separate_experts_give_the_same_bits_under_every_split() {
    let separate = Seeded::Qwen3Moe.draft();
    let (mut fused, module) = (separate.clone(), "model.layers.1.mlp.experts");
    for (name, parts, shape) in
        [("gate_up", &["gate", "up"][..], [7, 128, 128]), ("down", &["down"], [7, 128, 64])]
    {
        let names = (0..7).flat_map(|expert| {
            parts.iter().map(move |part| format!("{module}.{expert}.{part}_proj.weight"))
        });
        let all: Vec<_> = names.map(|name| fused.tensors.remove(&name).unwrap()).collect();
        let bytes = all.iter().flat_map(|tensor| tensor.bytes.clone()).collect();
        let tensor = DraftTensor { dtype: all[0].dtype, shape: shape.into(), bytes };
        fused.tensors.insert(format!("{module}.{name}_proj"), tensor);
    }
    let chunk =
        Sequence::new(0, 0..8).score(&random_text(&mut fastrand::Rng::with_seed(7), 31), 30);
    for (ranks, parallelism) in
        [(2, Data), (3, Data), (4, Data), (7, Data), (2, Tensor), (3, Tensor)]
    {
        let chunks = vec![vec![chunk.clone()]; ranks as usize];
        let picks = |draft| Ranks::new(draft, ranks, parallelism).step(&chunks);
        assert_eq!(picks(&fused), picks(&separate), "{ranks} ranks, {parallelism:?}");
    }
}

#[test]
fn f16_and_f32_files_give_the_bits_of_the_nearest_bf16_under_every_split() {
    fn saved<const N: usize>(draft: &Draft, dtype: FileDtype, to: fn(f32) -> [u8; N]) -> Draft {
        let mut draft = draft.clone();
        for tensor in draft.tensors.values_mut() {
            let values = tensor.bytes.as_chunks().0.iter().map(|&x| bf16::from_le_bytes(x).into());
            (tensor.dtype, tensor.bytes) = (dtype, values.flat_map(to).collect());
        }
        draft
    }
    let chunk =
        Sequence::new(0, 0..8).score(&random_text(&mut fastrand::Rng::with_seed(9), 21), 20);
    for model in [Seeded::GraniteMoe, Seeded::Qwen3Moe] {
        // Values too small for f16 are dropped from all three.
        let plain = saved(&model.draft(), FileDtype::BF16, |x| {
            bf16::from_f32(f16::from_f32(x).into()).to_le_bytes()
        });
        let half = saved(&plain, FileDtype::F16, |x| f16::from_f32(x).to_le_bytes());
        let mut single = saved(&plain, FileDtype::F32, |x| (x * 0.9999).to_le_bytes());
        // Norms are read as they are, and not rounded.
        single
            .tensors
            .extend(plain.tensors.clone().into_iter().filter(|(_, t)| t.shape.len() == 1));
        for (ranks, parallelism) in [(3, Data), (2, Tensor)] {
            let chunks = vec![vec![chunk.clone()]; ranks as usize];
            let picks = |draft| Ranks::new(draft, ranks, parallelism).step(&chunks);
            assert_eq!(picks(&half), picks(&plain), "{model:?} in f16, {parallelism:?}");
            assert_eq!(picks(&single), picks(&plain), "{model:?} in f32, {parallelism:?}");
        }
    }
}

#[test]
fn an_empty_rank_with_every_row_and_page_taken_serves_its_peer_and_keeps_its_cache() {
    let (draft, mut rng) = (Seeded::GraniteMoe.draft(), fastrand::Rng::with_seed(8));
    let mut group = Ranks::new(&draft, 2, Data);
    let checksums = |group: &mut Ranks| group.each(|_, engine| engine.cache_checksum().unwrap());
    for row in 0..LIMITS.rows {
        let text = random_text(&mut rng, 129);
        group.step(&[vec![], vec![Sequence::new(row, row * 8..row * 8 + 8).score(&text, 128)]]);
    }
    let (before, text) = (checksums(&mut group), random_text(&mut rng, 21));
    let picks = group.step(&[vec![Sequence::new(0, 0..8).score(&text, 20)], vec![]]);
    assert_eq!(picks, [score_alone(&draft, &text), vec![]]);
    let after = checksums(&mut group);
    assert_ne!(after[0], before[0]);
    assert_eq!(after[1], before[1]);
}

#[test]
fn a_group_warms_up_from_its_fullest_step_down() {
    let mut group = Ranks::new(&Seeded::Qwen3Moe.draft(), 2, Data);
    let shapes = group.0[0].warmup_shapes(&LIMITS);
    let tokens = shapes.iter().map(|shape| shape.sequences * shape.tokens);
    assert_eq!(tokens.collect::<Vec<_>>(), [160, 40, 1]);
    group.each(|_, engine| shapes.iter().for_each(|&shape| engine.warm_up(shape).unwrap()));
}
