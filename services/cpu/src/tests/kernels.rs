//! The kernels against plain arithmetic, at awkward sizes, on every instruction set at hand.

use baton_model::seeded::{Seeded, vector, weight};
use baton_model::{Config, Dtype, PageStore, Routing, SCALE_BLOCK, Span, Weight};
use half::bf16;
use pulp::Arch;
use rayon::prelude::*;

use super::*;
use crate::cache::{Head, cache};
use crate::kernels::attend::{Attend, MAX_QUERIES, Query};
use crate::product::{Inputs, Products};
use crate::routes::Routes;

fn instruction_sets() -> Vec<Arch> {
    let mut all = vec![Arch::Scalar, Arch::new()];
    #[cfg(target_arch = "x86_64")]
    all.extend(pulp::x86::V3::try_new().map(Arch::V3));
    all
}

fn centred(name: &str, len: usize) -> Vec<f32> {
    vector(name, len, 5.0).iter().map(|x| x - 5.0).collect()
}

fn element(weight: &Weight, row: usize, col: usize) -> f32 {
    let (bytes, cols) = (&weight.values.bytes, weight.values.cols);
    if weight.values.dtype == Dtype::Bf16 {
        return bf16::from_le_bytes(bytes.as_chunks().0[row * cols + col]).to_f32();
    }
    let code = bytes[row * cols + col];
    let (exponent, fraction) = (i32::from(code >> 3 & 15), f32::from(code & 7) / 8.0);
    let magnitude = (fraction + f32::from(exponent > 0)) * 2f32.powi(exponent.max(1) - 7);
    let block = row / SCALE_BLOCK * cols.div_ceil(SCALE_BLOCK) + col / SCALE_BLOCK;
    weight.scales[block] * if code < 128 { magnitude } else { -magnitude }
}

fn multiply(arch: Arch, weight: &Weight, rows: &[Vec<f32>]) -> Vec<Vec<f32>> {
    let (mut inputs, mut products) = (Inputs::default(), Products::default());
    inputs.arch = arch;
    inputs.fill(rows.len(), weight, |index, row| row.copy_from_slice(&rows[index]));
    let picked: Vec<u32> = (0..rows.len() as u32).collect();
    products.multiply(&inputs, [(weight, &*picked)].into_iter());
    (0..rows.len()).map(|index| products.pieces(0, index).flatten().copied().collect()).collect()
}

#[test]
fn products_are_right_at_edge_sizes_and_from_unaligned_bytes() {
    let shapes = [(1, 1, 1), (3, 31, 2), (63, 64, 3), (65, 33, 4), (16, 576, 5), (130, 257, 13)];
    for (arch, dtype) in
        instruction_sets().into_iter().flat_map(|a| [(a, Dtype::Bf16), (a, Dtype::Fp8)])
    {
        for (rows, cols, tokens) in shapes {
            let mut weight = weight("product", dtype, rows, cols, 1.0);
            weight.values.bytes = [&[0][..], &weight.values.bytes].concat().into();
            weight.values.bytes = weight.values.bytes.slice(1..);
            let inputs: Vec<_> =
                (0..tokens).map(|token| centred(&token.to_string(), cols)).collect();
            for (input, got) in inputs.iter().zip(multiply(arch, &weight, &inputs)) {
                assert_eq!(got, multiply(arch, &weight, std::slice::from_ref(input))[0]);
                assert_eq!(got.len(), rows);
                for (row, got) in got.into_iter().enumerate() {
                    let plain: f32 = (0..cols).map(|c| element(&weight, row, c) * input[c]).sum();
                    assert!((got - plain).abs() < 1e-5, "{arch:?} {dtype:?} {rows}x{cols}");
                }
            }
        }
    }
}

#[test]
fn every_finite_fp8_code_is_widened_exactly() {
    let mut weight = weight("codes", Dtype::Fp8, 254, 1, 1.0);
    weight.values.bytes = (0..=u8::MAX).filter(|code| code & 127 != 127).collect();
    let exact: Vec<f32> = (0..254).map(|row| element(&weight, row, 0)).collect();
    for arch in instruction_sets() {
        assert_eq!(multiply(arch, &weight, &[vec![1.0]])[0], exact);
    }
}

fn plain_attention(query: &[f32], keys: &[Vec<f32>], values: &[Vec<f32>], scale: f32) -> Vec<f32> {
    let dot = |key: &Vec<f32>| query.iter().zip(key).map(|(q, k)| q * k).sum::<f32>();
    let weights: Vec<f32> = keys.iter().map(|key| (dot(key) * scale).exp()).collect();
    let channel = |c: usize| weights.iter().zip(values).map(|(w, value)| w * value[c]).sum::<f32>();
    (0..query.len()).map(|c| channel(c) / weights.iter().sum::<f32>()).collect()
}

#[test]
fn attention_is_right_for_any_head_size_length_and_count_of_queries() {
    let dir = tempfile::tempdir().unwrap();
    Seeded::Llama.write(dir.path()).unwrap();
    let (pages, scale) = ([5, 0, 3, 1, 4].map(Page), 0.2);
    for (head_dim, length) in [(2, 6), (64, 16), (80, 17), (100, 63), (128, 67)] {
        let config = Config { head_dim, ..Config::read(dir.path()).unwrap() };
        let cache = cache(&config, 6).unwrap();
        let mut layer = cache.layer(0);
        let head = &mut Head::new(layer.heads().collect::<Vec<_>>().remove(0), &config);
        let rows = |kind| (0..length).map(|at| centred(&format!("{kind}{at}"), head_dim)).collect();
        let [channels, keys, values]: [Vec<_>; 3] = ["q", "k", "v"].map(rows);
        for at in 0..length {
            head.write(pages[at / PAGE_TOKENS], at % PAGE_TOKENS, &keys[at], &values[at]);
        }
        for arch in instruction_sets() {
            for count in 1..=MAX_QUERIES {
                let query = |at: usize| Query { channels: &channels[at], visible: at + 1 };
                let queries: &Vec<_> = &(length - count..length).map(query).collect();
                let (scratch, out) = (&mut Vec::new(), &mut vec![0.0; count * head.width]);
                arch.dispatch(Attend { head, pages: &pages, queries, scale, scratch, out });
                for (query, got) in queries.iter().zip(out.chunks(head.width)) {
                    let plain =
                        plain_attention(query.channels, &keys[..query.visible], &values, scale);
                    let close = plain.iter().zip(got).all(|(a, b)| (a - b).abs() < 1e-5);
                    assert!(close, "{arch:?}: {count} queries of {head_dim} over {length}");
                }
            }
        }
    }
}

#[test]
fn routing_breaks_ties_downwards_and_gives_nan_distinct_experts() {
    let rows = [[0.0, 2.0, 1.0, 2.0, 1.0], [f32::NAN; 5]];
    let mut routes = Routes::default();
    let routing = Routing { experts: 5, top_k: 3, inner: 0, normalize: true };
    routes.choose(routing, None, 2, |token, row| row.copy_from_slice(&rows[token]));
    let mut experts: Vec<usize> = routes.slots.iter().map(|slot| slot.expert).collect();
    experts[3..].sort_unstable();
    assert_eq!(experts, [1, 3, 2, 0, 1, 2]);
}

#[test]
fn a_cache_gives_back_the_heads_that_it_took_and_refuses_what_it_lacks() {
    let dir = tempfile::tempdir().unwrap();
    Seeded::GraniteMoe.write(dir.path()).unwrap();
    let config = Config { first_kv_head: 2, layers: 1, ..Config::read(dir.path()).unwrap() };
    let cache = cache(&config, 4).unwrap();
    let size = cache.layout().head_bytes;
    let blocks: Vec<_> = (1..=4).flat_map(|block| vec![block; size]).collect();
    cache.write(Span { pages: &[Page(3), Page(1)], heads: 2..4 }, &blocks).unwrap();

    let mut block = vec![0; size];
    cache.read(Span { pages: &[Page(1)], heads: 2..3 }, &mut block).unwrap();
    assert!(block.iter().all(|&byte| byte == 3));
    for (page, heads) in [(4, 2..3), (0, 1..2), (0, 4..5), (0, 2..4)] {
        assert!(cache.read(Span { pages: &[Page(page)], heads }, &mut block).is_err());
    }
}
