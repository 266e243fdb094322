//! Cuts a latent model's attention into one chain of runs for each block of `kernels/latent.cu`.
//! Tiles are laid end to end by their costs and the line is cut evenly, so few of them are split.

use std::ops::Range;

use super::records::Run;
use crate::kernels::constants::{LATENT_ROWS, PAGE_TOKENS};

/// Loading a tile's queries and storing its results takes about as long as so many pages.
const TILE_COST: usize = 2;

/// The blocks that share out a token's heads.
pub fn head_tiles(heads: usize) -> usize {
    heads.div_ceil(LATENT_ROWS)
}

pub struct Runs {
    chains: usize,
    tile_tokens: u32,
    /// Each tile of the step as one run.
    tiles: Vec<Run>,
    /// The first of each chain, and then the rest.
    pub(super) all: Vec<Run>,
}

impl Runs {
    pub fn new(heads: usize, multiprocessors: usize) -> Self {
        Self {
            chains: Self::chains(heads, multiprocessors),
            tile_tokens: (LATENT_ROWS / heads.div_ceil(head_tiles(heads))) as u32,
            tiles: Vec::new(),
            all: Vec::new(),
        }
    }

    pub fn chains(heads: usize, multiprocessors: usize) -> usize {
        (multiprocessors / head_tiles(heads)).max(1)
    }

    /// The most runs in a step of so many tokens.
    pub fn most(&self, tokens: usize) -> usize {
        2 * self.chains + tokens
    }

    /// Takes in a chunk. No tile crosses the end of a page, so all its rows see some of each.
    pub fn add(&mut self, first_token: u32, positions: Range<u32>, first_page: u32) {
        let mut position = positions.start;
        while position < positions.end {
            let end = positions.end.min((position + 1).next_multiple_of(PAGE_TOKENS));
            let tokens = self.tile_tokens.min(end - position);
            self.tiles.push(Run {
                token: first_token + position - positions.start,
                tokens,
                keys: position + 1,
                first_page,
                pages: position / PAGE_TOKENS + 1,
                result: -1,
                joins: 0,
                next: 0,
                alone: (positions.len() == 1).into(),
            });
            position += tokens;
        }
    }

    /// Makes the chains of the chunks taken in since it was last called. Each cut adds at most two results.
    pub fn cut(&mut self) {
        let costs = self.tiles.iter().map(|tile| TILE_COST + tile.pages as usize);
        let share = costs.sum::<usize>().div_ceil(self.chains);
        self.all.clear();
        self.all.resize(self.chains, Run::default());
        let (mut end, mut results, mut last) = (0, 0, 0);
        for tile in self.tiles.drain(..) {
            let start = end + TILE_COST;
            end = start + tile.pages as usize;
            let chains = start / share..end.div_ceil(share);
            for chain in chains.clone() {
                let (from, to) = (start.max(chain * share), end.min((chain + 1) * share));
                let skipped = (from - start) as u32;
                let mut run = Run {
                    keys: tile.keys - skipped * PAGE_TOKENS,
                    first_page: tile.first_page + skipped,
                    pages: (to - from) as u32,
                    ..tile
                };
                if chains.len() > 1 {
                    run.joins = if to == end { chains.len() as u32 } else { 0 };
                    (run.result, results) = (results, results + 1);
                }
                if self.all[chain].pages == 0 {
                    (self.all[chain], last) = (run, chain);
                } else {
                    self.all[last].next = self.all.len() as u32;
                    last = self.all.len();
                    self.all.push(run);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chains_of_even_cost_cover_every_page_of_every_token_once() {
        let mut random = fastrand::Rng::with_seed(7);
        for heads in [1, 12, 16, 64, 100, 128].into_iter().cycle().take(120) {
            let (mut runs, mut positions) = (Runs::new(heads, 132), Vec::new());
            for _ in 0..random.usize(..30) {
                let (cached, tokens) =
                    (random.u32(..9000), random.u32(..200).saturating_sub(99) + 1);
                runs.add(positions.len() as u32, cached..cached + tokens, 0);
                positions.extend(cached..cached + tokens);
            }
            runs.cut();
            assert!(runs.all.len() <= runs.most(positions.len()));

            let (mut pages, mut parts) = (vec![0; positions.len()], vec![0; positions.len()]);
            let mut costs = Vec::new();
            for first in &runs.all[..runs.chains] {
                let next = |run: &&Run| (run.next > 0).then(|| &runs.all[run.next as usize]);
                let chain: Vec<_> = std::iter::successors(Some(first), next).collect();
                costs.push(chain.iter().map(|run| TILE_COST + run.pages as usize).sum::<usize>());
                assert!(chain[1..].iter().all(|run| run.joins == 0), "only a first run is joined");
                for run in chain {
                    assert!(run.result < 2 * runs.chains as i32);
                    for offset in 0..run.tokens {
                        let token = (run.token + offset) as usize;
                        assert_eq!(run.first_page, pages[token]);
                        assert_eq!(
                            run.first_page * PAGE_TOKENS + run.keys + offset,
                            positions[token] + 1
                        );
                        (pages[token], parts[token]) = (pages[token] + run.pages, parts[token] + 1);
                        let joined =
                            parts[token] > 1 && pages[token] * PAGE_TOKENS > positions[token];
                        assert_eq!(run.joins, if joined { parts[token] } else { 0 });
                    }
                }
            }
            assert!(pages.iter().zip(&positions).all(|(&pages, at)| pages == at / PAGE_TOKENS + 1));
            let mean = costs.iter().sum::<usize>().div_ceil(costs.len());
            assert!(costs.iter().all(|&cost| cost <= mean + 2 * TILE_COST));
        }
    }
}
