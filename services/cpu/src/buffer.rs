//! Workspace for activations: aligned for any vector, set aside once and reused by every step.

use baton_model::{Error, Result};

/// Floats in a cache line, and in the widest vector.
pub const LINE: usize = 16;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([f32; LINE]);

#[derive(Default)]
pub struct Buffer {
    lines: Vec<Line>,
    /// Tests hold every step to what was planned.
    #[cfg(test)]
    reserved: Option<usize>,
}

impl Buffer {
    /// Sets `len` floats aside without touching them.
    pub fn reserve(&mut self, len: usize) -> Result<()> {
        #[cfg(test)]
        self.reserved.replace(len);
        self.lines.try_reserve_exact(len.div_ceil(LINE)).map_err(|cause| {
            Error::OutOfMemory(format!("a workspace of {} bytes: {cause}", len * size_of::<f32>()))
        })
    }

    /// The first `len` floats, holding whatever was last written there.
    pub fn first(&mut self, len: usize) -> &mut [f32] {
        #[cfg(test)]
        assert!(self.reserved.is_none_or(|reserved| len <= reserved), "a workspace overflows");
        let lines = len.div_ceil(LINE).max(self.lines.len());
        self.lines.resize(lines, Line([0.0; LINE]));
        &mut bytemuck::cast_slice_mut(&mut self.lines)[..len]
    }

    /// All that has been written.
    pub fn all(&self) -> &[f32] {
        bytemuck::cast_slice(&self.lines)
    }
}
