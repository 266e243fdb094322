//! One token's turn in one key head of a Gated DeltaNet, by the rule of
//! [`DeltaWeights`](baton_model::DeltaWeights). Prompts and decoding both go token by token.

use baton_model::Recurrent;

use super::math::{self, vectorized};

/// Added to the sum of squares of a query or a key.
const LENGTH_EPS: f32 = 1e-6;

/// A key head's weights.
pub struct KeyHead<'a> {
    pub shape: Recurrent,
    /// The taps of its `q`, its `k` and its `v` channels.
    pub convolution: [&'a [f32]; 3],
    pub decay: &'a [f32],
    pub bias: &'a [f32],
    pub norm: &'a [f32],
    pub norm_eps: f32,
}

/// Channels that a key head convolves.
pub fn channels(shape: Recurrent) -> usize {
    2 * shape.key_dim + shape.group() * shape.value_dim
}

/// Floats in a key head's state: each channel's last inputs, and then its value heads' matrices.
pub fn state_floats(shape: Recurrent) -> usize {
    channels(shape) * (shape.taps - 1) + shape.group() * shape.key_dim * shape.value_dim
}

impl KeyHead<'_> {
    /// `projected` and `gates` are the token's rows for this head. `scratch` has [`channels`] floats.
    pub fn advance(
        &self,
        state: &mut [f32],
        [projected, gates]: [&[f32]; 2],
        scratch: &mut [f32],
        out: &mut [f32],
    ) {
        let Recurrent { key_dim, value_dim, taps, .. } = self.shape;
        let (history, matrices) = state.split_at_mut(scratch.len() * (taps - 1));
        let (inputs, z) = projected.split_at(scratch.len());
        self.convolve(history, inputs, scratch);
        let (query, rest) = scratch.split_at_mut(key_dim);
        let (key, values) = rest.split_at_mut(key_dim);
        scale_to(query, (key_dim as f32).sqrt().recip());
        scale_to(key, 1.0);

        let (b, a) = gates.split_at(self.shape.group());
        for (head, out) in out.chunks_exact_mut(value_dim).enumerate() {
            let matrix = &mut matrices[head * key_dim * value_dim..][..key_dim * value_dim];
            let value = &mut values[head * value_dim..][..value_dim];
            let kept = (self.decay[head] * softplus(a[head] + self.bias[head])).exp();
            update(matrix, [query, key], value, [kept, math::sigmoid(b[head])], out);
            value.copy_from_slice(out);
            math::rms_norm(value, self.norm, self.norm_eps);
            math::gated(out, &z[head * value_dim..], value);
        }
    }

    fn convolve(&self, history: &mut [f32], inputs: &[f32], out: &mut [f32]) {
        let earlier = self.shape.taps - 1;
        let weights = self.convolution.iter().flat_map(|part| part.chunks_exact(earlier + 1));
        for (channel, (weights, &input)) in weights.zip(inputs).enumerate() {
            let history = &mut history[channel * earlier..][..earlier];
            let sum: f32 = history.iter().chain([&input]).zip(weights).map(|(x, w)| x * w).sum();
            out[channel] = sum * math::sigmoid(sum);
            history.iter_mut().rfold(input, |newer, x| std::mem::replace(x, newer));
        }
    }
}

fn scale_to(vector: &mut [f32], length: f32) {
    let scale = length / (vector.iter().map(|x| x * x).sum::<f32>() + LENGTH_EPS).sqrt();
    vector.iter_mut().for_each(|x| *x *= scale);
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

/// Fades a matrix, which has a row for each key channel, moves what it recalls of `key` towards
/// `value`, and writes what it then recalls of `query`. `value` is overwritten.
fn update(
    matrix: &mut [f32],
    [query, key]: [&[f32]; 2],
    value: &mut [f32],
    [kept, rate]: [f32; 2],
    out: &mut [f32],
) {
    vectorized! {
        for (row, key) in matrix.chunks_exact(out.len()).zip(key) {
            value.iter_mut().zip(row).for_each(|(value, x)| *value -= key * kept * x);
        }
        out.fill(0.0);
        for ((row, key), query) in matrix.chunks_exact_mut(out.len()).zip(key).zip(query) {
            for ((x, error), out) in row.iter_mut().zip(&*value).zip(&mut *out) {
                *x = kept * *x + key * rate * error;
                *out += query * *x;
            }
        }
    }
}
