//! Plans a step's operations as a list of launches. It touches no device.
//!
//! Every launch takes its counts from the step's one [`Sizes`], and every buffer is checked against
//! them. A step of few tokens runs its products as `gemv`, which does its own norms and additions;
//! a larger one runs them as `gemm`, and a block's output waits in parts for the next norm.

mod attention;
mod blocks;
mod delta;
mod gemm;
mod gemv;
mod group;
mod latent;
mod products;
mod sample;

use std::time::Duration;

use baton_model::{Config, Result};

use crate::descriptor::{Keys, Sizes};
use crate::driver::{Arguments, Grid};
use crate::kernels::constants::OPERAND_ROWS;
use crate::kernels::{Kernel, Module};
use crate::shapes::operand_bytes;
use crate::timing::Timed;
use crate::workspace::{Space, Workspace};

pub use attention::Attending;
pub use blocks::{Mixing, Router};
pub use delta::Recurring;
pub use gemm::Tactic;
pub use gemv::few_tokens;
pub use group::{Link, Post};

/// Queues an exchange on the stream.
pub type Call = Box<dyn Fn() -> Result<()> + Send>;

#[expect(clippy::large_enum_variant, reason = "nearly all are kernels")]
pub enum Action {
    Kernel(Kernel, Grid, Arguments),
    Exchange(Call),
}

pub struct Launch {
    pub action: Action,
    /// Its time is filled in once it has run.
    pub work: Timed,
}

/// A block's output that has yet to join the residual stream, as `Parts` in `kernels/parts.cuh`.
#[derive(Clone, Copy, Default)]
struct Parts {
    rows: u64,
    present: u64,
    count: usize,
    strides: [usize; 2],
}

impl Parts {
    fn after(self, arguments: Arguments) -> Arguments {
        arguments
            .wide([self.rows, self.present])
            .int(self.count)
            .int(self.strides[0])
            .int(self.strides[1])
            .wide([])
    }
}

/// What is the same for every step.
pub struct Setting {
    pub config: Config,
    pub multiprocessors: usize,
    pub workspace: Workspace,
    pub rotary_frequencies: u64,
    pub pages: usize,
    pub state_slots: usize,
    pub fp8_cache: bool,
    /// Steps of up to so many tokens use `gemv`.
    pub few_tokens: usize,
    /// Where launches write their start times, if they do.
    pub stamps: Option<u64>,
    /// Where exchanges read and write, while the rank is connected.
    pub post: Option<Post>,
    /// For the experts' two products, by the logarithm of a rank's tokens. The last serves any more.
    pub tactics: Vec<[Tactic; 2]>,
}

pub struct Program {
    pub setting: Setting,
    pub launches: Vec<Launch>,
    sizes: Sizes,
    keys: Keys,
    parts: Parts,
    /// All-reduces so far, which use the two inboxes in turn.
    reductions: usize,
    /// The size of a token in the dispatch that is being planned.
    parcel_bytes: usize,
    /// In the last layer, only the tokens that are read need attention and experts.
    final_layer: bool,
    /// Recurrent layers so far.
    recurred_layers: usize,
    /// Bytes of the experts' weights that the last router asked L2 for.
    fetched: usize,
    /// Layers of experts so far.
    routed_layers: usize,
    /// The bias and the load counters of the last one's router, or null.
    router: [u64; 2],
    /// The index of its launch, if that is to guess the next layer's experts.
    guesser: Option<usize>,
    /// The shared memory that the last `gemv` takes beyond half of a multiprocessor's.
    beyond_half: usize,
}

/// The values and scales of activations, as `Operand` in `kernels/layout.cuh`.
type Operand = [u64; 2];

fn work(role: &'static str, bytes: usize) -> Timed {
    Timed { role, time: Duration::ZERO, bytes, expert_bytes: 0, operations: 0, fp8: false }
}

fn grid(blocks: usize, threads: usize) -> Grid {
    Grid { blocks, threads, shared_bytes: 0, spread: false }
}

/// Dynamic shared memory, with room to align it.
fn aligned(bytes: usize) -> usize {
    bytes + 1024
}

impl Program {
    pub fn new(setting: Setting) -> Self {
        Self {
            setting,
            launches: Vec::new(),
            sizes: Sizes::default(),
            keys: Keys::default(),
            parts: Parts::default(),
            reductions: 0,
            parcel_bytes: 0,
            final_layer: false,
            recurred_layers: 0,
            fetched: 0,
            routed_layers: 0,
            router: [0; 2],
            guesser: None,
            beyond_half: 0,
        }
    }

    /// Starts the list anew.
    pub fn begin(&mut self, sizes: Sizes, keys: Keys) {
        self.launches.clear();
        (self.sizes, self.keys, self.parts) = (sizes, keys, Parts::default());
        (self.reductions, self.final_layer, self.routed_layers) = (0, false, 0);
        (self.recurred_layers, self.guesser) = (0, None);
    }

    /// Closes a timed list with a kernel that marks its end.
    pub fn end(&mut self) {
        if self.setting.stamps.is_some() {
            self.push((Module::Embed, 1), grid(1, 32), self.arguments(), work("end", 0));
        }
    }

    /// The modules that the list needs.
    pub fn modules(&self) -> impl Iterator<Item = Module> {
        self.launches.iter().filter_map(|launch| match launch.action {
            Action::Kernel((module, _), ..) => Some(module),
            Action::Exchange(_) => None,
        })
    }

    fn few(&self) -> bool {
        (1..=self.setting.few_tokens).contains(&self.sizes.tokens)
    }

    fn space(&self, space: Space, bytes: usize) -> Result<u64> {
        self.setting.workspace.get(space).holding(bytes)
    }

    fn residual(&self) -> Result<u64> {
        self.space(Space::Residual, self.sizes.tokens * self.setting.config.hidden * 4)
    }

    /// `Stream` of `kernels/parts.cuh`.
    fn stream(&self) -> Result<[u64; 2]> {
        let (rows, values) = (self.residual()?, self.sizes.tokens * self.setting.config.hidden);
        Ok([rows, if self.few() { 0 } else { rows + 2 * values as u64 }])
    }

    /// Reads the residual stream as the last list left it.
    pub fn read_stream(&self) -> Result<Vec<f32>> {
        let (stream, tokens) = (self.setting.workspace.get(Space::Residual), self.sizes.tokens);
        let hidden = self.setting.config.hidden;
        if self.few() {
            return stream.read(0, tokens * hidden);
        }
        let scales = stream.read::<f32>(2 * tokens * hidden, tokens)?;
        let values = stream.read::<half::f16>(0, tokens * hidden)?.into_iter().enumerate();
        Ok(values.map(|(index, value)| value.to_f32() * scales[index / hidden]).collect())
    }

    fn operand(&self, space: Space, elements: usize, fp8: bool) -> Result<Operand> {
        let values = self.space(space, operand_bytes(elements, fp8))?;
        Ok([values, if fp8 { values + elements as u64 } else { 0 }])
    }

    /// Where the input of a projection goes.
    fn input(&self, rows: usize, width: usize, fp8: bool) -> Result<Operand> {
        self.operand(
            if fp8 { Space::Quantised } else { Space::Plain },
            rows.next_multiple_of(OPERAND_ROWS) * width,
            fp8,
        )
    }

    /// `Launch` of `kernels/step.cuh`, for the next launch.
    fn arguments(&self) -> Arguments {
        let stamp = self.setting.stamps.map_or(0, |first| first + 8 * self.launches.len() as u64);
        Arguments::new().wide([self.setting.workspace.get(Space::Descriptor).address(), stamp])
    }

    fn push(&mut self, kernel: Kernel, grid: Grid, arguments: Arguments, work: Timed) {
        if grid.blocks > 0 {
            self.launches.push(Launch { action: Action::Kernel(kernel, grid, arguments), work });
        }
    }
}
