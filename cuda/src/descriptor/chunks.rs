//! A step's chunks as recurrent layers see them. A row's state is in the slot of its number, and
//! the snapshots' slots follow the rows'.

use baton_model::Step;
use bytemuck::{Pod, Zeroable};

use crate::kernels::constants::STRIDE_TOKENS;

/// `Chunk` of `kernels/step.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct StateChunk {
    first_token: u32,
    tokens: u32,
    first_stride: u32,
    from: i32,
    to: u32,
    snapshot: u32,
    snapshot_tokens: u32,
}

/// The chunks of several tokens in a step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Longer {
    pub chunks: usize,
    pub tokens: usize,
    pub longest: usize,
}

impl Longer {
    /// A chunk's end and its snapshot may each cut a stride short.
    pub fn most_strides(self) -> usize {
        self.tokens / STRIDE_TOKENS as usize + 2 * self.chunks
    }
}

#[derive(Default)]
pub struct StateChunks {
    /// How many slots belong to rows.
    pub rows: u32,
    /// Lone tokens first.
    pub(super) all: Vec<StateChunk>,
    pub(super) lone: usize,
}

impl StateChunks {
    pub(super) fn describe(&mut self, step: &Step) -> Longer {
        let (mut tokens, mut strides) = (0, 0);
        self.all.clear();
        for chunk in &step.chunks {
            let (count, save) = (chunk.tokens(), chunk.snapshots.save);
            let from = chunk.snapshots.restore.map_or(chunk.row.0, |from| self.rows + from.0);
            let saved = save.map_or(0, |save| save.tokens);
            self.all.push(StateChunk {
                first_token: tokens,
                tokens: count,
                first_stride: strides,
                from: if chunk.cached == 0 { -1 } else { from as i32 },
                to: chunk.row.0,
                snapshot: save.map_or(0, |save| self.rows + save.to.0),
                snapshot_tokens: saved,
            });
            tokens += count;
            if count > 1 {
                strides += saved.div_ceil(STRIDE_TOKENS) + (count - saved).div_ceil(STRIDE_TOKENS);
            }
        }
        self.all.sort_by_key(|chunk| chunk.tokens > 1);
        self.lone = self.all.partition_point(|chunk| chunk.tokens == 1);
        let longer = self.all[self.lone..].iter().map(|chunk| chunk.tokens as usize);
        Longer {
            chunks: longer.len(),
            tokens: longer.clone().sum(),
            longest: longer.max().unwrap_or(0),
        }
    }
}
