//! The blocks of the forward pass, each as a few launches.

use baton_model::{Error, Result};

use super::products::{Cut, Projection};
use super::{Attending, Operand, Program, grid, work};
use crate::kernels::{Module, Sink};
use crate::weights::{Matrix, Mlps};
use crate::workspace::{Space, inner_elements, padded};

/// What a `norm` launch is to make of the residual stream.
#[derive(Default)]
struct Norm {
    weight: u64,
    plain: bool,
    quantised: bool,
    clears_counts: bool,
    by_reads: bool,
}

impl Program {
    pub fn embed(&mut self, table: &Matrix) -> Result<()> {
        let (tokens, drawn) = (self.sizes.tokens, self.space(Space::Drawn, 0)?);
        let arguments = self.arguments().wide(table.fields).wide([drawn, self.residual()?]);
        let bytes = tokens * self.setting.config.hidden * 6;
        self.push((Module::Embed, 0), grid(tokens, 256), arguments, work("embed", bytes));
        Ok(())
    }

    pub fn project(&mut self, norm: u64, qkv: &Matrix) -> Result<()> {
        self.project_normed(norm, Projection::new("qkv", qkv, Sink::Bf16), self.qkv()?)
    }

    pub fn add_attended(&mut self, attending: Attending, output: &Matrix) -> Result<()> {
        let attended = self.attend(attending, output.fp8 && !self.few())?;
        self.add(Projection::new("attention output", output, Sink::Add), attended)
    }

    pub fn add_dense(&mut self, norm: u64, mlp: &Mlps) -> Result<()> {
        let fp8 = mlp.gate_up.fp8;
        self.norm(Norm { weight: norm, plain: !fp8, quantised: fp8, ..Norm::default() })?;
        self.add_mlps(norm, mlp, false)
    }

    pub fn add_experts(&mut self, norm: u64, router: &Matrix, experts: &Mlps) -> Result<()> {
        let (tokens, hidden) = (self.sizes.tokens, self.setting.config.hidden);
        let expected = self.setting.config.routing.map_or(0, |routing| routing.experts);
        if [router.columns, experts.count] != [expected; 2] {
            let (routed, held) = (router.columns, experts.count);
            return Err(Error::Step(format!(
                "a router of {routed} meets {held} of {expected} experts"
            )));
        }
        let routing = Projection { guest: true, ..Projection::new("router", router, Sink::F32) };
        let cut = if self.few() { Cut::WIDEST } else { self.cut(routing, true) };
        let bytes = tokens * cut.parts * padded(expected) * 4;
        let logits = self.space(Space::RouterLogits, bytes)?;
        if self.few() {
            self.gemv(routing, self.residual()?, norm, logits);
        } else {
            let quantised = experts.gate_up.fp8 || router.fp8;
            self.norm(Norm {
                weight: norm,
                plain: true,
                quantised,
                clears_counts: true,
                by_reads: false,
            })?;
            self.gemm(routing, cut, self.input(tokens, hidden, router.fp8)?, [logits, 0])?;
            let arguments = self
                .arguments()
                .wide([logits])
                .wide(self.lists()?)
                .int(cut.parts)
                .int(self.final_layer.into());
            self.push(
                (Module::Route, 0),
                grid(tokens.div_ceil(4), 128),
                arguments,
                work("route", bytes),
            );
        }
        self.add_mlps(norm, experts, true)
    }

    pub fn sample(&mut self, norm: u64, head: &Matrix) -> Result<()> {
        let reads = self.sizes.reads;
        let bytes = reads * padded(self.setting.config.vocab) * 4;
        let logits = self.space(Space::Logits, bytes)?;
        self.project_normed(
            norm,
            Projection { by_reads: true, ..Projection::new("head", head, Sink::F32) },
            logits,
        )?;
        let arguments = self.arguments().wide([logits, self.space(Space::Drawn, 0)?]);
        self.push((Module::Sample, 0), grid(reads * 8, 512), arguments, work("sample", bytes));
        Ok(())
    }

    /// Brings the residual stream up to date.
    pub fn settle(&mut self) -> Result<()> {
        self.norm(Norm::default())
    }

    /// Does nothing in a step of few tokens, whose products norm their own input.
    fn norm(&mut self, norm: Norm) -> Result<()> {
        if self.few() {
            return Ok(());
        }
        let (tokens, hidden) = (self.sizes.tokens, self.setting.config.hidden);
        let rows = if norm.by_reads { self.sizes.reads } else { tokens };
        let parts = self.space(Space::Parts, tokens * self.parts * hidden * 2)?;
        let plain = if norm.plain { self.input(rows, hidden, false)? } else { [0; 2] };
        let quantised = if norm.quantised { self.input(rows, hidden, true)? } else { [0; 2] };
        let counts = if norm.clears_counts { self.lists()?[0] } else { 0 };
        let arguments = self
            .arguments()
            .wide([self.residual()?, parts, norm.weight])
            .wide(plain)
            .wide(quantised);
        let arguments = arguments.wide([counts]).int(self.parts).int(norm.by_reads.into());
        let bytes = rows
            * hidden
            * (8 + 2 * self.parts + 2 * usize::from(norm.plain) + usize::from(norm.quantised));
        let role = if norm.clears_counts { "norm before experts" } else { "norm" };
        self.push((Module::Norm, 0), grid(rows, 256), arguments, work(role, bytes));
        self.parts = 0;
        Ok(())
    }

    fn project_normed(&mut self, norm: u64, projection: Projection, output: u64) -> Result<()> {
        if self.few() {
            self.gemv(projection, self.residual()?, norm, output);
            return Ok(());
        }
        let (fp8, by_reads) = (projection.matrix.fp8, projection.by_reads);
        self.norm(Norm {
            weight: norm,
            plain: !fp8,
            quantised: fp8,
            clears_counts: false,
            by_reads,
        })?;
        let rows = if by_reads { self.sizes.reads } else { self.sizes.tokens };
        let input = self.input(rows, self.setting.config.hidden, fp8)?;
        self.gemm(projection, self.cut(projection, false), input, [output, 0])
    }

    fn add_mlps(&mut self, norm: u64, mlps: &Mlps, routed: bool) -> Result<()> {
        let gate =
            Projection { routed, ..Projection::new("gate and up", &mlps.gate_up, Sink::Gate) };
        let (tokens, fp8) = (self.sizes.tokens, mlps.gate_up.fp8);
        let elements = inner_elements(
            tokens,
            self.fan_out(gate),
            if routed { mlps.count } else { 0 },
            mlps.gate_up.columns,
        );
        let inner = self.operand(Space::Inner, elements, fp8 && !self.few())?;
        if self.few() {
            self.gemv(gate, self.residual()?, norm, inner[0]);
        } else {
            self.gemm(
                gate,
                Cut::WIDEST,
                self.input(tokens, self.setting.config.hidden, fp8)?,
                inner,
            )?;
        }
        self.add(
            Projection { routed, guest: true, ..Projection::new("down", &mlps.down, Sink::Add) },
            inner,
        )
    }

    /// Adds a product to the residual stream, at once or by way of the next norm.
    fn add(&mut self, projection: Projection, input: Operand) -> Result<()> {
        if self.few() {
            self.gemv(projection, input[0], 0, self.residual()?);
            return Ok(());
        }
        let cut = if projection.routed { Cut::WIDEST } else { self.cut(projection, true) };
        self.parts = cut.parts * self.fan_out(projection);
        let parts = self
            .space(Space::Parts, self.sizes.tokens * self.parts * self.setting.config.hidden * 2)?;
        self.gemm(Projection { sink: Sink::Bf16, ..projection }, cut, input, [parts, 0])
    }
}
