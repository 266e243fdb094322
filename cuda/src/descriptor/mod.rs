//! Turns a step into what `kernels/step.cuh` reads: its tokens and reads, and attention cut into
//! pieces of work. The page table stays on the host; a step carries the rows that it uses.

mod chunks;
mod records;
mod runs;
mod splits;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;

use baton_model::{Chunk, Config, Input, Limits, Pick, Sampling, Step};
use bytemuck::{bytes_of, cast_slice};

pub use self::chunks::Longer;
use self::chunks::{StateChunk, StateChunks};
pub use self::records::{Answer, RECORD_BYTES};
use self::records::{Header, Read, Run, Split, Tile, Token};
pub use self::runs::{Runs, head_tiles};
use self::splits::PART_ROUNDS;
use crate::kernels::constants::{LATENT_ROWS, PAGE_TOKENS};
use crate::shapes::prefill_tile;

/// The sizes from which every launch of a step is planned. The kernels take their true counts from
/// the descriptor, so a graph planned for larger sizes serves too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Sizes {
    pub tokens: usize,
    pub reads: usize,
    /// Tokens up to the last whose attention comes in splits.
    pub split_tokens: usize,
    /// Those of lone tokens, and those of all.
    pub splits: usize,
    pub results: usize,
    pub tiles: usize,
    /// Tokens that each rank of a group makes room for in an exchange.
    pub slots: usize,
    /// The entries of the page list from the first that a longer chunk uses.
    pub prefill_pages: [usize; 2],
    /// Counted only for a recurrent model.
    pub longer: Longer,
}

/// The number of tokens for which a graph that serves `tokens` is planned.
pub fn bucket(tokens: usize) -> usize {
    tokens.next_power_of_two().min(tokens.next_multiple_of(128))
}

/// What a step's attention has to do, for one head of one layer.
#[derive(Clone, Copy, Default)]
pub struct Keys {
    /// Keys that lone tokens read.
    pub decoded: usize,
    /// Pairs of a query and a key in longer chunks.
    pub prefilled: usize,
}

/// Builds descriptors, one step at a time.
pub struct Descriptor {
    group: u32,
    tile_rows: u32,
    /// Splits or tiles that give every multiprocessor one.
    wave: usize,
    table: Vec<Vec<u32>>,
    tokens: Vec<Token>,
    reads: Vec<Read>,
    splits: Vec<Split>,
    tiles: Vec<Tile>,
    read_tiles: Vec<Tile>,
    /// A latent model has these in place of splits and tiles.
    runs: Option<Runs>,
    pub chunks: Option<StateChunks>,
    pages: Vec<u32>,
    steered: bool,
    pub keys: Keys,
}

impl Descriptor {
    pub fn new(config: &Config, multiprocessors: usize) -> Self {
        Self {
            group: if config.latent.is_some() {
                1
            } else {
                (config.heads / config.kv_heads) as u32
            },
            tile_rows: prefill_tile(config).0 as u32,
            wave: (multiprocessors / config.kv_heads).max(1),
            table: Vec::new(),
            tokens: Vec::new(),
            reads: Vec::new(),
            splits: Vec::new(),
            tiles: Vec::new(),
            read_tiles: Vec::new(),
            runs: config.latent.map(|_| Runs::new(config.heads, multiprocessors)),
            chunks: config.recurrent.map(|_| StateChunks::default()),
            pages: Vec::new(),
            steered: false,
            keys: Keys::default(),
        }
    }

    /// The most rows in the results of a latent model's runs, whose blocks are at most a wave.
    pub fn max_run_results(&self) -> usize {
        2 * self.wave * LATENT_ROWS
    }

    /// The size of the largest descriptor.
    pub fn max_bytes(&self, limits: &Limits) -> usize {
        let (rows, tokens) = (limits.rows as usize, limits.step_tokens as usize);
        size_of::<Header>()
            + size_of::<Read>() * limits.step_reads as usize
            + size_of::<Token>() * tokens
            + size_of::<Split>() * self.max_splits(rows)
            + size_of::<Tile>()
                * 2
                * (rows + tokens / (self.tile_rows / self.group) as usize + PART_ROUNDS * self.wave)
            + size_of::<Run>() * self.runs.as_ref().map_or(0, |runs| runs.most(tokens))
            + size_of::<StateChunk>() * rows
            + size_of::<u32>() * rows * limits.context.div_ceil(PAGE_TOKENS) as usize
    }

    pub fn describe(&mut self, step: &Step) -> Sizes {
        self.tokens.clear();
        self.reads.clear();
        self.splits.clear();
        self.tiles.clear();
        self.pages.clear();
        (self.keys, self.steered) = (Keys::default(), step.steered);
        let lone = || step.chunks.iter().filter(|chunk| chunk.tokens() == 1);
        let pages: u32 = lone().map(|chunk| chunk.end().div_ceil(PAGE_TOKENS)).sum();
        let split_pages = pages.div_ceil(self.split_goal(lone().count()) as u32);
        step.chunks.iter().for_each(|chunk| self.add(chunk, split_pages));
        self.splits.sort_unstable_by_key(|split| Reverse(split.pages));
        self.tiles.sort_by_key(|tile| Reverse(tile.keys(self.group)));
        let results = self.split_last_tiles();
        self.runs.iter_mut().for_each(Runs::cut);
        for read in &self.reads {
            self.tokens[read.token as usize].is_read = 1;
        }
        self.read_tiles.clear();
        self.read_tiles.extend(self.tiles.iter().filter(|tile| {
            self.tokens[tile.tokens(self.group)].iter().any(|token| token.is_read == 1)
        }));
        Sizes {
            tokens: self.tokens.len(),
            reads: self.reads.len(),
            split_tokens: self
                .tokens
                .iter()
                .rposition(|token| token.splits > 0)
                .map_or(0, |last| last + 1),
            results,
            splits: self.splits.len(),
            tiles: self.tiles.len(),
            slots: bucket(self.tokens.len().max(step.group_tokens as usize).max(1)),
            prefill_pages: [
                self.tiles
                    .iter()
                    .map(|tile| tile.first_page as usize)
                    .min()
                    .unwrap_or(self.pages.len()),
                self.pages.len(),
            ],
            longer: self.chunks.as_mut().map(|chunks| chunks.describe(step)).unwrap_or_default(),
        }
    }

    fn add(&mut self, chunk: &Chunk, split_pages: u32) {
        let Chunk { row, cached, .. } = *chunk;
        self.table.resize(self.table.len().max(row.0 as usize + 1), Vec::new());
        let pages = &mut self.table[row.0 as usize];
        pages.truncate(chunk.first_new_page(PAGE_TOKENS));
        pages.extend(chunk.new_pages.iter().map(|page| page.0));
        let (first_token, first_page) = (self.tokens.len() as u32, self.pages.len() as u32);
        self.pages.extend_from_slice(pages);

        let (count, end, first_split) = (chunk.tokens(), chunk.end(), self.splits.len() as u32);
        match count {
            1 => self.keys.decoded += end as usize,
            _ => self.keys.prefilled += count as usize * (cached + end + 1) as usize / 2,
        }
        if let Some(runs) = &mut self.runs {
            runs.add(first_token, cached..end, first_page);
        } else if count == 1 {
            self.add_splits(first_token, cached, first_page, split_pages);
        } else {
            self.add_tiles(first_token, cached, first_page, count);
        }

        let ids = match &chunk.input {
            Input::Tokens(ids) => ids.as_slice(),
            Input::Sampled => &[!row.0],
        };
        let splits = self.splits.len() as u32 - first_split;
        self.tokens.extend(ids.iter().zip(cached..).map(|(&id, position)| {
            let (page, ends_chunk) =
                (self.pages[(first_page + position / PAGE_TOKENS) as usize], position + 1 == end);
            Token {
                id,
                position,
                page,
                ends_chunk: ends_chunk.into(),
                is_read: 0,
                alone: (count == 1).into(),
                padding: 0,
                first_split,
                splits,
            }
        }));
        self.reads.extend(chunk.reads.iter().map(|read| {
            let (given, sampling) = match read.pick {
                Pick::Sample(sampling) => (-1, sampling),
                Pick::Given(id) => (id as i32, Sampling::GREEDY),
            };
            Read {
                noise_key: sampling.key(cached + read.offset),
                token: first_token + read.offset,
                row: row.0,
                given,
                logprobs: read.logprobs.map_or(-1, i32::from),
                temperature: sampling.temperature,
                top_p: sampling.top_p,
                min_p: sampling.min_p,
                top_k: sampling.top_k,
            }
        }));
    }

    /// Writes the last step described, for a copy to the device address `base`. Returns its size.
    pub fn write(&self, to: &mut [u8], base: u64, answers: u64) -> usize {
        let mut end = size_of::<Header>();
        // Reads go first, as only they need eight-byte alignment.
        let arrays: [&[u8]; 8] = [
            cast_slice(&self.reads),
            cast_slice(&self.tokens),
            cast_slice(&self.splits),
            cast_slice(&self.tiles),
            cast_slice(&self.read_tiles),
            self.runs.as_ref().map_or(&[], |runs| cast_slice(&runs.all)),
            self.chunks.as_ref().map_or(&[], |chunks| cast_slice(&chunks.all)),
            cast_slice(&self.pages),
        ];
        let arrays = arrays.map(|bytes| {
            let start = end;
            end += bytes.len();
            to[start..end].copy_from_slice(bytes);
            base + start as u64
        });
        let counts = [
            self.tokens.len(),
            self.reads.len(),
            self.splits.len(),
            self.tiles.len(),
            self.read_tiles.len(),
            self.chunks.as_ref().map_or(0, |chunks| chunks.lone),
            self.steered.into(),
            0,
        ];
        let header = Header { counts: counts.map(|count| count as u32), arrays, answers };
        to[..size_of::<Header>()].copy_from_slice(bytes_of(&header));
        end
    }
}
