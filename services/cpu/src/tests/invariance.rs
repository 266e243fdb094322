//! A sequence's results are the same to the bit however it is run.

use baton_model::seeded::Seeded;

use super::*;

#[test]
fn results_do_not_depend_on_batch_chunking_pages_or_threads() {
    let mut rng = fastrand::Rng::with_seed(1);
    for (model, threads) in Seeded::ALL.into_iter().zip([2, 3, 4].into_iter().cycle()) {
        let draft = model.draft();
        let texts = [100, 66, 18, 2].map(|len| random_text(&mut rng, len));
        let mut pages: Vec<u32> = (0..LIMITS.pages).collect();
        rng.shuffle(&mut pages);
        let mut sequences = [0, 1, 2, 3].map(|row| Sequence::new(row, pages.drain(..8)));
        let mut results: [Vec<Picked>; 4] = Default::default();
        let mut engine = engine(&draft, threads);

        while (0..4).any(|row| results[row].len() + 1 < texts[row].len()) {
            let mut chunks = Vec::new();
            for (sequence, text) in sequences.iter_mut().zip(&texts) {
                let left = text.len() - 1 - sequence.cached as usize;
                let count = rng.choice([0, 1, 1, 2, 5, 7, 16, 23]).unwrap().min(left);
                chunks.extend((count > 0).then(|| sequence.score(text, count)));
            }
            rng.shuffle(&mut chunks);
            let mut picks = run(&mut *engine, chunks.clone()).into_iter();
            for chunk in chunks {
                results[chunk.row.0 as usize].extend(picks.by_ref().take(chunk.reads.len()));
            }
        }
        for (text, picks) in texts.iter().zip(results) {
            assert_eq!(picks, score_alone(&draft, text), "{model:?}");
        }
    }
}

#[test]
fn a_shared_prefix_gives_the_results_of_computing_it_again() {
    let (draft, text) =
        (Seeded::GraniteMoe.draft(), random_text(&mut fastrand::Rng::with_seed(2), 50));
    let mut engine = engine(&draft, 2);
    let whole = run(&mut *engine, vec![Sequence::new(0, [4, 2, 9, 1]).score(&text, 49)]);

    let mut follower = Sequence { cached: 32, ..Sequence::new(1, [4, 2, 7, 8]) };
    let chunk = Chunk { new_pages: follower.pages.clone(), ..follower.score(&text, 17) };
    assert_eq!(run(&mut *engine, vec![chunk]), whole[32..]);
}

#[test]
fn nan_in_free_pages_and_in_a_neighbour_changes_nothing() {
    let mut draft = Seeded::Qwen3MoeFp8.draft();
    let embedding = draft.tensors.get_mut("model.embed_tokens.weight").unwrap();
    embedding.bytes[..2].fill(0xff);
    let (poison, text) = ([0; 129], random_text(&mut fastrand::Rng::with_seed(3), 40));
    let mut engine = engine(&draft, 2);
    let poisoned = run(&mut *engine, vec![Sequence::new(0, 0..8).score(&poison, 128)]);
    assert!(poisoned.iter().all(|picked| picked.logprob.unwrap().is_nan()));

    let (mut sequence, mut neighbour) = (Sequence::new(0, 0..8), Sequence::new(1, 8..16));
    let mut picks = Vec::new();
    for count in [1, 3, 13, 1, 21] {
        let chunks = vec![neighbour.score(&poison, 2), sequence.score(&text, count)];
        picks.extend(run(&mut *engine, chunks).split_off(2));
    }
    assert_eq!(picks, score_alone(&draft, &text));
}
