//! The structs of `kernels/step.cuh`, which says what their fields mean.

use std::ops::Range;

use baton_model::{MAX_TOP_LOGPROBS, Picked};
use bytemuck::{Pod, Zeroable};

/// For the kernels to check.
pub const RECORD_BYTES: [(&str, usize); 8] = [
    ("TOKEN_BYTES", size_of::<Token>()),
    ("SPLIT_BYTES", size_of::<Split>()),
    ("TILE_BYTES", size_of::<Tile>()),
    ("RUN_BYTES", size_of::<Run>()),
    ("CHUNK_BYTES", size_of::<super::StateChunk>()),
    ("READ_BYTES", size_of::<Read>()),
    ("HEADER_BYTES", size_of::<Header>()),
    ("ANSWER_BYTES", size_of::<Answer>()),
];

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Token {
    pub id: u32,
    pub position: u32,
    pub page: u32,
    pub alone: u8,
    pub ends_chunk: u8,
    pub is_read: u8,
    pub padding: u8,
    pub first_split: u32,
    pub splits: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Split {
    pub index: u32,
    pub token: u32,
    pub position: u32,
    pub first_key: u32,
    pub first_page: u32,
    pub pages: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Tile {
    pub first_token: u32,
    pub cached: u32,
    pub first_row: u32,
    pub rows: u32,
    pub first_page: u32,
    pub part: u32,
    pub parts: u32,
}

impl Tile {
    /// Its tokens' indices in the step.
    pub fn tokens(&self, group: u32) -> Range<usize> {
        let first = (self.first_token + self.first_row / group) as usize;
        first..first + (self.rows / group) as usize
    }

    pub fn keys(&self, group: u32) -> u32 {
        self.cached + (self.first_row + self.rows) / group
    }
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(super) struct Run {
    pub token: u32,
    pub tokens: u32,
    pub keys: u32,
    pub first_page: u32,
    pub pages: u32,
    pub result: i32,
    pub joins: u32,
    pub next: u32,
    pub alone: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Read {
    pub noise_key: u64,
    pub token: u32,
    pub row: u32,
    pub given: i32,
    pub logprobs: i32,
    pub temperature: f32,
    pub top_p: f32,
    pub min_p: f32,
    pub top_k: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Header {
    pub counts: [u32; 8],
    pub arrays: [u64; 8],
    pub answers: u64,
}

/// What the GPU writes for a read.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Answer {
    token: u32,
    logprob: f32,
    top_tokens: [u32; MAX_TOP_LOGPROBS as usize],
    top_logprobs: [f32; MAX_TOP_LOGPROBS as usize],
}

impl Answer {
    pub fn picked(&self, logprobs: Option<u8>) -> Picked {
        let top = self.top_tokens.iter().copied().zip(self.top_logprobs.iter().copied());
        let top = top.take(logprobs.unwrap_or(0).into()).collect();
        Picked { token: self.token, logprob: logprobs.map(|_| self.logprob), top }
    }
}
