//! NaN beside real rows, offsets past 32 bits, launches that must be refused, and moved pages.

use baton_model::{Backend, Error, Page, Pick, Read, Routing, Span};

use crate::blocks::{ALL, DEEPSEEK, FP8, distance};
use crate::layer::{Block, Shapes};
use crate::rig::{Slice, rigs};

#[test]
#[ignore = "needs a Hopper GPU"]
fn a_row_of_nan_does_not_reach_its_neighbours() {
    for shapes in ALL.into_iter().chain([DEEPSEEK]) {
        let (_, mut gpu) = rigs(&shapes);
        for (block, count) in [Block::Attention, Block::Dense, Block::Experts]
            .into_iter()
            .flat_map(|block| [(block, 5), (block, 40)])
        {
            let mut slices: Vec<_> = (0..count).map(|row| Slice::new(row, 0..1)).collect();
            let clean = gpu.residual(block, &slices);
            slices[0].poisoned = true;
            let beside = gpu.residual(block, &slices);
            assert!(beside[0].is_nan());
            // Few tokens sum their experts in an order that depends on all that the step picked.
            let tolerance = if matches!(block, Block::Experts) && count <= 8 { 1e-3 } else { 0.0 };
            let error = distance(&clean[shapes.hidden..], &beside[shapes.hidden..]);
            assert!(error <= tolerance, "{error} in {block:?} of {count} tokens, {shapes:?}");
        }
    }
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn the_last_row_is_right_when_experts_give_more_than_2_to_the_31_elements() {
    let routing = Routing { experts: 9, top_k: 8, ..FP8.routing };
    let shapes = Shapes { hidden: 4352, inner: 128, step_tokens: 65_536, routing, ..FP8 };
    let (mut cpu, mut gpu) = rigs(&shapes);
    let got = gpu
        .residual(Block::Experts, &(0..16).map(|row| Slice::new(row, 0..4096)).collect::<Vec<_>>());
    let last = [Slice::new(15, 0..4096)];
    let [before, want] = [Block::Embed, Block::Experts].map(|block| cpu.residual(block, &last));
    let [got, before, want] =
        [&got, &before, &want].map(|rows| &rows[rows.len() - shapes.hidden..]);
    assert!(distance(got, want) < 0.045 * distance(before, want));
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn a_launch_whose_tensors_disagree_is_refused_and_the_next_runs() {
    let (_, mut gpu) = rigs(&Shapes { step_tokens: 256, ..FP8 });
    let fits = [Slice::new(0, 0..256)];
    let before = gpu.residual(Block::Experts, &fits);
    for (block, slices) in [(Block::Mismatched, &fits), (Block::Experts, &[Slice::new(0, 0..257)])]
    {
        assert!(matches!(gpu.try_launch(block, slices), Err(Error::Step(_))));
        assert_eq!(gpu.residual(Block::Experts, &fits), before);
    }
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn a_sequence_goes_on_from_pages_that_were_copied_head_by_head() {
    for fp8_cache in [false, true] {
        let shapes = Shapes { fp8_cache, ..FP8 };
        let [(_, mut from), (_, mut to)] = [(); 2].map(|()| rigs(&shapes));
        let (prompt, next) = ([Slice::new(3, 0..3900)], [Slice::new(3, 3900..3901)]);
        from.residual(Block::Attention, &prompt);
        // This lists the row's pages and leaves them NaN.
        to.residual(Block::Embed, &prompt);

        let [source, target] = [&mut from, &mut to].map(|rig| rig.device.page_store().unwrap());
        let pages: Vec<_> = (0..61).map(|index| from.page(3, index)).collect();
        let mut bytes = vec![0; pages.len() * source.layout().head_bytes];
        for head in source.layout().heads.clone() {
            source.read(Span { pages: &pages, heads: head..head + 1 }, &mut bytes).unwrap();
            target.write(Span { pages: &pages, heads: head..head + 1 }, &bytes).unwrap();
        }
        assert_eq!(to.residual(Block::Attention, &next), from.residual(Block::Attention, &next));

        let one = &mut bytes[..source.layout().head_bytes];
        assert!(source.read(Span { pages: &[Page(u32::MAX)], heads: 0..1 }, one).is_err());
        assert!(source.read(Span { pages: &pages[..1], heads: 2..3 }, one).is_err());
    }
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn experts_are_counted_as_on_the_cpu_without_padding() {
    let (mut cpu, mut gpu) = rigs(&Shapes { hidden: 128, ..DEEPSEEK });
    for count in [1, 3, 33] {
        let mut slices: Vec<_> = (0..count).map(|row| Slice::new(row, 0..1)).collect();
        cpu.residual(Block::Experts, &slices);
        // A read makes it a graph, which is planned for a round number of tokens.
        slices[0].reads.push(Read { offset: 0, pick: Pick::Given(0), logprobs: None });
        gpu.launch(Block::Experts, &slices);
        gpu.finish();
    }
    let [want, got] = [cpu.device.expert_load(), gpu.device.expert_load()];
    assert_eq!(got.unwrap().read().unwrap(), want.unwrap().read().unwrap());
}
