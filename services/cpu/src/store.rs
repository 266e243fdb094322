//! Memory that outlasts steps and that transfers may reach: a block for each layer, head and page.
//! The system commits it only as it is first written.

use std::hash::Hasher;
use std::ops::Range;
use std::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use baton_model::{CacheLayout, DirectStore, Error, PageStore, Result, Span};
use memmap2::MmapMut;
use rayon::prelude::*;

pub struct Store {
    /// Steps and transfers take turns at a layer.
    layers: Vec<RwLock<MmapMut>>,
    layout: CacheLayout,
    pages: usize,
}

impl Store {
    pub fn new(layout: CacheLayout, layers: usize, pages: usize) -> Result<Self> {
        let bytes = (layout.head_bytes * layout.heads.len()).saturating_mul(pages);
        let layers = (0..layers)
            .map(|_| MmapMut::map_anon(bytes / layers).map(RwLock::new))
            .collect::<std::io::Result<_>>()
            .map_err(|cause| Error::OutOfMemory(format!("a cache of {bytes} bytes: {cause}")))?;
        Ok(Self { layers, layout, pages })
    }

    pub fn hash(&self, hasher: &mut impl Hasher) {
        (0..self.layers.len()).for_each(|layer| hasher.write(&self.shared(layer)));
    }

    pub fn layer(&self, layer: usize) -> Layer<'_> {
        let memory = self.layers[layer].write().expect("no user of the cache panics");
        Layer { memory, heads: self.layout.heads.len() }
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

impl PageStore for Store {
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
    heads: usize,
}

impl Layer<'_> {
    /// For each head, its blocks of all pages.
    pub fn heads(&mut self) -> impl IndexedParallelIterator<Item = &mut [f32]> {
        let floats: &mut [f32] = bytemuck::cast_slice_mut(&mut self.memory);
        floats.par_chunks_mut(floats.len() / self.heads)
    }
}
