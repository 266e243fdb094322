//! The paged KV cache. The system commits its memory only as pages are first written.
//!
//! Each KV head of each layer has its own run of pages. In a page, keys are stored channel by
//! channel and values token by token, so that both of attention's products are sums of whole
//! vectors with no sum across lanes.

use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;
use std::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use baton_model::{CacheLayout, Config, DirectStore, Error, Page, PageStore, Result, Span};
use memmap2::MmapMut;
use rayon::prelude::*;

use crate::buffer::LINE;

/// Tokens in a page: one channel of a page's keys fills a cache line.
pub const PAGE_TOKENS: usize = LINE;

pub struct Cache {
    /// Steps and transfers take turns at a layer.
    layers: Vec<RwLock<MmapMut>>,
    layout: CacheLayout,
    pages: usize,
    width: usize,
}

impl Cache {
    pub fn new(config: &Config, pages: u32) -> Result<Self> {
        let page_bytes = Self::page_bytes(config);
        let bytes = page_bytes.saturating_mul(pages as usize);
        let layers = (0..config.layers)
            .map(|_| MmapMut::map_anon(bytes / config.layers).map(RwLock::new))
            .collect::<std::io::Result<_>>()
            .map_err(|cause| Error::OutOfMemory(format!("a KV cache of {bytes} bytes: {cause}")))?;
        let layout = CacheLayout {
            format: "cpu-f32".into(),
            page_tokens: PAGE_TOKENS as u32,
            head_bytes: page_bytes / config.kv_heads,
            heads: config.first_kv_head..config.first_kv_head + config.kv_heads,
        };
        let width = config.head_dim.next_multiple_of(LINE);
        Ok(Self { layers, layout, pages: pages as usize, width })
    }

    pub fn page_bytes(config: &Config) -> usize {
        let head = 2 * PAGE_TOKENS * config.head_dim.next_multiple_of(LINE);
        config.layers * config.kv_heads * head * size_of::<f32>()
    }

    pub fn checksum(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        (0..self.layers.len()).for_each(|layer| hasher.write(&self.shared(layer)));
        hasher.finish()
    }

    pub fn layer(&self, layer: usize) -> Layer<'_> {
        let memory = self.layers[layer].write().expect("no user of the cache panics");
        Layer { memory, head_floats: self.pages * 2 * PAGE_TOKENS * self.width, width: self.width }
    }

    fn shared(&self, layer: usize) -> RwLockReadGuard<'_, MmapMut> {
        self.layers[layer].read().expect("no user of the cache panics")
    }

    fn check(&self, Span { pages, heads }: &Span, bytes: usize) -> Result<()> {
        let own = &self.layout.heads;
        let fits = own.start <= heads.start
            && heads.end <= own.end
            && pages.iter().all(|page| (page.0 as usize) < self.pages)
            && bytes == pages.len() * heads.len() * self.layout.head_bytes;
        let refusal = || format!("{bytes} bytes of heads {heads:?} are no span of this cache");
        fits.then_some(()).ok_or_else(|| Error::Step(refusal()))
    }

    /// For each of a span's blocks in one layer, its place in the layer and in the span's bytes.
    fn blocks(&self, span: &Span, layer: usize) -> impl Iterator<Item = [Range<usize>; 2]> {
        let (layers, first) = (self.layers.len(), self.layout.heads.start);
        let size = self.layout.head_bytes / layers;
        span.pages.iter().enumerate().flat_map(move |(index, page)| {
            span.heads.clone().enumerate().map(move |(nth, head)| {
                let cached = (head - first) * self.pages + page.0 as usize;
                let packed = (index * layers + layer) * span.heads.len() + nth;
                [cached, packed].map(|block| block * size..(block + 1) * size)
            })
        })
    }
}

impl PageStore for Cache {
    fn layout(&self) -> &CacheLayout {
        &self.layout
    }

    fn read(&self, span: Span, bytes: &mut [u8]) -> Result<()> {
        self.check(&span, bytes.len())?;
        for layer in 0..self.layers.len() {
            let memory = self.shared(layer);
            for [cached, packed] in self.blocks(&span, layer) {
                bytes[packed].copy_from_slice(&memory[cached]);
            }
        }
        Ok(())
    }

    fn write(&self, span: Span, bytes: &[u8]) -> Result<()> {
        self.check(&span, bytes.len())?;
        for layer in 0..self.layers.len() {
            let mut memory = self.layer(layer).memory;
            for [cached, packed] in self.blocks(&span, layer) {
                memory[cached].copy_from_slice(&bytes[packed]);
            }
        }
        Ok(())
    }

    fn direct(&self) -> Option<&dyn DirectStore> {
        None
    }
}

/// One layer, locked.
pub struct Layer<'a> {
    memory: RwLockWriteGuard<'a, MmapMut>,
    head_floats: usize,
    width: usize,
}

impl Layer<'_> {
    pub fn heads(&mut self) -> impl IndexedParallelIterator<Item = Head<'_>> {
        let (floats, width) = (bytemuck::cast_slice_mut(&mut self.memory), self.width);
        floats.par_chunks_mut(self.head_floats).map(move |floats| Head { floats, width })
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
