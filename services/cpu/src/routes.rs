//! Which experts each token goes to. A token has a fixed number of slots, best expert first, and
//! its result is summed in that order wherever the experts ran.

use baton_model::Routing;

use crate::kernels::math;
use crate::sampler::largest;

/// One token's visit to one expert.
#[derive(Clone, Copy)]
pub struct Slot {
    pub expert: usize,
    /// The token's place among the expert's visitors.
    pub place: usize,
    pub weight: f32,
}

/// The visits to one expert.
#[derive(Clone, Default)]
pub struct Visitors {
    pub tokens: Vec<u32>,
    /// Indices into [`Routes::slots`].
    pub slots: Vec<u32>,
}

#[derive(Default)]
pub struct Routes {
    /// Token by token.
    pub slots: Vec<Slot>,
    /// Expert by expert.
    pub visitors: Vec<Visitors>,
    pub slots_per_token: usize,
}

impl Routes {
    /// How a dense layer routes.
    pub const DENSE: Routing = Routing { experts: 1, top_k: 1, inner: 0, normalize: true };

    /// Routes `tokens` tokens, for each of which `logits` writes the router's output.
    pub fn choose(&mut self, routing: Routing, tokens: usize, logits: impl Fn(usize, &mut [f32])) {
        self.slots_per_token = routing.top_k;
        self.slots.clear();
        self.visitors.resize_with(routing.experts, Visitors::default);
        for visitors in &mut self.visitors {
            visitors.tokens.clear();
            visitors.slots.clear();
        }
        let mut row = vec![0.0; routing.experts];
        for token in 0..tokens {
            logits(token, &mut row);
            let best = largest(&row, routing.top_k);
            let all = math::exponentiate(&mut row, 1.0);
            let kept = best.iter().map(|&(expert, _)| row[expert as usize]).sum();
            for (expert, _) in best {
                let expert = expert as usize;
                let visitors = &mut self.visitors[expert];
                let weight = row[expert] / if routing.normalize { kept } else { all };
                visitors.slots.push(self.slots.len() as u32);
                self.slots.push(Slot { expert, place: visitors.tokens.len(), weight });
                visitors.tokens.push(token as u32);
            }
        }
    }
}
