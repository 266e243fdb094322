//! The cache, or the recurrent states, as transfers see it: through host memory, through CUDA IPC, or through NCCL.

mod lane;
mod pair;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use baton_model::{
    CacheLayout, Config, DirectStore, Error, Page, PageStore, Pair, RemoteCache, Result, Span,
};

use self::lane::{Geometry, Lane, Side};
use crate::driver::{Buffer, Communicator, Gpu, Mapped, Pinned};
use crate::kernels::constants::{PAGE_TOKENS, STATE_BYTES};
use crate::program::Setting;
use crate::shapes::layer_page_bytes;
use crate::workspace::Space;

/// Copies that may run at once.
const LANES: usize = 4;
const STAGING_BYTES: usize = 8 << 20;
/// Lies behind the last page, for a peer's probe to find.
const SEAL: u32 = 0x6261_746e;

struct Shared {
    gpu: Gpu,
    config: Config,
    cache: Arc<Buffer>,
    geometry: Geometry,
    lanes: Vec<Mutex<(Lane, Pinned)>>,
    turn: AtomicUsize,
}

impl Shared {
    fn side<'a>(&self, span: &Span<'a>) -> Result<Side<'a>> {
        self.geometry.side(self.cache.address(), span)
    }

    /// The first that is free, which is the likeliest to be warm, or else each in turn.
    fn lane(&self) -> MutexGuard<'_, (Lane, Pinned)> {
        self.lanes.iter().find_map(|lane| lane.try_lock().ok()).unwrap_or_else(|| {
            let turn = self.turn.fetch_add(1, Ordering::Relaxed);
            self.lanes[turn % LANES].lock().expect("no holder panics")
        })
    }

    /// Room for a run, which is at least one layer of a page.
    fn staging_bytes(geometry: &Geometry, wanted: usize) -> usize {
        wanted.max(geometry.heads * geometry.head_bytes)
    }
}

pub struct Store {
    shared: Arc<Shared>,
    layout: CacheLayout,
}

impl Store {
    pub fn of_pages(gpu: &Gpu, setting: &Setting) -> Result<Self> {
        let Config { layers, first_kv_head: first_head, kv_heads: heads, head_dim, .. } =
            setting.config;
        let head_bytes = layer_page_bytes(&setting.config, setting.fp8_cache) / heads;
        let geometry = Geometry { layers, pages: setting.pages, first_head, heads, head_bytes };
        let element = if setting.fp8_cache { "fp8" } else { "bf16" };
        let format = format!("{element} in swizzled heads of {head_dim}");
        Self::new(gpu, setting, Space::Cache, geometry, format, PAGE_TOKENS)
    }

    /// Its pages are slots, and its heads are value heads.
    pub fn of_states(gpu: &Gpu, setting: &Setting) -> Result<Self> {
        let shape = setting.config.recurrent;
        let shape = shape.ok_or_else(|| Error::Step("the model has no recurrent state".into()))?;
        let geometry = Geometry {
            layers: shape.layers,
            pages: setting.state_slots,
            first_head: shape.first_key_head * shape.group(),
            heads: shape.value_heads,
            head_bytes: STATE_BYTES,
        };
        Self::new(gpu, setting, Space::States, geometry, "f32 as a product's sums".into(), 0)
    }

    fn new(
        gpu: &Gpu,
        setting: &Setting,
        space: Space,
        geometry: Geometry,
        format: String,
        page_tokens: u32,
    ) -> Result<Self> {
        let Geometry { layers, first_head, heads, head_bytes, .. } = geometry;
        let cache = setting.workspace.get(space).clone();
        cache.put(geometry.bytes(), &[SEAL])?;
        gpu.wait()?;
        let lane = |_| {
            let lane = Lane::new(gpu, &setting.config)?;
            let staging = Pinned::new(&lane.gpu, Shared::staging_bytes(&geometry, STAGING_BYTES))?;
            Ok(Mutex::new((lane, staging)))
        };
        let lanes = (0..LANES).map(lane).collect::<Result<_>>()?;
        let layout = CacheLayout {
            format,
            page_tokens,
            head_bytes: layers * head_bytes,
            heads: first_head..first_head + heads,
        };
        let shared = Shared {
            gpu: gpu.clone(),
            config: setting.config.clone(),
            cache,
            geometry,
            lanes,
            turn: 0.into(),
        };
        Ok(Self { shared: Arc::new(shared), layout })
    }

    fn side_of_size<'a>(&self, span: &Span<'a>, bytes: usize) -> Result<Side<'a>> {
        let size = span.pages.len() * span.heads.len() * self.layout.head_bytes;
        if bytes != size {
            return Err(Error::Step(format!("the pages have {size} bytes, not {bytes}")));
        }
        self.shared.side(span)
    }
}

impl PageStore for Store {
    fn layout(&self) -> &CacheLayout {
        &self.layout
    }

    fn read(&self, span: Span, bytes: &mut [u8]) -> Result<()> {
        let cache = self.side_of_size(&span, bytes.len())?;
        let (lane, staging) = &*self.shared.lane();
        self.shared.geometry.runs(&span, STAGING_BYTES).try_for_each(|run| {
            lane.copy(&run, cache, Side::Packed(staging.address()))?;
            lane.finish()?;
            bytes[run.bytes()].copy_from_slice(&staging.as_slice()[..run.bytes().len()]);
            Ok(())
        })
    }

    fn write(&self, span: Span, bytes: &[u8]) -> Result<()> {
        let cache = self.side_of_size(&span, bytes.len())?;
        let (lane, staging) = &mut *self.shared.lane();
        self.shared.geometry.runs(&span, STAGING_BYTES).try_for_each(|run| {
            staging.as_mut_bytes()[..run.bytes().len()].copy_from_slice(&bytes[run.bytes()]);
            lane.copy(&run, Side::Packed(staging.address()), cache)?;
            lane.finish()
        })
    }

    fn direct(&self) -> Option<&dyn DirectStore> {
        Some(self)
    }
}

impl DirectStore for Store {
    fn export(&self) -> Result<Vec<u8>> {
        Ok([bytemuck::bytes_of(&self.shared.geometry), &self.shared.cache.export()?].concat())
    }

    fn attach(&self, exported: &[u8]) -> Result<Box<dyn RemoteCache>> {
        let refused = |cause: &str| Error::Device(format!("the peer's cache {cause}"));
        let (geometry, handle) = exported
            .split_at_checked(size_of::<Geometry>())
            .ok_or_else(|| refused("is not described"))?;
        let (geometry, own): (Geometry, _) =
            (bytemuck::pod_read_unaligned(geometry), self.shared.geometry);
        if (geometry.layers, geometry.head_bytes) != (own.layers, own.head_bytes) {
            return Err(refused("has another shape"));
        }
        let mapped = Mapped::open(&self.shared.gpu.aside()?, handle)?;
        if mapped.read(geometry.bytes())? != SEAL {
            return Err(refused("cannot be read"));
        }
        Ok(Box::new(Remote { shared: self.shared.clone(), mapped, geometry }))
    }

    fn invite(&self) -> Result<Vec<u8>> {
        Communicator::invitation()
    }

    fn join(
        &self,
        invitation: &[u8],
        sends: bool,
        broken: Arc<AtomicBool>,
    ) -> Result<Box<dyn Pair>> {
        Ok(Box::new(pair::Nccl::join(self.shared.clone(), invitation, sends, broken)?))
    }
}

struct Remote {
    shared: Arc<Shared>,
    mapped: Mapped,
    geometry: Geometry,
}

impl RemoteCache for Remote {
    fn pull(&self, from: Span, to: &[Page]) -> Result<()> {
        if from.pages.len() != to.len() {
            return Err(Error::Step(format!(
                "{} pages do not go into {}",
                from.pages.len(),
                to.len()
            )));
        }
        let theirs = self.geometry.side(self.mapped.address, &from)?;
        let ours = self.shared.side(&Span { pages: to, heads: from.heads.clone() })?;
        let (lane, _) = &*self.shared.lane();
        let queued =
            self.geometry.runs(&from, usize::MAX).try_for_each(|run| lane.copy(&run, theirs, ours));
        queued.and(lane.finish())
    }
}
