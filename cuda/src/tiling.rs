//! Rearranges a checkpoint's weights into the layout of `kernels/layout.cuh`: panels of 64 rows,
//! interleaved, cut into blocks of 128 bytes a row, swizzled.

use baton_model::{Dtype, Error, Result, SCALE_BLOCK, Weight};

/// Rows in a panel.
pub const PANEL_ROWS: usize = 64;
/// Bytes of a row in a block.
pub const LINE: usize = 128;
/// Bytes in a block.
pub const BLOCK: usize = PANEL_ROWS * LINE;
/// A matrix is padded to whole tiles of the widest product.
const TILE_PANELS: usize = 4;

/// 64 rows of a weight. Those past its end are zero.
#[derive(Clone, Copy)]
pub struct Panel<'a> {
    weight: &'a Weight,
    first_row: usize,
}

/// The panels of weights stacked by rows.
pub fn stacked(parts: &[Weight]) -> Result<Vec<Panel<'_>>> {
    let (last, others) = parts.split_last().expect("a matrix has a part");
    if let Some(part) = others.iter().find(|part| part.values.rows % PANEL_ROWS != 0) {
        let rows = part.values.rows;
        return Err(Error::Checkpoint(format!(
            "the GPU needs projections of 64n rows, not {rows}"
        )));
    }
    let mut panels: Vec<_> =
        others.iter().flat_map(|part| run(part, 0, part.values.rows)).collect();
    let padded =
        (panels.len() + last.values.rows.div_ceil(PANEL_ROWS)).next_multiple_of(TILE_PANELS);
    panels.extend(run(last, 0, (padded - panels.len()) * PANEL_ROWS));
    Ok(panels)
}

/// The panels of a gate and an up projection, 128 rows of each in turn.
pub fn gated<'a>(gate: &'a Weight, up: &'a Weight) -> Vec<Panel<'a>> {
    let starts = (0..gate.values.rows).step_by(SCALE_BLOCK);
    starts.flat_map(|row| run(gate, row, SCALE_BLOCK).chain(run(up, row, SCALE_BLOCK))).collect()
}

fn run(weight: &Weight, first: usize, rows: usize) -> impl Iterator<Item = Panel<'_>> {
    (first..first + rows).step_by(PANEL_ROWS).map(move |first_row| Panel { weight, first_row })
}

fn interleaved(row: usize) -> usize {
    (row & !30) | (row & 6) << 2 | (row & 24) >> 2
}

impl Panel<'_> {
    pub fn fp8(&self) -> bool {
        self.weight.values.dtype == Dtype::Fp8
    }

    /// Blocks in the panel.
    pub fn depth(&self) -> Result<usize> {
        let (cols, size) = (self.weight.values.cols, self.weight.values.dtype.size());
        if cols * size % LINE != 0 {
            let (dtype, unit) = (self.weight.values.dtype, LINE / size);
            return Err(Error::Checkpoint(format!(
                "the GPU needs {dtype:?} weights of {unit}n columns, not {cols}"
            )));
        }
        Ok(cols * size / LINE)
    }

    /// Fills `blocks`, which has the panel's size.
    pub fn write(&self, blocks: &mut [u8]) {
        let row_bytes = blocks.len() / PANEL_ROWS;
        let blocks = blocks.as_chunks_mut::<BLOCK>().0;
        for offset in 0..PANEL_ROWS {
            let (line, start) = (interleaved(offset), (self.first_row + offset) * row_bytes);
            let row = self.weight.values.bytes.get(start..start + row_bytes).unwrap_or_default();
            let mut lines = row.as_chunks::<LINE>().0.iter();
            for block in blocks.iter_mut() {
                let to = block.as_chunks_mut::<LINE>().0[line].as_chunks_mut::<16>().0;
                let from = lines.next().unwrap_or(&[0; LINE]).as_chunks::<16>().0;
                for (piece, bytes) in from.iter().enumerate() {
                    to[(piece ^ line) % 8] = *bytes;
                }
            }
        }
    }

    /// The scale of each block, for FP8.
    pub fn scales(&self) -> impl Iterator<Item = f32> {
        let depth = if self.fp8() { self.weight.values.cols / SCALE_BLOCK } else { 0 };
        let first = self.first_row / SCALE_BLOCK * depth;
        (first..first + depth).map(|index| self.weight.scales.get(index).copied().unwrap_or(0.0))
    }
}
