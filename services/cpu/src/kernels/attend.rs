//! Attention for a few queries that share a KV head and a sequence.
//!
//! A score is summed in channel order and an output in position order, each in its own lane. A
//! query gives weight zero to the later positions that its neighbours see, which changes no bit,
//! and lanes beyond the last position are never used, so they may hold anything.

use baton_model::Page;
use pulp::{Simd, WithSimd};

use super::{math, prefetch};
use crate::buffer::LINE;
use crate::cache::{Head, PAGE_TOKENS};

/// The most queries in one [`Attend`].
pub const MAX_QUERIES: usize = 6;
/// Vectors summed side by side for each query.
const VECTORS: usize = 4;

#[derive(Clone, Copy, Default)]
pub struct Query<'a> {
    pub channels: &'a [f32],
    /// Positions that it sees.
    pub visible: usize,
}

pub struct Attend<'a> {
    pub head: &'a Head<'a>,
    pub pages: &'a [Page],
    /// In order of position.
    pub queries: &'a [Query<'a>],
    pub scale: f32,
    pub scratch: &'a mut Vec<f32>,
    /// `head.width` floats for each query.
    pub out: &'a mut [f32],
}

/// Floats of scratch that each query needs.
pub fn score_stride(visible: usize) -> usize {
    visible.next_multiple_of(VECTORS * LINE)
}

impl WithSimd for Attend<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        match self.queries.len() {
            5.. if S::REGISTER_COUNT >= 32 => self.run::<S, MAX_QUERIES>(simd, 0),
            3.. if S::REGISTER_COUNT >= 32 => self.run::<S, 4>(simd, 0),
            count => {
                for first in (0..count).step_by(2) {
                    self.run::<S, 2>(simd, first);
                }
            }
        }
    }
}

impl Attend<'_> {
    /// Answers `N` queries from `first`. If there are fewer, the last stands in for the rest.
    #[inline(always)]
    fn run<S: Simd, const N: usize>(&mut self, simd: S, first: usize) {
        let (lanes, width, count) =
            (S::F32_LANES, self.head.width, N.min(self.queries.len() - first));
        let queries: [Query; N] = std::array::from_fn(|n| self.queries[first + n.min(count - 1)]);
        let visible = queries[N - 1].visible;
        let (stride, last_page) = (score_stride(visible), (visible - 1) / PAGE_TOKENS);
        self.scratch.resize(N * stride, 0.0);

        for start in (0..visible).step_by(VECTORS * lanes) {
            let mut keys: [&[f32]; VECTORS] = [&[]; VECTORS];
            let mut ahead = [std::ptr::null(); VECTORS];
            for vector in 0..VECTORS {
                let position = start + vector * lanes;
                let page = self.pages[last_page.min(position / PAGE_TOKENS)];
                keys[vector] = &self.head.keys(page)[position % PAGE_TOKENS..];
                ahead[vector] = self.head.values(page).as_ptr();
            }
            let mut sums = [[simd.splat_f32s(0.0); VECTORS]; N];
            let channels = queries.map(|query| query.channels);
            accumulate(simd, &mut sums, channels, keys, PAGE_TOKENS, ahead);
            for (n, sums) in sums.iter().enumerate() {
                let scores = &mut self.scratch[n * stride + start..][..VECTORS * lanes];
                scores.copy_from_slice(bytemuck::cast_slice(sums));
            }
        }

        let mut totals = [1.0; N];
        for (n, scores) in self.scratch.chunks_exact_mut(stride).enumerate().take(count) {
            let (seen, unseen) = scores.split_at_mut(queries[n].visible);
            totals[n] = math::exponentiate(seen, self.scale);
            unseen.fill(0.0);
        }

        for start in (0..width).step_by(VECTORS * lanes) {
            let mut sums = [[simd.splat_f32s(0.0); VECTORS]; N];
            for (index, &page) in self.pages[..=last_page].iter().enumerate() {
                let positions = index * PAGE_TOKENS..visible.min((index + 1) * PAGE_TOKENS);
                let mut weights: [&[f32]; N] = [&[]; N];
                for (n, weights) in weights.iter_mut().enumerate() {
                    *weights = &self.scratch[n.min(count - 1) * stride..][positions.clone()];
                }
                let mut values: [&[f32]; VECTORS] = [&[]; VECTORS];
                let mut ahead = [std::ptr::null(); VECTORS];
                for vector in 0..VECTORS {
                    let channel = (start + vector * lanes).min(width - lanes);
                    values[vector] = &self.head.values(page)[channel..];
                    ahead[vector] =
                        self.head.values(self.pages[last_page.min(index + 1)])[channel..].as_ptr();
                }
                accumulate(simd, &mut sums, weights, values, width, ahead);
            }
            for (n, sums) in sums.iter().enumerate().take(count) {
                let out = &mut self.out[(first + n) * width..][start..width];
                for (out, sum) in out.iter_mut().zip(bytemuck::cast_slice::<_, f32>(sums)) {
                    *out = sum / totals[n];
                }
            }
        }
    }
}

/// `sums[n][v] += factors[n][i] * (the vector at columns[v][i * stride])`, for each `i` in order.
/// Fetches from `ahead` with the same stride meanwhile. Bounds are checked once, before the loop.
#[inline(always)]
#[expect(unsafe_code)]
fn accumulate<S: Simd, const N: usize>(
    simd: S,
    sums: &mut [[S::f32s; VECTORS]; N],
    factors: [&[f32]; N],
    columns: [&[f32]; VECTORS],
    stride: usize,
    ahead: [*const f32; VECTORS],
) {
    let len = factors[0].len();
    assert!(len > 0 && factors.iter().all(|factors| factors.len() == len));
    assert!(columns.iter().all(|column| column.len() >= (len - 1) * stride + S::F32_LANES));
    for i in 0..len {
        let mut vectors = [simd.splat_f32s(0.0); VECTORS];
        for v in 0..VECTORS {
            // SAFETY: each column holds a vector at every `i * stride`, as checked above.
            vectors[v] =
                unsafe { columns[v].as_ptr().add(i * stride).cast::<S::f32s>().read_unaligned() };
            prefetch(ahead[v].wrapping_add(i * stride), false);
        }
        for n in 0..N {
            // SAFETY: every row of factors holds `len`, as checked above.
            let factor = simd.splat_f32s(unsafe { *factors[n].get_unchecked(i) });
            for v in 0..VECTORS {
                sums[n][v] = simd.mul_add_e_f32s(factor, vectors[v], sums[n][v]);
            }
        }
    }
}
