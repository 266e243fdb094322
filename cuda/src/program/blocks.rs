//! The blocks of the forward pass, each as a few launches.

use baton_model::{Error, LatentWeights, Result};

use super::products::Projection;
use super::{Attending, Link, Operand, Parts, Program, Recurring, grid, work};
use crate::driver::Arguments;
use crate::kernels::constants::{COUNTER_BYTES, PLAIN_THREADS};
use crate::kernels::{Module, Sink};
use crate::shapes::{
    inner_elements, local_experts, padded, projected_width, routed_experts, router_width,
};
use crate::weights::{Matrix, Mlps};
use crate::workspace::Space;

/// Parts of up to so many bytes are still in L2 when they are summed.
const KEPT_IN_L2: usize = 20 << 20;

/// How a layer mixes its tokens. It waits for the output projection, which decides its precision.
pub enum Mixing {
    Attention(Attending),
    Latent(usize, LatentWeights<u64, Matrix>),
    Recurrent(Recurring),
}

/// What picks a layer's experts.
#[derive(Clone, Copy)]
pub struct Router {
    pub norm: u64,
    pub matrix: Matrix,
    /// Null unless they are picked in groups.
    pub bias: u64,
}

/// What a `norm` launch is to make of the residual stream.
#[derive(Default)]
struct Norm {
    weight: u64,
    plain: bool,
    quantised: bool,
    before_experts: bool,
    by_reads: bool,
}

impl Norm {
    fn before(weight: u64, matrix: &Matrix) -> Self {
        Self { weight, plain: !matrix.fp8, quantised: matrix.fp8, ..Self::default() }
    }
}

impl Program {
    pub fn embed(&mut self, table: &Matrix) -> Result<()> {
        let (tokens, drawn) = (self.sizes.tokens, self.space(Space::Drawn, 0)?);
        let arguments = self.arguments().wide(table.fields).wide([drawn]).wide(self.stream()?);
        let bytes = tokens * self.setting.config.hidden * 4;
        self.push((Module::Embed, 0), grid(tokens, PLAIN_THREADS), arguments, work("embed", bytes));
        Ok(())
    }

    pub fn project(&mut self, norm: u64, qkv: &Matrix) -> Result<()> {
        let projected = self.space(Space::Qkv, self.sizes.tokens * padded(qkv.columns) * 2)?;
        self.project_normed(norm, &[(Projection::new("qkv", qkv, Sink::Bf16), projected)])
    }

    pub fn add_bias(&mut self, bias: u64) -> Result<()> {
        let (tokens, width) = (self.sizes.tokens, projected_width(&self.setting.config));
        let rows = self.space(Space::Qkv, tokens * width * 2)?;
        let arguments = self.arguments().wide([rows, bias]).int(width / 8);
        self.push(
            (Module::Bias, 0),
            grid(tokens, 512),
            arguments,
            work("bias", tokens * width * 4),
        );
        Ok(())
    }

    pub fn add_attended(
        &mut self,
        mixing: Mixing,
        output: &Matrix,
        link: Option<&mut Link>,
    ) -> Result<()> {
        let fp8 = output.fp8 && !self.few();
        let attended = match mixing {
            Mixing::Attention(attending) => self.attend(attending, fp8)?,
            Mixing::Latent(layer, weights) => self.attend_latent(layer, &weights, fp8)?,
            Mixing::Recurrent(recurring) => self.recur(&recurring, fp8)?,
        };
        self.add(Projection::new("attention output", output, Sink::Add), attended)?;
        self.all_reduce(link)
    }

    pub fn add_dense(&mut self, norm: u64, mlp: &Mlps, link: Option<&mut Link>) -> Result<()> {
        self.norm(Norm::before(norm, &mlp.gate_up))?;
        self.add_mlps(norm, mlp, false, self.normed(&mlp.gate_up)?)?;
        self.all_reduce(link)
    }

    pub fn add_experts(
        &mut self,
        Router { norm, matrix: ref router, bias }: Router,
        experts: &Mlps,
        link: Option<&mut Link>,
    ) -> Result<()> {
        let config = &self.setting.config;
        let expected = [router_width(config), local_experts(config)];
        if [router.columns, experts.count] != expected || router.fp8 {
            let ([routed, held], [all, own]) = ([router.columns, experts.count], expected);
            return Err(Error::Step(format!(
                "it needs a bf16 router of {all} and {own} experts, not one of {routed} and {held}"
            )));
        }
        let counters = routed_experts(config) * COUNTER_BYTES;
        let before = self.routed_layers * counters;
        self.router = [bias, self.space(Space::Load, before + counters)? + before as u64];
        self.routed_layers += 1;
        let (tokens, normed) = (self.sizes.tokens, self.normed(&experts.gate_up)?);
        let routing = Projection {
            guest: true,
            fetches: Some(experts),
            ..Projection::new("router", router, Sink::Route)
        };
        let cut = self.cut(routing, !self.few());
        let bytes = tokens * cut.parts * padded(router.columns) * 4;
        if self.few() {
            self.route_few(routing, norm, bytes)?;
            return self.add_mlps(norm, experts, true, normed);
        }

        self.norm(Norm {
            plain: true,
            before_experts: true,
            ..Norm::before(norm, &experts.gate_up)
        })?;
        let logits = self.space(Space::RouterLogits, bytes)?;
        self.gemm(routing, cut, self.normed(router)?, [logits, 0])?;
        // `Launch` and `Router`, with which both kernels that route begin.
        let routed: Arguments = self
            .arguments()
            .wide([logits])
            .wide(self.router)
            .int(cut.parts)
            .int(self.final_layer.into());
        if self.exchanges_tokens() {
            return self.exchange(link, routed, normed, |program, gathered| {
                program.add_mlps(norm, experts, true, gathered)
            });
        }
        // Its blocks keep the next product off their multiprocessors, so they are few unless each
        // warp has much to do.
        let warps = if router.columns > 256 { tokens.div_ceil(32).clamp(4, 16) } else { 16 };
        let arguments = routed.wide(self.lists()?).wide([self.slots_here()?]);
        self.push(
            (Module::Route, 0),
            grid(tokens.div_ceil(warps), 32 * warps),
            arguments,
            work("route", bytes),
        );
        self.add_mlps(norm, experts, true, normed)?;
        self.all_reduce(link)
    }

    /// Brings the residual stream up to date.
    pub fn settle(&mut self) -> Result<()> {
        self.norm(Norm::default())
    }

    /// Where `norm` leaves the tokens for `matrix`.
    fn normed(&self, matrix: &Matrix) -> Result<Operand> {
        self.input(self.sizes.tokens, self.setting.config.hidden, matrix.fp8)
    }

    /// Does nothing in a step of few tokens, whose products norm their own input.
    fn norm(&mut self, norm: Norm) -> Result<()> {
        if self.few() {
            return Ok(());
        }
        let (hidden, parts) = (self.setting.config.hidden, std::mem::take(&mut self.parts));
        let rows = if norm.by_reads { self.sizes.reads } else { self.sizes.tokens };
        let plain = if norm.plain { self.input(rows, hidden, false)? } else { [0; 2] };
        let quantised = if norm.quantised { self.input(rows, hidden, true)? } else { [0; 2] };
        let counts = if norm.before_experts { self.lists()?[0] } else { 0 };
        let arguments = parts.after(self.arguments().wide(self.stream()?)).wide([norm.weight]);
        let arguments =
            arguments.wide(plain).wide(quantised).wide([counts]).int(norm.by_reads.into());
        let own = parts.rows == self.space(Space::Parts, 0)?;
        let discards = own && !norm.by_reads && rows * parts.count * hidden * 2 <= KEPT_IN_L2;
        let arguments = arguments.int(discards.into());
        let each = 4 + 2 * parts.count + 2 * usize::from(norm.plain) + usize::from(norm.quantised);
        let role = if norm.before_experts { "norm before experts" } else { "norm" };
        self.push(
            (Module::Norm, 0),
            grid(rows, PLAIN_THREADS),
            arguments,
            work(role, rows * hidden * each),
        );
        Ok(())
    }

    /// Projects the same rows of the normed stream to each of the outputs.
    pub(super) fn project_normed(&mut self, weight: u64, all: &[(Projection, u64)]) -> Result<()> {
        let wants = |fp8| all.iter().any(|(projection, _)| projection.matrix.fp8 == fp8);
        let (plain, quantised, by_reads) = (wants(false), wants(true), all[0].0.by_reads);
        self.norm(Norm { weight, plain, quantised, by_reads, ..Norm::default() })?;
        for &(projection, output) in all {
            if self.few() {
                self.gemv(projection, self.residual()?, weight, output);
            } else {
                let (rows, hidden) = (self.rows(projection), self.setting.config.hidden);
                let input = self.input(rows, hidden, projection.matrix.fp8)?;
                self.gemm(projection, self.cut(projection, false), input, [output, 0])?;
            }
        }
        Ok(())
    }

    /// A step of few tokens takes the residual stream and `norm`, and any other `normed`.
    pub fn add_mlps(
        &mut self,
        norm: u64,
        mlps: &Mlps,
        routed: bool,
        normed: Operand,
    ) -> Result<()> {
        let roles =
            if routed { ["gate and up", "down"] } else { ["dense gate and up", "dense down"] };
        let fetches = routed.then_some(mlps);
        let gate =
            Projection { routed, fetches, ..Projection::new(roles[0], &mlps.gate_up, Sink::Gate) };
        let groups = if routed { mlps.count } else { 0 };
        let elements =
            inner_elements(self.rows(gate), self.fan_out(gate), groups, mlps.gate_up.columns);
        let inner = self.operand(Space::Inner, elements, mlps.gate_up.fp8 && !self.few())?;
        if self.few() {
            self.gemv(gate, self.residual()?, norm, inner[0]);
        } else {
            self.gemm(gate, self.cut(gate, false), normed, inner)?;
        }
        // It relies on coming straight after the gate, as `kernels/step.cuh` explains.
        self.add(
            Projection { routed, guest: true, ..Projection::new(roles[1], &mlps.down, Sink::Add) },
            inner,
        )
    }

    /// Adds a product to the residual stream, at once or by way of the next norm.
    fn add(&mut self, projection: Projection, input: Operand) -> Result<()> {
        if self.few() {
            self.gemv(projection, input[0], 0, self.residual()?);
            return Ok(());
        }
        let cut = self.cut(projection, true);
        let count = cut.parts * self.fan_out(projection);
        let rows = self
            .space(Space::Parts, self.rows(projection) * count * self.setting.config.hidden * 2)?;
        let some_elsewhere = projection.routed && self.setting.config.shard.ranks > 1;
        let present = if some_elsewhere { self.slots_here()? } else { 0 };
        self.parts = Parts { rows, present, count, strides: [count, 1] };
        self.gemm(projection, cut, input, [rows, 0])
    }
}
