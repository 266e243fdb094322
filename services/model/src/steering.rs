//! What bends a draw beyond [`Sampling`](crate::Sampling): a request's [`Rules`], and the
//! [`Steering`] that a worker makes of them for each token. A device keeps nothing of either.

use std::sync::Arc;

/// How a sequence's earlier tokens, and its caller, bear on each draw. The default has no effect.
#[derive(Clone, Debug, PartialEq)]
pub struct Rules {
    /// Taken from the logit of each token that has been output.
    pub presence_penalty: f32,
    /// Taken from it for each time that it has been.
    pub frequency_penalty: f32,
    /// Above zero. See [`Steering::repetition`], which covers the prompt and the output.
    pub repetition_penalty: f32,
    /// Added to these tokens' logits.
    pub logit_bias: Vec<(u32, f32)>,
    /// Tokens to output before a stop token may be drawn, unless the grammar leaves no other.
    pub min_tokens: u32,
    /// The output's language, in llguidance's dialect of Lark. The request must have a stop token,
    /// which may be drawn only where the output may end.
    pub grammar: Option<Arc<str>>,
}

impl Default for Rules {
    fn default() -> Self {
        Self {
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
            logit_bias: Vec::new(),
            min_tokens: 0,
            grammar: None,
        }
    }
}

/// Changes to the logits from which one read draws, in the order of the fields. Log-probabilities
/// do not see them. A set of tokens is empty, or has bit `t % 32` of word `t / 32` for each token
/// `t` of the vocabulary.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Steering {
    /// The read's index among all those of its step.
    pub read: u32,
    /// The set of tokens that `repetition` applies to.
    pub repeated: Vec<u32>,
    /// Divides a positive logit, and multiplies a negative one.
    pub repetition: f32,
    /// Added to these tokens' logits, and perhaps minus infinity. No token comes twice.
    pub offsets: Vec<(u32, f32)>,
    /// The set of tokens that may be drawn. If it has no words, all may.
    pub allowed: Vec<u32>,
}

impl Steering {
    /// What every back end must do to a row of scaled logits.
    pub fn apply(&self, logits: &mut [f32]) {
        for (logit, _) in logits.iter_mut().zip(bits(&self.repeated)).filter(|(_, set)| *set) {
            *logit = if *logit > 0.0 { *logit / self.repetition } else { *logit * self.repetition };
        }
        for &(token, offset) in &self.offsets {
            logits[token as usize] += offset;
        }
        for (logit, _) in logits.iter_mut().zip(bits(&self.allowed)).filter(|(_, set)| !set) {
            *logit = f32::NEG_INFINITY;
        }
    }
}

fn bits(words: &[u32]) -> impl Iterator<Item = bool> {
    words.iter().flat_map(|word| (0..u32::BITS).map(move |bit| word >> bit & 1 == 1))
}
