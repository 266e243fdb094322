//! Cuts attention into work: a lone token's pages into splits for `kernels/decode.cu`, and a longer
//! chunk's rows into tiles for `kernels/prefill.cu`.

use super::Descriptor;
use super::records::{Split, Tile};
use crate::kernels::constants::PAGE_TOKENS;

/// The fewest keys in a part of a tile. Starting and joining a part costs about half as many. It is
/// over a tile's rows and a stage's keys together, so that every row sees some key of the last part.
const PART_KEYS: u32 = 512;
/// The most rounds of tiles' parts in a step.
pub(super) const PART_ROUNDS: usize = 4;

impl Descriptor {
    /// Into how many equal splits the pages of so many lone tokens are cut. A few tokens leave half
    /// of each multiprocessor to the kernel that follows.
    pub(super) fn split_goal(&self, lone_tokens: usize) -> usize {
        self.wave * if lone_tokens <= 8 { 1 } else { 2 }
    }

    /// The most splits that so many lone tokens can have: each may end in a short one.
    pub fn max_splits(&self, lone_tokens: usize) -> usize {
        (self.split_goal(lone_tokens) + lone_tokens).saturating_sub(1)
    }

    /// The same with those of longer chunks.
    pub fn max_results(&self, lone_tokens: usize) -> usize {
        self.max_splits(lone_tokens)
            + PART_ROUNDS * self.wave * (self.tile_rows / self.group) as usize
    }

    /// For a lone token, whose pages end the list.
    pub(super) fn add_splits(
        &mut self,
        first_token: u32,
        cached: u32,
        first_page: u32,
        split_pages: u32,
    ) {
        let (total, first_split) = (self.pages.len() as u32 - first_page, self.splits.len() as u32);
        let splits = total.div_ceil(split_pages);
        self.splits.extend((0..splits).map(|split| {
            let (first, next) = (total * split / splits, total * (split + 1) / splits);
            let (first_key, first_page) = (first * PAGE_TOKENS, first_page + first);
            Split {
                index: first_split + split,
                token: first_token,
                position: cached,
                first_key,
                first_page,
                pages: next - first,
            }
        }));
    }

    pub(super) fn add_tiles(&mut self, first_token: u32, cached: u32, first_page: u32, count: u32) {
        let (rows, most) = (count * self.group, self.tile_rows / self.group * self.group);
        self.tiles.extend((0..rows).step_by(most as usize).map(|first_row| Tile {
            first_token,
            cached,
            first_row,
            rows: most.min(rows - first_row),
            part: 0,
            parts: 1,
            first_page,
        }));
    }

    /// Tiles deep in a long context cost much and all the same, so a last round that is not full
    /// wastes much. Its tiles are cut by their keys to fill it. Returns the count of all results.
    pub(super) fn split_last_tiles(&mut self) -> usize {
        let (left, mut results) = (self.tiles.len() % self.wave, self.splits.len() as u32);
        let keys = self.tiles.last().map_or(0, |tile| tile.keys(self.group));
        let rounds = |parts: u32| (left * parts as usize).div_ceil(self.wave);
        let choices = (2..=keys / PART_KEYS).take_while(|&parts| rounds(parts) <= PART_ROUNDS);
        let cost = |&parts: &u32| rounds(parts) as u32 * (keys / parts + PART_KEYS / 2);
        if let Some(parts) = choices.min_by_key(cost).filter(|parts| cost(parts) < keys) {
            for tile in self.tiles.split_off(self.tiles.len() - left) {
                self.tiles.extend((0..parts).map(|part| Tile { part, parts, ..tile }));
                for token in &mut self.tokens[tile.tokens(self.group)] {
                    (token.first_split, token.splits) = (results, parts);
                    results += parts;
                }
            }
        }
        results as usize
    }
}
