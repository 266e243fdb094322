//! Plans a step's operations as a list of launches. It touches no device.
//!
//! Every launch takes its counts from the step's one [`Sizes`], and every buffer is checked against
//! them. A step of few tokens runs its products as `gemv`, which does its own norms and additions;
//! a larger one runs them as `gemm`, and a block's output waits in parts for the next norm.

mod attention;
mod blocks;
mod products;

use std::time::Duration;

use baton_model::{Config, Result};

use crate::descriptor::{Keys, Sizes};
use crate::driver::{Arguments, Grid};
use crate::kernels::{Kernel, Module};
use crate::timing::Timed;
use crate::workspace::{OPERAND_ROWS, Space, Workspace, operand_bytes};

pub use attention::Attending;
pub use products::few_tokens;

/// The number of tokens for which a graph that serves `tokens` is planned.
pub fn bucket(tokens: usize) -> usize {
    tokens.next_power_of_two().min(tokens.next_multiple_of(128))
}

pub struct Launch {
    pub kernel: Kernel,
    pub grid: Grid,
    pub arguments: Arguments,
    /// Its time is filled in once it has run.
    pub work: Timed,
}

/// What is the same for every step.
pub struct Setting {
    pub config: Config,
    pub multiprocessors: usize,
    pub workspace: Workspace,
    pub rotary_frequencies: u64,
    pub pages: usize,
    /// Steps of up to so many tokens use `gemv`.
    pub few_tokens: usize,
    /// Where launches write their start times, if they do.
    pub stamps: Option<u64>,
}

pub struct Program {
    pub setting: Setting,
    pub launches: Vec<Launch>,
    sizes: Sizes,
    keys: Keys,
    /// Rows a token in [`Space::Parts`] that have yet to join the residual stream.
    parts: usize,
    /// In the last layer, only the tokens that are read need attention and experts.
    final_layer: bool,
}

/// The values and scales of activations, as `Operand` in `kernels/layout.cuh`.
type Operand = [u64; 2];

fn work(role: &'static str, bytes: usize) -> Timed {
    Timed { role, time: Duration::ZERO, bytes, expert_bytes: 0, operations: 0 }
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
            parts: 0,
            final_layer: false,
        }
    }

    /// Starts the list anew.
    pub fn begin(&mut self, sizes: Sizes, keys: Keys) {
        self.launches.clear();
        (self.sizes, self.keys, self.parts) = (sizes, keys, 0);
        self.final_layer = false;
    }

    /// Closes a timed list with a kernel that marks its end.
    pub fn end(&mut self) {
        if self.setting.stamps.is_some() {
            self.push((Module::Embed, 1), grid(1, 32), self.arguments(), work("end", 0));
        }
    }

    fn few(&self) -> bool {
        self.sizes.tokens <= self.setting.few_tokens
    }

    fn space(&self, space: Space, bytes: usize) -> Result<u64> {
        self.setting.workspace.get(space).holding(bytes)
    }

    fn residual(&self) -> Result<u64> {
        self.space(Space::Residual, self.sizes.tokens * self.setting.config.hidden * 4)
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
            self.launches.push(Launch { kernel, grid, arguments, work });
        }
    }
}
