//! A layer's MLPs. A dense one is a single expert that every token chooses.

use std::ops::Range;

use baton_model::{MlpWeights, Parallelism, Result, Routing, Weight};

use crate::kernels::math;
use crate::kernels::multiply::BLOCK_ROWS;
use crate::pass::{Group, Pass, add_rows};
use crate::routes::Groups;

impl Pass {
    pub fn add_dense(&mut self, norm: &[f32], mlp: &[MlpWeights], group: Group) -> Result<()> {
        self.routes.choose_dense(self.batch.tokens.len());
        self.add_own(0..1, norm, mlp, group)
    }

    pub fn route(
        &mut self,
        routing: Routing,
        groups: Option<&Groups>,
        norm: &[f32],
        router: &[Weight],
    ) {
        self.project(norm, router);
        let Self { config, batch, products, routes, shares, .. } = self;
        let mut all = vec![0.0; routing.experts + usize::from(config.shared_gated)];
        shares.clear();
        routes.choose(routing, groups, batch.tokens.len(), |token, row| {
            products.copy_row(token, &mut all);
            row.copy_from_slice(&all[..routing.experts]);
            shares.push(all.get(routing.experts).map_or(1.0, |&gate| math::sigmoid(gate)));
        });
        self.load.count(self.routed, routes);
        self.routed += 1;
    }

    /// Adds the picked experts' outputs, and then that of the shared one, which comes last in `all`.
    pub fn add_experts(
        &mut self,
        routing: Routing,
        norm: &[f32],
        all: &[MlpWeights],
        group: Group,
    ) -> Result<()> {
        let (routed, shared) = all.split_at(self.config.shard.experts(routing.experts).len());
        if shared.is_empty() {
            return self.add_routed(routing, norm, routed, group);
        }
        let (tokens, hidden) = (self.batch.tokens.len(), self.config.hidden);
        let picked = std::mem::take(&mut self.routes);
        self.routes.choose_dense(tokens);
        self.run_own(0..1, norm, shared);
        self.routes = picked;
        for (token, row) in self.held.first(tokens * hidden).chunks_mut(hidden).enumerate() {
            self.products.copy_row(token, row);
        }
        self.add_routed(routing, norm, routed, group)?;
        let rows = self.stream.first(tokens * hidden).chunks_mut(hidden);
        for ((row, output), share) in rows.zip(self.held.all().chunks(hidden)).zip(&self.shares) {
            math::add_scaled(row, self.config.residual_scale * share, output);
        }
        Ok(())
    }

    fn add_routed(
        &mut self,
        routing: Routing,
        norm: &[f32],
        experts: &[MlpWeights],
        group: Group,
    ) -> Result<()> {
        let (shard, hidden) = (self.config.shard, self.config.hidden);
        let link = match group {
            Some(link) if shard.parallelism == Parallelism::Data => link,
            _ => return self.add_own(shard.experts(routing.experts), norm, experts, group),
        };
        let exchange = link.dispatch(self, self.batch.tokens.len())?;
        self.inputs.fill(self.arrivals, &experts[0].gate, |index, row| {
            row.copy_from_slice(&self.exchanged.all()[index * hidden..][..hidden]);
            math::rms_norm(row, norm, self.config.norm_eps);
        });
        self.run_experts(experts);
        exchange.combine(self)?;

        let Self { config, batch, stream, routes, exchanged, .. } = self;
        add_rows(config, stream.first(batch.tokens.len() * hidden), |token, row| {
            row.fill(0.0);
            for (index, slot) in routes.of(token) {
                math::add_scaled(row, slot.weight, &exchanged.all()[index * hidden..][..hidden]);
            }
        });
        Ok(())
    }

    /// Adds what the experts `own`, which are `mlps`, make of this rank's tokens.
    fn add_own(
        &mut self,
        own: Range<usize>,
        norm: &[f32],
        mlps: &[MlpWeights],
        group: Group,
    ) -> Result<()> {
        self.run_own(own, norm, mlps);
        self.add(group, |pass, token, row| {
            row.fill(0.0);
            for (_, slot) in pass.routes.of(token) {
                let Some(visit) = slot.visit else { continue };
                for (sum, piece) in row.chunks_mut(BLOCK_ROWS).zip(pass.expert_output(visit)) {
                    math::add_scaled(sum, slot.weight, piece);
                }
            }
        })
    }

    fn run_own(&mut self, own: Range<usize>, norm: &[f32], mlps: &[MlpWeights]) {
        self.routes.stay(own, &mut self.visits);
        self.normalize(self.batch.tokens.len(), |token| token, norm, &mlps[0].gate);
        self.run_experts(mlps);
    }

    /// Takes each visit's input row through its expert.
    fn run_experts(&mut self, experts: &[MlpWeights]) {
        let Self { inputs, products, visits, .. } = self;
        let work = || experts.iter().zip(&visits.by_expert);
        let gates_and_ups =
            work().flat_map(|(mlp, by)| [&mlp.gate, &mlp.up].map(|w| (w, &*by.rows)));
        products.multiply(inputs, gates_and_ups);
        inputs.fill(visits.all.len(), &experts[0].down, |index, row| {
            let at = visits.all[index];
            let [gate, up] = [0, 1].map(|half| products.pieces(2 * at.expert + half, at.place));
            for ((out, gate), up) in row.chunks_mut(BLOCK_ROWS).zip(gate).zip(up) {
                math::gated(out, gate, up);
            }
        });
        products.multiply(inputs, work().map(|(mlp, by)| (&mlp.down, &*by.visits)));
    }

    /// The result of a visit, in pieces of [`BLOCK_ROWS`].
    pub fn expert_output(&self, visit: usize) -> impl Iterator<Item = &[f32]> {
        let visit = self.visits.all[visit];
        self.products.pieces(visit.expert, visit.place)
    }
}
