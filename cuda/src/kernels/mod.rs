//! The kernels by name.

pub mod constants;
mod library;
mod source;

pub use library::Library;
pub use source::{compile_all, fingerprint};

/// What becomes of a product, numbered as the kernels number it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Sink {
    Bf16 = 0,
    F32 = 1,
    /// Gate and up columns become `silu(gate) * up`.
    Gate = 2,
    /// It is added to the residual stream.
    Add = 3,
    /// A router's f32 logits, by which experts are also guessed ahead.
    Route = 4,
}

/// The kind of a matrix product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    pub fp8: bool,
    /// Each row goes to its own experts' matrices.
    pub routed: bool,
    pub sink: Sink,
}

impl Product {
    /// What `gemv` would add, `gemm` stores for the next norm to add. It guesses nothing.
    pub fn as_gemm(self) -> Self {
        let sink = match self.sink {
            Sink::Add => Sink::Bf16,
            Sink::Route => Sink::F32,
            sink => sink,
        };
        Self { sink, ..self }
    }
}

/// One compilation. It holds every entry point that a size of step may need, so that warming up a
/// few sizes leaves nothing to compile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Module {
    Embed,
    Norm,
    Bias,
    Route,
    Exchange,
    Pages,
    Gemm(Product),
    Gemv { product: Product, channels: usize, columns: usize },
    Rotate { fp8_cache: bool },
    Widen,
    Prefill,
    Decode { fp8_cache: bool },
    Merge,
    Compressed,
    PerHead { fp8: bool },
    Latent,
    Solve,
    Scan,
    Recur,
    Sample,
}

/// An entry point: a module and the index of a name in [`Module::entries`].
pub type Kernel = (Module, usize);

impl Module {
    fn file(self) -> &'static str {
        match self {
            Self::Embed => "embed.cu",
            Self::Norm => "norm.cu",
            Self::Bias => "bias.cu",
            Self::Route => "route.cu",
            Self::Pages => "pages.cu",
            Self::Exchange => "exchange.cu",
            Self::Gemm(_) => "gemm.cu",
            Self::Gemv { .. } => "gemv.cu",
            Self::Rotate { .. } => "rotate.cu",
            Self::Widen => "widen.cu",
            Self::Prefill => "prefill.cu",
            Self::Decode { .. } => "decode.cu",
            Self::Merge => "merge.cu",
            Self::Compressed => "compressed.cu",
            Self::PerHead { .. } => "per_head.cu",
            Self::Latent => "latent.cu",
            Self::Solve => "solve.cu",
            Self::Scan => "scan.cu",
            Self::Recur => "recur.cu",
            Self::Sample => "sample.cu",
        }
    }

    pub fn entries(self) -> &'static [&'static str] {
        match self {
            Self::Embed => &["embed", "end"],
            Self::Norm => &["norm_rows"],
            Self::Bias => &["add_bias"],
            Self::Route => &["route"],
            Self::Pages => &["copy_pages"],
            Self::Exchange => &["dispatch", "unpack", "reply"],
            Self::Gemm(product) if product.sink == Sink::Gate => &["gemm_256", "gemm_256_pairs"],
            Self::Gemm(_) => {
                &["gemm_256", "gemm_256_pairs", "gemm_128", "gemm_128_pairs", "gemm_64"]
            }
            Self::Gemv { .. } => &["gemv_1", "gemv_2", "gemv_4", "gemv_8"],
            Self::Rotate { .. } => &["rotate"],
            Self::Widen => &["widen"],
            Self::Prefill => &["prefill"],
            Self::Decode { .. } => &["decode"],
            Self::Merge => &["merge_deep", "merge_wide"],
            Self::Compressed => &["norm_compressed"],
            Self::PerHead { .. } => &["absorb", "expand"],
            Self::Latent => &["attend_latent", "join_runs"],
            Self::Solve => &["solve"],
            Self::Scan => &["scan"],
            Self::Recur => &["recur"],
            Self::Sample => &["sample"],
        }
    }
}
