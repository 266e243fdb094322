//! A stream beside the steps', on which `kernels/pages.cu` copies pages.

use std::ops::Range;

use baton_model::{Config, Error, Page, Result, Span};
use bytemuck::{Pod, Zeroable};

use crate::driver::{Arguments, Gpu, Grid};
use crate::kernels::constants::{COPIED_BYTES, LISTED_PAGES, PLAIN_THREADS};
use crate::kernels::{Library, Module};

/// The shape of a cache, this rank's or a peer's.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Geometry {
    pub layers: usize,
    pub pages: usize,
    pub first_head: usize,
    pub heads: usize,
    /// Bytes of one head of one page in one layer.
    pub head_bytes: usize,
}

impl Geometry {
    pub fn bytes(&self) -> usize {
        self.layers * self.pages * self.heads * self.head_bytes
    }

    /// A span of the cache at `address`, if it has all of it.
    pub fn side<'a>(&self, address: u64, span: &Span<'a>) -> Result<Side<'a>> {
        let held = self.first_head..self.first_head + self.heads;
        if span.heads.is_empty() || span.heads.start < held.start || span.heads.end > held.end {
            return Err(Error::Step(format!("heads {:?} are not among {held:?}", span.heads)));
        } else if let Some(page) = span.pages.iter().find(|page| page.0 as usize >= self.pages) {
            return Err(Error::Step(format!(
                "page {} is outside the cache of {}",
                page.0, self.pages
            )));
        }
        let first = address + ((span.heads.start - held.start) * self.head_bytes) as u64;
        let page_bytes = self.heads * self.head_bytes;
        Ok(Side::Cache { first, pages: span.pages, strides: [page_bytes, self.pages * page_bytes] })
    }

    /// A span's units, which are its pages' layers, in runs of at most `bytes` or else one unit.
    pub fn runs(&self, span: &Span, bytes: usize) -> impl Iterator<Item = Run> + use<> {
        let (geometry, heads, units) = (*self, span.heads.len(), span.pages.len() * self.layers);
        let most =
            (bytes / (heads * self.head_bytes).max(1)).clamp(1, (LISTED_PAGES - 1) * self.layers);
        (0..units).step_by(most).map(move |first| Run {
            geometry,
            heads,
            units: first..units.min(first + most),
        })
    }
}

/// One end of a copy.
#[derive(Clone, Copy)]
pub enum Side<'a> {
    Cache {
        first: u64,
        pages: &'a [Page],
        strides: [usize; 2],
    },
    /// A run's units, one after another from an address.
    Packed(u64),
}

/// What one launch copies.
pub struct Run {
    geometry: Geometry,
    heads: usize,
    units: Range<usize>,
}

impl Run {
    /// Where it lies in the span's bytes.
    pub fn bytes(&self) -> Range<usize> {
        let unit = self.heads * self.geometry.head_bytes;
        self.units.start * unit..self.units.end * unit
    }
}

pub struct Lane {
    pub gpu: Gpu,
    library: Library,
}

impl Lane {
    pub fn new(gpu: &Gpu, config: &Config) -> Result<Self> {
        let gpu = gpu.aside()?;
        let mut library = Library::new(&gpu, config);
        library.require([Module::Pages].into_iter())?;
        Ok(Self { library, gpu })
    }

    /// Queues a copy.
    pub fn copy(&self, run: &Run, from: Side, to: Side) -> Result<()> {
        let Geometry { layers, head_bytes, .. } = run.geometry;
        let mut arguments = Arguments::<1024>::new();
        for side in [from, to] {
            let (first, strides, pages) = match side {
                Side::Packed(first) => (first, [run.heads * head_bytes, 0], &[][..]),
                Side::Cache { first, pages, strides } => {
                    (first, strides, &pages[run.units.start / layers..])
                }
            };
            arguments = arguments.wide([first]).wide(strides.map(|bytes| bytes as u64 / 16));
            arguments = arguments.array(LISTED_PAGES, pages.iter().map(|page| page.0));
        }
        let (units, unit_bytes) = (run.units.len(), run.heads * head_bytes);
        let whole_pages = if units % layers == 0 { units / layers } else { 0 };
        let arguments = arguments
            .int(run.units.start % layers)
            .int(layers)
            .int(unit_bytes / 16)
            .int(whole_pages);
        let grid = Grid {
            blocks: units * unit_bytes.div_ceil(COPIED_BYTES),
            threads: PLAIN_THREADS,
            shared_bytes: 0,
            spread: false,
        };
        self.library.get((Module::Pages, 0)).launch(grid, arguments, false)
    }

    pub fn finish(&self) -> Result<()> {
        self.gpu.wait()
    }
}
