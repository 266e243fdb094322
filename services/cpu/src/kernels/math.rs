//! Arithmetic along one row. These are plain loops that the compiler vectorises, with sums kept in
//! a fixed number of lanes, so each gives the same bits on every instruction set.

use std::f32::consts::LOG2_E;

use crate::buffer::LINE;

/// Compiles a body once for each instruction set, and runs the best.
macro_rules! vectorized {
    ($($body:tt)*) => {
        $crate::kernels::math::dispatch(#[inline(always)] || { $($body)* })
    };
}
pub(super) use vectorized;

/// The `FnOnce` bound matters: any other closure is called through a shim that is not inlined.
#[inline(always)]
pub fn dispatch<T>(body: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(body)
}

/// Scales `row` to a root mean square of one, then by `weight`.
pub fn rms_norm(row: &mut [f32], weight: &[f32], eps: f32) {
    vectorized! {
        let squares = fold(row, 0.0, |sum, x| sum + x * x).iter().sum::<f32>();
        let scale = (squares / row.len() as f32 + eps).sqrt().recip();
        for (x, weight) in row.iter_mut().zip(weight) {
            *x = *x * scale * weight;
        }
    }
}

/// Turns each pair of channels `(i, i + turns.len())` by the angle whose sine and cosine are
/// `turns[i]`.
pub fn rotate(head: &mut [f32], turns: &[(f32, f32)]) {
    vectorized! {
        let (low, high) = head.split_at_mut(turns.len());
        for ((a, b), (sin, cos)) in low.iter_mut().zip(high).zip(turns) {
            (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
        }
    }
}

/// The same for each pair `(2i, 2i + 1)`, which is also multiplied by `gain`.
pub fn rotate_neighbours(channels: &mut [f32], turns: &[(f32, f32)], gain: f32) {
    for ([a, b], (sin, cos)) in channels.as_chunks_mut().0.iter_mut().zip(turns) {
        (*a, *b) = (gain * (*a * cos - *b * sin), gain * (*b * cos + *a * sin));
    }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    (1.0 + exp(-x)).recip()
}

/// `out = silu(gate) * up`.
pub fn gated(out: &mut [f32], gate: &[f32], up: &[f32]) {
    vectorized! {
        for ((out, &gate), up) in out.iter_mut().zip(gate).zip(up) {
            *out = gate / (1.0 + exp(-gate)) * up;
        }
    }
}

/// `sum += scale * row`.
pub fn add_scaled(sum: &mut [f32], scale: f32, row: &[f32]) {
    for (sum, x) in sum.iter_mut().zip(row) {
        *sum += scale * x;
    }
}

/// The largest value that is not NaN.
pub fn max(row: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    vectorized! { fold(row, f32::NEG_INFINITY, larger).into_iter().fold(f32::NEG_INFINITY, larger) }
}

/// Replaces each `x` by `exp((x - max) * scale)`, a softmax's numerator, and returns their sum.
pub fn exponentiate(row: &mut [f32], scale: f32) -> f32 {
    let max = max(row);
    vectorized! {
        for x in row.iter_mut() {
            *x = exp((*x - max) * scale);
        }
        fold(row, 0.0, |sum, x| sum + x).iter().sum()
    }
}

#[inline(always)]
fn fold(row: &[f32], start: f32, step: impl Fn(f32, f32) -> f32) -> [f32; LINE] {
    let mut lanes = [start; LINE];
    let (lines, rest) = row.as_chunks::<LINE>();
    for line in lines {
        for lane in 0..LINE {
            lanes[lane] = step(lanes[lane], line[lane]);
        }
    }
    for (lane, &x) in lanes.iter_mut().zip(rest) {
        *lane = step(*lane, x);
    }
    lanes
}

/// `e^x` as `2^n * e^r` with `|r| <= ln(2) / 2`. Results too small to matter are zero, because
/// subnormal numbers are slow on some processors.
#[inline(always)]
fn exp(x: f32) -> f32 {
    /// Adding this rounds to an integer and leaves it in the low bits.
    const ROUND: f32 = (3 << 22) as f32;
    /// ln 2 in two parts, the first short enough that its product with `n` is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let bounded = if x > 88.0 { 88.0 } else { x };
    let rounded = bounded * LOG2_E + ROUND;
    let n = rounded - ROUND;
    let r = bounded - n * LN_2[0] - n * LN_2[1];
    let mut series = 1.0 / 5040.0;
    for term in TAYLOR {
        series = series * r + term;
    }
    let power = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < -64.0 { 0.0 } else { series * power }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_accurate_to_single_precision() {
        for x in (-6400..8800).map(|hundredths| hundredths as f32 / 100.0) {
            let error = f64::from(exp(x)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < 2e-7, "exp({x}) is off by {error}");
        }
        assert_eq!(exp(f32::NEG_INFINITY), 0.0);
        assert!(exp(1e30).is_finite());
    }
}
