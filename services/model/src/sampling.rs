//! The rule by which every back end draws a token.
//!
//! Logits are [steered](crate::Steering) and divided by the temperature. Min-p keeps those whose
//! probability is at least p times the largest. Top-k keeps those at least as large as the k-th. Of
//! these, top-p keeps the largest down to the one that brings their share of the probability to p,
//! with its ties. The token is the one kept whose logit plus [`gumbel`] noise is largest, so a draw
//! depends only on the seed and the position. Equal values go to the lower id.

/// How one sequence's tokens are drawn.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Zero takes the likeliest token.
    pub temperature: f32,
    /// Zero keeps all.
    pub top_k: u32,
    /// In (0, 1]. One keeps all.
    pub top_p: f32,
    /// In [0, 1]. Zero keeps all.
    pub min_p: f32,
    /// Selects the noise.
    pub seed: u64,
}

impl Sampling {
    /// Always the likeliest token.
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: 0 };

    /// The key to the noise for the token that follows the one at `position`.
    pub fn key(&self, position: u32) -> u64 {
        mix(mix(self.seed).wrapping_add(position.into()))
    }
}

/// Standard Gumbel noise for one candidate token.
pub fn gumbel(key: u64, token: u32) -> f32 {
    let bits = (mix(key.wrapping_add(token.into())) >> 41) as f32;
    let uniform = (bits + 0.5) / (1 << 23) as f32;
    -(-uniform.ln()).ln()
}

/// One round of SplitMix64.
pub(crate) fn mix(x: u64) -> u64 {
    let x = x.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}
