//! Puts a step's steerings in host memory, from where `kernels/sample.cu` reads them.

use baton_model::{Result, Steering};
use bytemuck::cast_slice_mut;

use crate::driver::{Gpu, Pinned};

/// Words in the kernel's record of a read.
const RECORD: usize = 5;

fn bytes(reads: usize, steerings: &[Steering]) -> usize {
    let lists = |one: &Steering| one.allowed.len() + one.repeated.len() + 2 * one.offsets.len();
    4 * (RECORD * reads + steerings.iter().map(lists).sum::<usize>())
}

/// Each is twice the last or more. None is freed, as that would wait for the steps in flight.
#[derive(Default)]
pub struct Steerings(Vec<Pinned>);

impl Steerings {
    /// Whether they can be written without pinning more memory.
    pub fn has_room(&self, reads: usize, steerings: &[Steering]) -> bool {
        self.0.last().is_some_and(|last| last.as_slice::<u8>().len() >= bytes(reads, steerings))
    }

    /// Returns the address of a record for each of `reads`, which their lists follow.
    pub fn write(&mut self, gpu: &Gpu, reads: usize, steerings: &[Steering]) -> Result<u64> {
        if !self.has_room(reads, steerings) {
            let bytes = bytes(reads, steerings).next_power_of_two().max(1 << 20);
            self.0.push(Pinned::new(gpu, bytes)?);
        }
        let memory = self.0.last_mut().expect("one was just added");
        let (words, mut end): (&mut [u32], _) =
            (cast_slice_mut(memory.as_mut_bytes()), RECORD * reads);
        words[..end].fill(0);
        for steering in steerings {
            let offsets = steering.offsets.iter().flat_map(|&(token, by)| [token, by.to_bits()]);
            let [allowed, repeated, offsets] =
                [&steering.allowed, &steering.repeated, &offsets.collect()].map(|list| {
                    let start = end;
                    end += list.len();
                    words[start..end].copy_from_slice(list);
                    if list.is_empty() { 0 } else { start as u32 }
                });
            let (count, repetition) =
                (steering.offsets.len() as u32, steering.repetition.to_bits());
            words[RECORD * steering.read as usize..][..RECORD]
                .copy_from_slice(&[allowed, repeated, offsets, count, repetition]);
        }
        Ok(memory.address())
    }
}
