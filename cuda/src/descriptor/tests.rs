//! Random steps, cut into work and written out.

use baton_model::seeded::Seeded;
use baton_model::{Page, Row};

use super::*;

/// Whatever the mix of chunks, each pair of a query and a page of its keys is in one piece of
/// work, and the descriptor and the results fit what was planned.
#[test]
fn attention_is_cut_without_gap_or_overlap_and_within_the_plan() {
    let folder = tempfile::tempdir().unwrap();
    Seeded::Llama.write(folder.path()).unwrap();
    let limits = Limits {
        rows: 40,
        pages: 1,
        context: 20_000,
        step_tokens: 4000,
        step_reads: 40,
        snapshots: 0,
    };
    let (mut random, mut parted) = (fastrand::Rng::with_seed(7), 0);
    for (heads, kv_heads) in [(32, 4), (9, 3), (7, 1), (8, 8)].into_iter().cycle().take(200) {
        let config = Config { heads, kv_heads, ..Config::read(folder.path()).unwrap() };
        let rows = random.u32(1..=limits.rows);
        let chunks = (0..rows).map(|row| {
            let tokens = if random.bool() { 1 } else { random.u32(1..=limits.step_tokens / rows) };
            let cached = random.u32(..16_000);
            let new_pages = vec![Page(0); (cached + tokens).div_ceil(PAGE_TOKENS) as usize];
            Chunk {
                row: Row(row),
                cached,
                input: Input::Tokens(vec![0; tokens as usize]),
                new_pages,
                reads: vec![],
                snapshots: Default::default(),
            }
        });
        let mut descriptor = Descriptor::new(&config, 132);
        let sizes = descriptor.describe(&Step {
            chunks: chunks.collect(),
            group_tokens: 0,
            steered: false,
        });
        descriptor.write(&mut vec![0; descriptor.max_bytes(&limits)], 0, 0);
        assert!(sizes.splits <= descriptor.max_splits(rows as usize));
        assert!(sizes.results <= descriptor.max_results(rows as usize));

        let (mut pages, mut pieces) = (vec![0; sizes.tokens], vec![0; sizes.tokens]);
        for split in &descriptor.splits {
            pages[split.token as usize] += split.pages;
            pieces[split.token as usize] += 1;
        }
        for tile in &descriptor.tiles {
            tile.tokens(descriptor.group).for_each(|token| pieces[token] += 1);
            parted += tile.part;
        }
        for (index, token) in descriptor.tokens.iter().enumerate() {
            assert_eq!(pieces[index], token.splits.max(1));
            assert_eq!(pages[index], u32::from(token.alone) * (token.position / PAGE_TOKENS + 1));
        }
    }
    assert!(parted > 0, "no tile was ever cut");
}
