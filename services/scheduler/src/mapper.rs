//! The index mapper: each sequence that holds pages has a row of the device's page table, from a
//! bounded set. With none free the answer is [`Saturated`], which is no failure.

use baton_model::Row;

/// There is no room now. Nothing was taken, and the caller may try again once something is freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Saturated {
    Rows,
    Pages,
}

/// The right to a row. It is given back by value, so only once.
#[derive(Debug)]
pub struct RowLease(Tenancy);

/// Names one lease of a row, and no later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tenancy {
    pub row: Row,
    generation: u32,
}

impl RowLease {
    pub fn tenancy(&self) -> Tenancy {
        self.0
    }
}

pub struct IndexMapper {
    /// The next tenancy of each free row.
    free: Vec<Tenancy>,
}

impl IndexMapper {
    pub fn new(rows: u32) -> Self {
        Self { free: (0..rows).rev().map(|row| Tenancy { row: Row(row), generation: 0 }).collect() }
    }

    pub fn free(&self) -> u32 {
        self.free.len() as u32
    }

    pub fn acquire(&mut self) -> Result<RowLease, Saturated> {
        self.free.pop().map(RowLease).ok_or(Saturated::Rows)
    }

    pub fn release(&mut self, RowLease(Tenancy { row, generation }): RowLease) {
        self.free.push(Tenancy { row, generation: generation.wrapping_add(1) });
    }
}
