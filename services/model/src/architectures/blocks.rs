//! The parts of which layers are made, each of which finds its own tensors and cuts the rank's
//! share from them.

use std::ops::Range;

use crate::checkpoint::Reader;
use crate::checkpoint::settings::Settings;
use crate::network::FeedForward;
use crate::split::Split;
use crate::{Error, MlpWeights, Result, Weight};

type MappedFeedForward = FeedForward<Vec<f32>, Vec<Weight>, Vec<MlpWeights>>;

/// What a family calls an MLP's gate, up and down projections.
type Names = [&'static str; 3];
pub(super) const PROJECTIONS: Names = ["gate_proj", "up_proj", "down_proj"];

/// Builds the blocks of one layer. Modules are named from `model.layers.N`.
pub(super) struct Blocks<'a, 'c> {
    pub settings: &'a Settings,
    pub split: &'a Split,
    pub index: usize,
    pub reader: &'a mut Reader<'c>,
}

impl Blocks<'_, '_> {
    /// One MLP for every token.
    pub fn dense(&mut self) -> Result<MappedFeedForward> {
        let mlp = self.mlp("mlp", PROJECTIONS, self.split.whole.dense_inner, &self.split.dense)?;
        self.feed_forward(None, vec![mlp])
    }

    /// A router and experts of three tensors each under `module`, or the two tensors into which
    /// transformers fuses them.
    pub fn experts(&mut self, module: &str, names: Names) -> Result<MappedFeedForward> {
        let fused = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"];
        if self.reader.has(&self.path(fused[0])) {
            return self.fused_experts("mlp.gate", fused);
        }
        let ((count, inner), hidden) = (self.expert_shape(), self.split.whole.hidden);
        let mut experts = Vec::new();
        for expert in 0..count {
            let module = format!("{module}.experts.{expert}");
            if self.split.experts.contains(&expert) {
                experts.push(self.mlp(&module, names, inner, &(0..inner))?);
                continue;
            }
            let shapes = [(inner, hidden), (inner, hidden), (hidden, inner)];
            for (name, (rows, cols)) in names.into_iter().zip(shapes) {
                self.reader.check_linear(&self.path(&format!("{module}.{name}")), rows, cols)?;
            }
        }
        self.feed_forward(Some(&format!("{module}.gate")), experts)
    }

    /// Experts stored as two tensors in all. In the first, an expert's gate rows precede its up rows.
    pub fn fused_experts(
        &mut self,
        router: &str,
        [gate_up, down]: [&str; 2],
    ) -> Result<MappedFeedForward> {
        let ((count, inner), hidden) = (self.expert_shape(), self.split.whole.hidden);
        let halves =
            self.reader.bf16_stack(&self.path(gate_up), &[count, 2 * inner, hidden], inner)?;
        let downs = self.reader.bf16_stack(&self.path(down), &[count, hidden, inner], hidden)?;
        let expert = |index: usize| MlpWeights {
            gate: halves(2 * index),
            up: halves(2 * index + 1),
            down: downs(index),
        };
        self.feed_forward(Some(router), self.split.experts.clone().map(expert).collect())
    }

    /// Follows the routed experts with the one that every token takes.
    pub fn add_shared_expert(&mut self, to: &mut MappedFeedForward, module: &str) -> Result<()> {
        let inner = self.split.whole.shared_inner;
        to.mlps.push(self.mlp(module, PROJECTIONS, inner, &(0..inner))?);
        self.one_type("mlp", to.mlps.iter().flat_map(MlpWeights::weights))
    }

    /// Follows the router's rows with the one that weighs the shared expert.
    pub fn add_shared_gate(&mut self, to: &mut MappedFeedForward, module: &str) -> Result<()> {
        let gate = self.reader.bf16(&self.path(module), 1, self.split.whole.hidden)?.values;
        for Weight { values, .. } in to.router.iter_mut().flatten() {
            (values.rows, values.bytes) =
                (values.rows + 1, [&values.bytes[..], &gate.bytes].concat().into());
        }
        Ok(())
    }

    /// A number for each expert.
    pub fn router_bias(&mut self, tensor: &str) -> Result<Vec<f32>> {
        self.reader.floats(&self.path(tensor), &[self.expert_shape().0])
    }

    fn feed_forward(
        &mut self,
        router: Option<&str>,
        mlps: Vec<MlpWeights>,
    ) -> Result<MappedFeedForward> {
        let ((count, _), hidden) = (self.expert_shape(), self.split.whole.hidden);
        self.one_type("mlp", mlps.iter().flat_map(MlpWeights::weights))?;
        let router = router.map(|name| self.reader.bf16(&self.path(name), count, hidden));
        let router = router.transpose()?.map(|router| vec![router]);
        let norm = self.norm("post_attention_layernorm", hidden)?;
        Ok(FeedForward { norm, router, bias: None, mlps })
    }

    fn mlp(
        &mut self,
        module: &str,
        [gate, up, down]: Names,
        inner: usize,
        own: &Range<usize>,
    ) -> Result<MlpWeights> {
        Ok(MlpWeights {
            gate: self.rows(&format!("{module}.{gate}"), inner, own)?,
            up: self.rows(&format!("{module}.{up}"), inner, own)?,
            down: self.columns(&format!("{module}.{down}"), inner, own)?,
        })
    }

    /// A back end takes weights that it multiplies together in one type.
    pub fn one_type<'w>(
        &self,
        module: &str,
        all: impl IntoIterator<Item = &'w Weight>,
    ) -> Result<()> {
        let mut dtypes = all.into_iter().map(|weight| weight.values.dtype);
        let first = dtypes.next();
        if dtypes.all(|dtype| Some(dtype) == first) {
            return Ok(());
        }
        let module = self.path(module);
        Err(Error::Checkpoint(format!("`{module}` mixes bf16 and FP8, which is not supported")))
    }

    /// How many experts there are, and the inner channels of each.
    fn expert_shape(&self) -> (usize, usize) {
        self.split.whole.routing.map_or((0, 0), |routing| (routing.experts, routing.inner))
    }

    /// The rank's rows of a linear layer that reads the stream.
    pub fn rows(&mut self, module: &str, rows: usize, own: &Range<usize>) -> Result<Weight> {
        let hidden = self.split.whole.hidden;
        self.reader.linear(&self.path(module), [rows, hidden], [own, &(0..hidden)])
    }

    /// The rank's columns of a linear layer that adds to the stream.
    pub fn columns(&mut self, module: &str, cols: usize, own: &Range<usize>) -> Result<Weight> {
        let hidden = self.split.whole.hidden;
        self.reader.linear(&self.path(module), [hidden, cols], [&(0..hidden), own])
    }

    pub fn norm(&mut self, module: &str, len: usize) -> Result<Vec<f32>> {
        self.reader.norm(&self.path(module), len)
    }

    pub fn path(&self, module: &str) -> String {
        format!("model.layers.{}.{module}", self.index)
    }
}
