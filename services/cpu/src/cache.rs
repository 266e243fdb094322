//! The paged KV cache. The system commits its memory only as pages are first written.
//!
//! Each KV head of each layer has its own run of pages. In a page, keys are stored channel by
//! channel and values token by token, so that both of attention's products are sums of whole
//! vectors with no sum across lanes.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use baton_model::{Config, Error, Page, Result};
use memmap2::MmapMut;
use rayon::prelude::*;

use crate::buffer::LINE;

/// Tokens in a page: one channel of a page's keys fills a cache line.
pub const PAGE_TOKENS: usize = LINE;

pub struct Cache {
    memory: MmapMut,
    kv_heads: usize,
    head_floats: usize,
    width: usize,
}

impl Cache {
    pub fn new(config: &Config, pages: u32) -> Result<Self> {
        let bytes = Self::page_bytes(config).saturating_mul(pages as usize);
        let memory = MmapMut::map_anon(bytes)
            .map_err(|cause| Error::OutOfMemory(format!("a KV cache of {bytes} bytes: {cause}")))?;
        let width = config.head_dim.next_multiple_of(LINE);
        let head_floats = pages as usize * 2 * PAGE_TOKENS * width;
        Ok(Self { memory, kv_heads: config.kv_heads, head_floats, width })
    }

    pub fn page_bytes(config: &Config) -> usize {
        let head = 2 * PAGE_TOKENS * config.head_dim.next_multiple_of(LINE);
        config.layers * config.kv_heads * head * size_of::<f32>()
    }

    pub fn checksum(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::default().hash_one(&self.memory[..])
    }

    /// The KV heads of one layer.
    pub fn heads(&mut self, layer: usize) -> impl IndexedParallelIterator<Item = Head<'_>> {
        let (floats, width) = (self.kv_heads * self.head_floats, self.width);
        let layer = &mut bytemuck::cast_slice_mut(&mut self.memory)[layer * floats..][..floats];
        layer.par_chunks_mut(self.head_floats).map(move |floats| Head { floats, width })
    }
}

/// All the pages of one KV head in one layer.
pub struct Head<'a> {
    floats: &'a mut [f32],
    /// Channels, rounded up to whole lines.
    pub width: usize,
}

impl Head<'_> {
    pub fn write(&mut self, page: Page, slot: usize, key: &[f32], value: &[f32]) {
        let half = PAGE_TOKENS * self.width;
        let (keys, values) = self.floats[page.0 as usize * 2 * half..].split_at_mut(half);
        for (channel, &key) in keys.chunks_exact_mut(PAGE_TOKENS).zip(key) {
            channel[slot] = key;
        }
        values[slot * self.width..][..value.len()].copy_from_slice(value);
    }

    /// `width` rows of [`PAGE_TOKENS`].
    #[inline(always)]
    pub fn keys(&self, page: Page) -> &[f32] {
        let half = PAGE_TOKENS * self.width;
        &self.floats[page.0 as usize * 2 * half..][..half]
    }

    /// [`PAGE_TOKENS`] rows of `width`.
    #[inline(always)]
    pub fn values(&self, page: Page) -> &[f32] {
        let half = PAGE_TOKENS * self.width;
        &self.floats[(page.0 as usize * 2 + 1) * half..][..half]
    }
}
