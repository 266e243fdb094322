//! Small seeded checkpoints for tests, behind the `seeded` feature. Their bytes are the same on
//! every machine, so only what transformers computes from them is kept in the repository.
//!
//! - [`Seeded::ALL`] lists them. `Seeded::Qwen3MoeFp8.write(dir)` writes one in a few hundredths
//!   of a second, with a tokenizer and a chat template, ready to be served.
//! - [`Seeded::recorded`] gives a prompt and transformers' log-probabilities for it.
//! - [`Seeded::draft`] gives the config and tensors to be changed before they are written.
//! - [`weight`] and [`vector`] make single weights of any shape, for kernel tests.
//! - [`peers`] joins ranks that are threads of one process.
//!
//! All have [`VOCAB`] tokens, a context of [`CONTEXT`], and end a sequence with [`EOS`].

mod configs;
mod draft;
mod layers;
mod peers;
mod random;
mod tokenizer;

use std::path::Path;

pub use draft::{Draft, DraftTensor};
pub use peers::peers;
pub use random::{vector, weight};
pub use safetensors::Dtype as FileDtype;

/// Tokens in the vocabulary: three special ones, the 256 bytes, and 256 pairs of letters.
pub const VOCAB: usize = 515;
/// The id of `</s>`.
pub const EOS: u32 = 1;
/// The longest sequence.
pub const CONTEXT: usize = 4096;

/// One seeded checkpoint. Every size suits the GPU, but for DeepSeek's and `Qwen3Next`'s.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seeded {
    /// Heads of 64 in groups of three, Llama 3 rotary scaling and a tied head.
    Llama,
    /// Heads of 64, fused experts, all four multipliers and a tied head.
    GraniteMoe,
    /// Heads of 128, with the config spelt as transformers 5 writes it.
    Qwen3,
    /// Heads of 64, experts in one layer of four, and routing weights that are not normalised.
    Qwen3Moe,
    /// FP8 with bf16 scales, and heads of 128.
    Qwen3Fp8,
    /// FP8 with f32 scales, heads of 128 in groups of eight, and experts in every layer.
    Qwen3MoeFp8,
    /// Heads of 64, and YaRN rotary scaling.
    Mixtral,
    /// Latent attention with plain queries and a gain on the rotary channels, at odd sizes.
    DeepSeekV3,
    /// FP8 with R1's heads, compressed queries and a partial block.
    DeepSeekV3Fp8,
    /// Heads of 64 with a bias.
    Qwen2,
    /// DeltaNet and gated attention at odd sizes, YaRN on half the channels, and one dense layer.
    Qwen3Next,
    /// FP8 with the published sizes of heads, and ten experts to a token.
    Qwen3NextFp8,
}

/// What transformers computes in f32 from a checkpoint, FP8 weights being widened first.
#[derive(Clone, Debug, serde::Deserialize)]
pub struct Recorded {
    /// Random ids.
    pub prompt: Vec<u32>,
    /// For each token of the prompt but the first, its log-probability.
    pub prompt_logprobs: Vec<f32>,
    /// The greedy continuation, which does not stop at [`EOS`].
    pub token_ids: Vec<u32>,
    /// Their log-probabilities.
    pub logprobs: Vec<f32>,
    /// By how much each beat the runner-up.
    pub margins: Vec<f32>,
}

impl Seeded {
    /// Every checkpoint.
    pub const ALL: [Self; 12] = [
        Self::Llama,
        Self::GraniteMoe,
        Self::Qwen3,
        Self::Qwen3Moe,
        Self::Qwen3Fp8,
        Self::Qwen3MoeFp8,
        Self::Mixtral,
        Self::DeepSeekV3,
        Self::DeepSeekV3Fp8,
        Self::Qwen2,
        Self::Qwen3Next,
        Self::Qwen3NextFp8,
    ];

    /// A name for its folder.
    pub fn name(self) -> &'static str {
        match self {
            Self::Llama => "llama",
            Self::GraniteMoe => "granitemoe",
            Self::Qwen3 => "qwen3",
            Self::Qwen3Moe => "qwen3_moe",
            Self::Qwen3Fp8 => "qwen3_fp8",
            Self::Qwen3MoeFp8 => "qwen3_moe_fp8",
            Self::Mixtral => "mixtral",
            Self::DeepSeekV3 => "deepseek_v3",
            Self::DeepSeekV3Fp8 => "deepseek_v3_fp8",
            Self::Qwen2 => "qwen2",
            Self::Qwen3Next => "qwen3_next",
            Self::Qwen3NextFp8 => "qwen3_next_fp8",
        }
    }

    /// Writes the checkpoint into `dir`, which is made if need be.
    pub fn write(self, dir: &Path) -> std::io::Result<()> {
        self.draft().write(dir)
    }

    /// The checkpoint in memory.
    pub fn draft(self) -> Draft {
        Draft::new(self)
    }

    /// Reads its recording from the folder `dir`.
    pub fn recorded(self, dir: &Path) -> crate::Result<Recorded> {
        crate::read_json(&dir.join(self.name()).with_extension("json"))
    }
}
