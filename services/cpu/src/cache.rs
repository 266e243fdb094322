//! The paged KV cache. In a page, keys are stored channel by channel and values token by token, so
//! that both of attention's products are sums of whole vectors with no sum across lanes.

use baton_model::{CacheLayout, Config, Page, Result};

use crate::buffer::LINE;
use crate::store::Store;

/// Tokens in a page: one channel of a page's keys fills a cache line.
pub const PAGE_TOKENS: usize = LINE;

pub fn cache(config: &Config, pages: u32) -> Result<Store> {
    let layout = CacheLayout {
        format: "cpu-f32".into(),
        page_tokens: PAGE_TOKENS as u32,
        head_bytes: page_bytes(config) / config.kv_heads,
        heads: config.first_kv_head..config.first_kv_head + config.kv_heads,
    };
    Store::new(layout, config.layers, pages as usize)
}

pub fn page_bytes(config: &Config) -> usize {
    let head = 2 * PAGE_TOKENS * config.head_dim.next_multiple_of(LINE);
    config.layers * config.kv_heads * head * size_of::<f32>()
}

/// All the pages of one KV head in one layer.
pub struct Head<'a> {
    floats: &'a mut [f32],
    /// Channels, rounded up to whole lines.
    pub width: usize,
}

impl<'a> Head<'a> {
    pub fn new(floats: &'a mut [f32], config: &Config) -> Self {
        Self { floats, width: config.head_dim.next_multiple_of(LINE) }
    }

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
