//! What the engine accepts as a step.

use baton_model::seeded::{Seeded, VOCAB};
use baton_model::{Config, Error, Parallelism, Save, Shape, Snapshot, Snapshots, Steering};

use super::*;

fn read(offset: u32, pick: Pick) -> Read {
    Read { offset, pick, logprobs: None }
}

fn good() -> Chunk {
    Sequence::new(0, 0..2).chunk(Input::Tokens(vec![9; 20]), vec![read(19, GREEDY)])
}

fn refusal(engine: &mut dyn Engine, chunks: Vec<Chunk>) -> String {
    match engine.launch(&Step { chunks, group_tokens: 0, steered: false }) {
        Err(Error::Step(reason)) => reason,
        other => panic!("the step was not refused: {other:?}"),
    }
}

#[test]
fn a_step_outside_the_limits_is_refused_by_name_and_harms_nothing() {
    let outside = VOCAB as u32;
    let tokens = |ids| Chunk { input: Input::Tokens(ids), ..good() };
    let pages =
        |pages: &[u32]| Chunk { new_pages: pages.iter().map(|&p| Page(p)).collect(), ..good() };
    let saving = |tokens, to| {
        let save = Some(Save { tokens, to: Snapshot(to) });
        Chunk { snapshots: Snapshots { restore: None, save }, ..good() }
    };
    let reads = |reads| Chunk { reads, ..good() };
    let sample = |sampling| reads(vec![read(19, Pick::Sample(sampling))]);
    let cases = [
        (Chunk { row: Row(4), ..good() }, "only 4 rows"),
        (Chunk { cached: 109, ..good() }, "over the context of 128"),
        (Chunk { cached: u32::MAX, ..good() }, "over the context of 128"),
        (Chunk { input: Input::Sampled, ..good() }, "no token has been sampled"),
        (tokens(vec![]), "no tokens"),
        (tokens(vec![1; 161]), "161 tokens, over the limit of 160"),
        (tokens(vec![outside; 20]), "token 515 is outside"),
        (pages(&[0]), "need 2 pages, but 1"),
        (pages(&[0, 1, 2]), "3 pages for 20 tokens"),
        (pages(&[0, 32]), "page 32 is outside"),
        (reads(vec![read(0, GREEDY); 129]), "129 reads"),
        (reads(vec![read(20, GREEDY)]), "offset 20 of 20"),
        (reads(vec![read(3, GREEDY)]), "before the last"),
        (reads(vec![read(3, Pick::Given(outside))]), "token 515 is outside"),
        (reads(vec![read(3, Pick::Given(1)); 2]), "out of order"),
        (reads(vec![Read { logprobs: Some(21), ..read(19, GREEDY) }]), "21 logprobs"),
        (sample(Sampling { temperature: f32::NAN, ..Sampling::GREEDY }), "temperature NaN"),
        (sample(Sampling { top_p: 0.0, ..Sampling::GREEDY }), "top-p 0"),
        (sample(Sampling { min_p: 2.0, ..Sampling::GREEDY }), "min-p 2"),
        (saving(1, 2), "only 2 snapshots"),
        (saving(21, 0), "after 21 new tokens"),
    ];
    let draft = Seeded::Llama.draft();
    let mut used = engine(&draft, 1);
    for (chunk, cause) in cases {
        let reason = refusal(&mut *used, vec![chunk]);
        assert!(reason.contains(cause), "`{reason}` lacks `{cause}`");
    }
    assert!(refusal(&mut *used, vec![good(), good()]).contains("two chunks"));
    assert_eq!(run(&mut *used, vec![good()]), run(&mut *engine(&draft, 1), vec![good()]));
}

#[test]
fn steps_in_flight_are_counted() {
    let mut engine = engine(&Seeded::Llama.draft(), 1);
    assert!(matches!(engine.finish(), Err(Error::Step(_))));
    engine.launch(&Step { chunks: vec![good()], group_tokens: 0, steered: false }).unwrap();
    assert!(refusal(&mut *engine, vec![]).contains("in flight"));
    assert_eq!(engine.finish().unwrap().len(), 1);
}

#[test]
fn steps_with_no_tokens_or_no_reads_answer_nothing() {
    let (draft, text) = (Seeded::Qwen3Moe.draft(), [3, 1, 4, 1, 5, 9]);
    let (mut engine, mut sequence) = (engine(&draft, 2), Sequence::new(0, 0..1));
    assert_eq!(run(&mut *engine, vec![Chunk { reads: vec![], ..sequence.score(&text, 3) }]), []);
    assert_eq!(run(&mut *engine, vec![]), []);
    assert_eq!(run(&mut *engine, vec![sequence.score(&text, 2)]), score_alone(&draft, &text)[3..]);
}

#[test]
fn warming_up_leaves_nothing_for_a_step_to_lean_on() {
    let mut engine = engine(&Seeded::GraniteMoe.draft(), 2);
    engine.warm_up(Shape { sequences: 4, tokens: 40 }).unwrap();
    assert!(
        refusal(&mut *engine, vec![Chunk { new_pages: vec![], ..good() }]).contains("0 are listed")
    );
    assert!(matches!(engine.warm_up(Shape { sequences: 5, tokens: 1 }), Err(Error::Step(_))));
}

#[test]
fn loading_reports_progress_up_to_the_bytes_of_all_matrices() {
    let (dir, draft) = (tempfile::tempdir().unwrap(), Seeded::GraniteMoe.draft());
    draft.write(dir.path()).unwrap();
    let (checkpoint, mut reports) =
        (Checkpoint::open(dir.path(), Shard::ALONE).unwrap(), Vec::new());
    let cpu = Cpu::new(checkpoint.config(), 1).unwrap();
    baton_model::load(&checkpoint, cpu, &mut |done, total| reports.push((done, total))).unwrap();
    let matrices = draft.tensors.values().filter(|tensor| tensor.shape.len() > 1);
    let total = matrices.map(|tensor| tensor.bytes.len() as u64).sum();
    assert!(reports.is_sorted_by(|a, b| a.0 < b.0));
    assert_eq!((reports[0], reports[reports.len() - 1]), ((0, total), (total, total)));
}

#[test]
fn the_config_alone_foretells_the_bytes_that_each_rank_loads() {
    for model in Seeded::ALL {
        let dir = tempfile::tempdir().unwrap();
        model.write(dir.path()).unwrap();
        let bytes = |shard| baton_model::weight_bytes(dir.path(), shard).unwrap();
        let ranks = if model == Seeded::Qwen3NextFp8 { 2 } else { 3 };
        let group = |parallelism| Shard { rank: 0, ranks, parallelism }.group();
        let routed = Config::read(dir.path()).unwrap().routing.is_some();
        let data = group(Parallelism::Data).filter(|_| routed);
        for shard in group(Parallelism::Tensor).chain(data).chain([Shard::ALONE]) {
            let (checkpoint, mut loaded) = (Checkpoint::open(dir.path(), shard).unwrap(), 0);
            let cpu = Cpu::new(checkpoint.config(), 1).unwrap();
            baton_model::load(&checkpoint, cpu, &mut |done, _| loaded = done).unwrap();
            assert_eq!(loaded, bytes(shard), "{model:?}, {shard:?}");
            assert_eq!(loaded < bytes(Shard::ALONE), shard.ranks > 1);
        }
    }
}

#[test]
fn steering_bends_only_its_own_draw_and_leaves_log_probabilities_raw() {
    let mut engine = engine(&Seeded::Llama.draft(), 1);
    let draw = vec![Read { logprobs: Some(2), ..read(1, GREEDY) }];
    let chunks =
        [0, 1].map(|row| Sequence::new(row, [row]).chunk(Input::Tokens(vec![5, 6]), draw.clone()));
    let plain = run(&mut *engine, chunks.to_vec()).remove(0);

    let step = Step { chunks: chunks.into(), group_tokens: 0, steered: true };
    engine.launch(&step).unwrap();
    let ban = Steering {
        read: 1,
        offsets: vec![(plain.token, f32::NEG_INFINITY)],
        ..Steering::default()
    };
    for (bad, cause) in [
        (Steering { read: 2, ..ban.clone() }, "read 2"),
        (Steering { allowed: vec![1], ..ban.clone() }, "1 words"),
        (Steering { offsets: vec![(VOCAB as u32, 1.0)], ..ban.clone() }, "outside the vocabulary"),
    ] {
        assert!(engine.steer(&[bad]).unwrap_err().to_string().contains(cause));
    }
    assert!(engine.finish().unwrap_err().to_string().contains("not steered"));
    engine.steer(&[ban]).unwrap();
    let (token, logprob) = plain.top[1];
    let second = Picked { token, logprob: Some(logprob), ..plain.clone() };
    assert_eq!(engine.finish().unwrap(), [plain, second]);
    assert!(engine.steer(&[]).is_err());
}
