//! A request's biases and penalties, brought up to date in constant time for each token.

use std::collections::HashMap;

use baton_model::{Rules, Steering};

use super::{set, words};

pub struct Penalties {
    /// For the next draw.
    pub steering: Steering,
    /// Tokens that have been output.
    pub output: u32,
    presence: f32,
    frequency: f32,
    /// For each token that has an offset: its index, and whether it has been output.
    entries: HashMap<u32, (usize, bool)>,
}

impl Penalties {
    pub fn new(rules: &Rules, prompt: &[u32], vocab: usize) -> Self {
        let mut steering = Steering { repetition: rules.repetition_penalty, ..Steering::default() };
        if steering.repetition != 1.0 {
            steering.repeated = vec![0; words(vocab)];
            prompt.iter().for_each(|&token| set(&mut steering.repeated, token, true));
        }
        let (presence, frequency) = (rules.presence_penalty, rules.frequency_penalty);
        let mut penalties =
            Self { steering, output: 0, presence, frequency, entries: HashMap::new() };
        rules.logit_bias.iter().for_each(|&(token, bias)| *penalties.entry(token).0 += bias);
        penalties
    }

    /// Counts a token of the output.
    pub fn take(&mut self, token: u32) {
        self.output += 1;
        set(&mut self.steering.repeated, token, true);
        let (presence, frequency) = (self.presence, self.frequency);
        if presence != 0.0 || frequency != 0.0 {
            let (offset, seen) = self.entry(token);
            *offset -= if std::mem::replace(seen, true) { frequency } else { frequency + presence };
        }
    }

    fn entry(&mut self, token: u32) -> (&mut f32, &mut bool) {
        let offsets = &mut self.steering.offsets;
        let (index, seen) = self.entries.entry(token).or_insert_with(|| {
            offsets.push((token, 0.0));
            (offsets.len() - 1, false)
        });
        (&mut offsets[*index].1, seen)
    }
}
