//! A step laid out flat, and what the device remembers of each row between steps.

use std::ops::Range;

use baton_model::{Input, Limits, Page, Pick, Picked, Read, Row, Snapshots, Step};

use crate::cache::PAGE_TOKENS;

/// One new token.
#[derive(Clone, Copy)]
pub struct Token {
    pub id: u32,
    pub row: Row,
    pub position: usize,
}

#[derive(Default)]
pub struct Batch {
    pub tokens: Vec<Token>,
    /// Each chunk's range of `tokens`.
    pub chunks: Vec<Range<usize>>,
    /// Each chunk's.
    pub snapshots: Vec<Snapshots>,
    /// Each read with the index of its token.
    pub reads: Vec<(usize, Read)>,
    row_pages: usize,
    page_table: Vec<Page>,
    last_sampled: Vec<u32>,
}

impl Batch {
    pub fn new(limits: &Limits) -> Self {
        let (rows, row_pages) = (limits.rows as usize, Self::row_pages(limits));
        let page_table = vec![Page(0); rows * row_pages];
        Self { row_pages, page_table, last_sampled: vec![0; rows], ..Self::default() }
    }

    pub fn bytes(limits: &Limits) -> usize {
        limits.rows as usize * Self::row_pages(limits) * size_of::<Page>()
    }

    fn row_pages(limits: &Limits) -> usize {
        (limits.context as usize).div_ceil(PAGE_TOKENS)
    }

    pub fn begin(&mut self, step: &Step) {
        self.tokens.clear();
        self.chunks.clear();
        self.snapshots.clear();
        self.reads.clear();
        for chunk in &step.chunks {
            let (row, start) = (chunk.row, self.tokens.len());
            let ids = match &chunk.input {
                Input::Tokens(ids) => ids,
                Input::Sampled => std::slice::from_ref(&self.last_sampled[row.0 as usize]),
            };
            let positions = chunk.cached as usize..;
            self.tokens.extend(ids.iter().zip(positions).map(|(&id, position)| Token {
                id,
                row,
                position,
            }));
            self.chunks.push(start..self.tokens.len());
            self.snapshots.push(chunk.snapshots);
            self.reads.extend(chunk.reads.iter().map(|&read| (start + read.offset as usize, read)));

            let first = row.0 as usize * self.row_pages + chunk.first_new_page(PAGE_TOKENS as u32);
            self.page_table[first..][..chunk.new_pages.len()].copy_from_slice(&chunk.new_pages);
        }
    }

    /// The pages of a token's sequence, up to its own.
    pub fn pages(&self, token: Token) -> &[Page] {
        &self.page_table[token.row.0 as usize * self.row_pages..][..=token.position / PAGE_TOKENS]
    }

    /// Keeps each drawn token for its row's next step.
    pub fn remember(&mut self, picks: &[Picked]) {
        for ((token, read), picked) in self.reads.iter().zip(picks) {
            if matches!(read.pick, Pick::Sample(_)) {
                self.last_sampled[self.tokens[*token].row.0 as usize] = picked.token;
            }
        }
    }
}
