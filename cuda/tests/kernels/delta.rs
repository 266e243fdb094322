//! Gated DeltaNet. A step's outputs show whether the steps before left the right state.

use baton_model::seeded::{vector, weight};
use baton_model::{
    Backend, DeltaWeights, Dtype, Page, Pick, Read, Recurrent, Result, Save, Snapshot, Span,
};

use crate::blocks::{FP8, compare, continuing};
use crate::layer::{Block, Shapes};
use crate::rig::{Slice, rigs};

const HEADS: Recurrent = Recurrent {
    layers: 2,
    key_heads: 2,
    first_key_head: 0,
    value_heads: 4,
    key_dim: 128,
    value_dim: 128,
    taps: 4,
};
/// Two value heads to a key head, as in Qwen3-Next.
const NEXT: Shapes = Shapes { recurrent: Some(HEADS), ..FP8 };
/// More value heads to a key head than a warpgroup has warps, and a stream of over one round.
const ODD: Shapes = Shapes {
    dtype: Dtype::Bf16,
    hidden: 2112,
    inner: 64,
    recurrent: Some(Recurrent { key_heads: 1, value_heads: 5, ..HEADS }),
    ..FP8
};

/// A layer's weights, and its output projection.
pub type Delta<B> =
    (DeltaWeights<<B as Backend>::Vector, <B as Backend>::Matrix>, <B as Backend>::Matrix);

/// Its heads' memories run from thousands of tokens to less than one.
pub fn layer<B: Backend>(shapes: &Shapes, shape: Recurrent, device: &mut B) -> Result<Delta<B>> {
    let (Shapes { dtype, hidden, .. }, heads) = (*shapes, shape.value_heads);
    let taps = vector("taps", (2 * shape.key_heads + heads) * 128 * 4, 1.0);
    // A strong last tap keeps a first token's q · k from zero, where rounding would decide its sign.
    let taps = taps.iter().zip([0.0, 0.0, 0.0, 4.0].iter().cycle());
    let taps: Vec<_> = taps.map(|(draw, mean)| mean + 5.0 * (draw - 1.0)).collect();
    let rows = shape.key_heads * shape.group_width();
    let weights = DeltaWeights {
        projection: device.matrix(&[weight("qkvz", dtype, rows, hidden, 0.8)])?,
        gates: device.matrix(&[weight("ba", Dtype::Bf16, 2 * heads, hidden, 1.0)])?,
        convolution: device.vector(&taps)?,
        decay: device.vector(&[-0.001, -30.0, -0.02, -0.3, -0.005][..heads])?,
        bias: device.vector(&vector("bias", heads, -1.0))?,
        norm: device.vector(&vector("norm", 128, 1.0))?,
    };
    Ok((weights, device.matrix(&[weight("out", dtype, hidden, heads * 128, 1.0)])?))
}

fn decodes(count: u32) -> Vec<(u32, u32)> {
    (0..count).map(|row| (row, 1)).collect()
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn recurrent_layers_match_the_cpu_in_chunks_lone_tokens_and_both() {
    let lengths = [1, 2, 3, 4, 31, 33, 63, 64, 65, 128, 129, 300];
    let first = [
        vec![],
        decodes(1),
        vec![(0, 2), (15, 1), (14, 3)],
        (0..).zip(lengths).collect(),
        (0..).zip(lengths.into_iter().rev()).collect(),
        vec![(13, 2100)],
        // More chunks than a launch takes.
        (0..100).map(|row| (row, 1 + row % 4)).collect(),
    ];
    let steps = first.into_iter().chain([2, 3, 8, 9, 129, 257, 16].map(decodes));
    compare(Block::Recurrent, &[NEXT, ODD], &continuing(steps));
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn a_snapshot_holds_the_state_after_any_token_of_a_chunk() {
    // Where a chunk starts, its length, and the tokens that its snapshot covers.
    let cases =
        [(0, 1, 1), (5, 1, 1), (5, 2, 1), (0, 70, 2), (5, 200, 59), (0, 130, 64), (5, 65, 65)];
    let each = |slice: &dyn Fn(u32, (u32, u32, u32)) -> Slice| -> Vec<_> {
        (0..).zip(cases).map(|(row, case)| slice(row, case)).collect()
    };
    let saves = each(&|row, (start, length, tokens)| {
        let mut slice = Slice::new(row, start..start + length);
        slice.snapshots.save = Some(Save { tokens, to: Snapshot(row) });
        slice
    });
    let restores = |length| {
        each(&|row, (start, _, tokens)| {
            let mut slice = Slice::new(row, start + tokens..start + tokens + length);
            slice.snapshots.restore = Some(Snapshot(row));
            slice
        })
    };
    let goes_on = each(&|row, (start, length, _)| Slice::new(row, start + length..300));
    let steps = [each(&|row, _| Slice::new(row, 0..5)), saves, goes_on, restores(1), restores(9)];
    compare(Block::Recurrent, &[NEXT, ODD], &steps);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn the_padding_of_a_graph_writes_no_state() {
    let (_, mut gpu) = rigs(&NEXT);
    let read = Read { offset: 0, pick: Pick::Given(0), logprobs: None };
    let lone =
        |row, position| Slice { reads: vec![read], ..Slice::new(row, position..position + 1) };
    let store = gpu.device.state_store().unwrap();
    let last_row = || {
        let mut bytes = vec![0; HEADS.value_heads * store.layout().head_bytes];
        store.read(Span { pages: &[Page(3)], heads: 0..HEADS.value_heads }, &mut bytes).unwrap();
        bytes
    };
    gpu.residual(Block::Recurrent, &[0, 1, 2, 3].map(|row| lone(row, 0)));
    let before = last_row();
    gpu.residual(Block::Recurrent, &[0, 1, 2].map(|row| lone(row, 1)));
    assert!(last_row() == before);
    gpu.residual(Block::Recurrent, &[lone(3, 1)]);
    assert!(last_row() != before);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn a_sequence_goes_on_from_a_state_that_was_copied_head_by_head() {
    let [mut from, mut to] = [(); 2].map(|()| rigs(&NEXT).1);
    from.residual(Block::Recurrent, &[Slice::new(2, 0..70)]);
    // This lists the row's pages and leaves its state NaN.
    to.residual(Block::Embed, &[Slice::new(2, 0..70)]);
    let [source, target] = [&mut from, &mut to].map(|rig| rig.device.state_store().unwrap());
    for heads in [0..2, 2..4] {
        let mut bytes = vec![0; 2 * source.layout().head_bytes];
        source.read(Span { pages: &[Page(2)], heads: heads.clone() }, &mut bytes).unwrap();
        target.write(Span { pages: &[Page(2)], heads }, &bytes).unwrap();
    }
    let next = [Slice::new(2, 70..75)];
    assert_eq!(to.residual(Block::Recurrent, &next), from.residual(Block::Recurrent, &next));
}
