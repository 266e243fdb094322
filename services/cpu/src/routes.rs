//! Which experts each token goes to, and which rows each of a rank's experts takes. A token has a
//! fixed number of slots, best expert first, and its result is summed in that order wherever the
//! experts ran.

use std::ops::Range;

use baton_model::{ExpertGroups, Routing};

use crate::backend::Vector;
use crate::kernels::math;
use crate::sampler::largest;

/// How a layer routes in groups, and its router's bias.
pub type Groups = (ExpertGroups, Vector);

/// One token's choice of one expert.
#[derive(Clone, Copy)]
pub struct Slot {
    /// Counted over all ranks.
    pub expert: usize,
    pub weight: f32,
    /// Where [`Routes::stay`] put it in [`Visits::all`].
    pub visit: Option<usize>,
}

#[derive(Default)]
pub struct Routes {
    /// Token by token.
    pub slots: Vec<Slot>,
    pub slots_per_token: usize,
}

impl Routes {
    /// Routes `tokens` tokens, for each of which `logits` writes the router's output.
    pub fn choose(
        &mut self,
        routing: Routing,
        groups: Option<&Groups>,
        tokens: usize,
        mut logits: impl FnMut(usize, &mut [f32]),
    ) {
        self.slots_per_token = routing.top_k;
        self.slots.clear();
        let mut row = vec![0.0; routing.experts];
        for token in 0..tokens {
            logits(token, &mut row);
            let picks = match groups {
                Some(groups) => pick_in_groups(routing, groups, &mut row),
                None => pick_by_softmax(routing, &mut row),
            };
            let slot = |(expert, weight)| Slot { expert: expert as usize, weight, visit: None };
            self.slots.extend(picks.into_iter().map(slot));
        }
    }

    /// Sends every token to a dense layer's one MLP.
    pub fn choose_dense(&mut self, tokens: usize) {
        self.slots_per_token = 1;
        self.slots.clear();
        self.slots.resize(tokens, Slot { expert: 0, weight: 1.0, visit: None });
    }

    /// A token's slots, each with its index among all.
    pub fn of(&self, token: usize) -> impl Iterator<Item = (usize, &Slot)> + Clone {
        let first = token * self.slots_per_token;
        (first..).zip(&self.slots[first..][..self.slots_per_token])
    }

    /// Makes visits of the slots that chose one of this rank's `own` experts.
    pub fn stay(&mut self, own: Range<usize>, visits: &mut Visits) {
        visits.clear(own.len());
        for (index, slot) in self.slots.iter_mut().enumerate() {
            if own.contains(&slot.expert) {
                slot.visit = Some(visits.all.len());
                visits.push(index / self.slots_per_token, slot.expert - own.start);
            }
        }
    }
}

/// A token's experts and their weights, best first. Its logits are overwritten.
fn pick_by_softmax(routing: Routing, row: &mut [f32]) -> Vec<(u32, f32)> {
    let best = largest(row, routing.top_k);
    let all = math::exponentiate(row, 1.0);
    let kept = best.iter().map(|&(expert, _)| row[expert as usize]).sum();
    let total = if routing.normalize { kept } else { all };
    best.into_iter().map(|(expert, _)| (expert, row[expert as usize] / total)).collect()
}

/// The same by sigmoids, from the best groups.
fn pick_in_groups(routing: Routing, (groups, bias): &Groups, row: &mut [f32]) -> Vec<(u32, f32)> {
    let size = routing.experts / groups.count;
    row.iter_mut().for_each(|x| *x = math::sigmoid(*x));
    let mut scores: Vec<_> = row.iter().zip(bias.iter()).map(|(own, bias)| own + bias).collect();
    let best_two = |group| largest(group, 2).iter().map(|&(_, score)| score).sum();
    let kept = largest(&Vec::from_iter(scores.chunks(size).map(best_two)), groups.kept);
    for (index, group) in (0..).zip(scores.chunks_mut(size)) {
        if kept.iter().all(|&(other, _)| other != index) {
            group.fill(f32::NEG_INFINITY);
        }
    }
    let best = largest(&scores, routing.top_k);
    let total: f32 = best.iter().map(|&(expert, _)| row[expert as usize]).sum();
    let scale = groups.scale / if routing.normalize { total + 1e-20 } else { 1.0 };
    best.into_iter().map(|(expert, _)| (expert, row[expert as usize] * scale)).collect()
}

/// One input row's visit to one of this rank's experts.
#[derive(Clone, Copy)]
pub struct Visit {
    /// Counted within the rank.
    pub expert: usize,
    /// The row's place among the expert's visitors.
    pub place: usize,
}

/// The visits to one expert.
#[derive(Clone, Default)]
pub struct Visitors {
    pub rows: Vec<u32>,
    /// Indices into [`Visits::all`].
    pub visits: Vec<u32>,
}

/// The work of a rank's experts in one layer.
#[derive(Default)]
pub struct Visits {
    pub all: Vec<Visit>,
    pub by_expert: Vec<Visitors>,
}

impl Visits {
    pub fn clear(&mut self, experts: usize) {
        self.all.clear();
        self.by_expert.resize_with(experts, Visitors::default);
        for visitors in &mut self.by_expert {
            visitors.rows.clear();
            visitors.visits.clear();
        }
    }

    pub fn push(&mut self, row: usize, expert: usize) {
        let visitors = &mut self.by_expert[expert];
        visitors.visits.push(self.all.len() as u32);
        self.all.push(Visit { expert, place: visitors.rows.len() });
        visitors.rows.push(row as u32);
    }
}
