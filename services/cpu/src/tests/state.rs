//! Recurrent state: where a chunk starts, what it saves, and what a transfer carries.

use baton_model::Parallelism::{Data, Tensor};
use baton_model::seeded::Seeded;
use baton_model::{PageStore, Save, Snapshot, Snapshots, Span};

use super::ranks::Ranks;
use super::*;

fn text(len: usize) -> Vec<u32> {
    random_text(&mut fastrand::Rng::with_seed(10), len)
}

fn fill_with_nan(store: &dyn PageStore, pages: u32) {
    let (pages, heads) = (Vec::from_iter((0..pages).map(Page)), store.layout().heads.clone());
    let bytes = vec![0xff; pages.len() * heads.len() * store.layout().head_bytes];
    store.write(Span { pages: &pages, heads }, &bytes).unwrap();
}

#[test]
fn every_size_of_chunk_gives_the_same_bits_from_memory_that_held_nan() {
    for model in [Seeded::Qwen3Next, Seeded::DeepSeekV3] {
        let (draft, text) = (model.draft(), text(36));
        let (expected, mut engine) = (score_alone(&draft, &text), engine(&draft, 2));
        for size in 1..text.len() {
            fill_with_nan(&*engine.page_store().unwrap(), LIMITS.pages);
            if model == Seeded::Qwen3Next {
                fill_with_nan(&*engine.state_store().unwrap(), LIMITS.rows + LIMITS.snapshots);
            }
            let mut sequence = Sequence::new(3, 0..8);
            let chunks = text[1..].chunks(size).map(|part| sequence.score(&text, part.len()));
            let picks: Vec<_> = chunks.flat_map(|chunk| run(&mut *engine, vec![chunk])).collect();
            assert_eq!(picks, expected, "{model:?} in chunks of {size}");
        }
    }
}

#[test]
fn a_snapshot_holds_the_state_at_its_own_position_anywhere_in_a_chunk() {
    let (draft, text) = (Seeded::Qwen3Next.draft(), text(40));
    let (expected, mut engine) = (score_alone(&draft, &text), engine(&draft, 2));
    for (before, length) in [(0, 16), (0, 30), (10, 9), (15, 1), (15, 20)] {
        let mut first = Sequence::new(0, 0..8);
        if before > 0 {
            run(&mut *engine, vec![first.score(&text, before)]);
        }
        let to = Snapshot(length as u32 % 2);
        let snapshots =
            Snapshots { restore: None, save: Some(Save { tokens: 16 - before as u32, to }) };
        run(&mut *engine, vec![Chunk { snapshots, ..first.score(&text, length) }]);

        let follow = |row: u32, count| {
            let mut follower =
                Sequence { cached: 16, ..Sequence::new(row, [0, 8 + row, 16 + row]) };
            let new_pages = follower.pages[..(16 + count as usize).div_ceil(PAGE_TOKENS)].to_vec();
            let snapshots = Snapshots { restore: Some(to), save: None };
            Chunk { new_pages, snapshots, ..follower.score(&text, count as usize) }
        };
        let picks = run(&mut *engine, vec![follow(1, 23u32), follow(2, 1)]);
        assert_eq!(picks, [&expected[16..], &expected[16..17]].concat(), "{before} and {length}");
    }
}

#[test]
fn a_state_goes_on_from_any_tensor_parallel_split_on_one_rank() {
    let (draft, text) = (Seeded::Qwen3Next.draft(), text(30));
    let expected = score_alone(&draft, &text);
    for ranks in 2..=4 {
        let (mut group, mut alone) = (Ranks::new(&draft, ranks, Tensor), engine(&draft, 1));
        group.step(&vec![vec![Sequence::new(1, 1..3).score(&text, 15)]; ranks as usize]);
        for rank in &mut group.0 {
            let states = [rank.state_store(), alone.state_store()];
            for [from, to] in [states, [rank.page_store(), alone.page_store()]] {
                let (from, to) = (from.unwrap(), to.unwrap());
                let span = |pages| Span { pages, heads: from.layout().heads.clone() };
                let mut bytes = vec![0; from.layout().heads.len() * from.layout().head_bytes];
                from.read(span(&[Page(1)]), &mut bytes).unwrap();
                to.write(span(&[Page(2)]), &bytes).unwrap();
            }
        }
        let mut sequel = Sequence { cached: 15, ..Sequence::new(2, 2..4) };
        let chunk = Chunk { new_pages: sequel.pages.clone(), ..sequel.score(&text, 14) };
        for (got, want) in run(&mut *alone, vec![chunk]).iter().zip(&expected[15..]) {
            assert!((got.logprob.unwrap() - want.logprob.unwrap()).abs() < 5e-5, "{ranks} ranks");
        }
    }
}

#[test]
fn an_idle_rank_keeps_its_states_and_counts_only_the_tokens_that_it_routes() {
    let mut group = Ranks::new(&Seeded::Qwen3Next.draft(), 2, Data);
    let chunk = |count| vec![Sequence::new(0, 0..8).score(&text(9), count)];
    group.step(&[chunk(8), chunk(5)]);
    let before = group.0[1].cache_checksum().unwrap();
    group.step(&[chunk(2), vec![]]);
    assert_eq!(group.0[1].cache_checksum().unwrap(), before);
    fill_with_nan(&*group.0[1].state_store().unwrap(), 1);
    assert_ne!(group.0[1].cache_checksum().unwrap(), before);

    let routed = group.each(|_, engine| engine.expert_load().unwrap().read().unwrap());
    let sums = |layers: &Vec<Vec<u32>>| layers.iter().map(|layer| layer.iter().sum()).collect();
    assert_eq!(routed.iter().map(sums).collect::<Vec<Vec<u32>>>(), [[3 * 10; 3], [3 * 5; 3]]);
}
