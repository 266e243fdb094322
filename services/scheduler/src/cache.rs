//! A rank's rows and pages together. A sequence gets its row and the pages for all the tokens that
//! it has, or nothing. Its recurrent state, if it has one, lives in its row.

use baton_model::{Limits, Profile};

use crate::loans::Loan;
use crate::mapper::{IndexMapper, RowLease, Saturated};
use crate::pages::{PageLease, Pool};
use crate::sequence::Sequence;
use crate::snapshots::{Marks, Shelf};

/// The most tokens of growth for which admission leaves a sequence room.
const GROWTH_TOKENS: u32 = 256;

/// All that one sequence holds on the device.
#[derive(Debug)]
pub struct Holding {
    pub row: RowLease,
    pub pages: Vec<PageLease>,
    /// Leading pages that came from the prefix cache or have been offered to it.
    pub published: usize,
    /// Present once another worker may read the pages.
    pub loan: Option<Loan>,
    pub marks: Marks,
}

pub struct Cache {
    mapper: IndexMapper,
    pool: Pool,
    /// Present if the model is recurrent.
    pub shelf: Option<Shelf>,
    pub page_tokens: u32,
    growth_pages: u32,
    /// Rises with each release, the only thing that can end saturation.
    pub releases: u64,
}

impl Cache {
    pub fn new(limits: &Limits, profile: &Profile) -> Self {
        let Profile { page_tokens, state_bytes, .. } = *profile;
        Self {
            mapper: IndexMapper::new(limits.rows),
            pool: Pool::new(limits.pages),
            shelf: (state_bytes > 0).then(|| Shelf::new(limits.snapshots, page_tokens)),
            page_tokens,
            // A small cache cannot spare much, or it would run one sequence at a time.
            growth_pages: GROWTH_TOKENS.div_ceil(page_tokens).min(limits.pages.div_ceil(16)),
            releases: 0,
        }
    }

    pub fn free_rows(&self) -> u32 {
        self.mapper.free()
    }

    pub fn free_pages(&self) -> u32 {
        self.pool.free()
    }

    /// Pages to leave free for a sequence that holds `held`, so that it is not soon preempted.
    pub fn headroom(&self, sequence: &Sequence, held: usize) -> u32 {
        (sequence.goal().div_ceil(self.page_tokens) - held as u32).min(self.growth_pages)
    }

    /// Gives a sequence its cached prefix and room for the rest, if that leaves free its own
    /// headroom and the pages that are `promised` to others. One that is `adopted` brings its state.
    pub fn admit(
        &mut self,
        sequence: &mut Sequence,
        promised: u32,
        adopted: bool,
    ) -> Result<Holding, Saturated> {
        let row = self.mapper.acquire()?;
        let skippable = (sequence.skippable() / self.page_tokens) as usize;
        let digests = (0..skippable).map(|page| sequence.digest(page, self.page_tokens));
        let mut hits: Vec<_> = digests.map_while(|digest| self.pool.find(&digest)).collect();
        let cached = hits.len();
        if let Some(shelf) = self.shelf.as_ref().filter(|_| !adopted) {
            hits.truncate(shelf.skippable(sequence, cached));
        }
        let needed = sequence.known().div_ceil(self.page_tokens) as usize;
        let shared = hits.iter().filter(|&&page| self.pool.is_leased(page)).count();
        if (needed - shared) as u32 + self.headroom(sequence, needed) + promised > self.pool.free()
        {
            self.mapper.release(row);
            return Err(Saturated::Pages);
        }
        let pages = hits.iter().map(|&page| self.pool.share(page)).collect();
        let shelf = self.shelf.as_mut().filter(|_| !adopted);
        let marks =
            shelf.map(|shelf| shelf.marks(sequence, hits.len(), cached)).unwrap_or_default();
        let mut holding = Holding { row, pages, published: hits.len(), loan: None, marks };
        self.grow(&mut holding, sequence.known()).expect("the free pages were counted");
        Ok(holding)
    }

    /// Adds pages until they hold `tokens`.
    pub fn grow(&mut self, holding: &mut Holding, tokens: u32) -> Result<(), Saturated> {
        while holding.pages.len() as u32 * self.page_tokens < tokens {
            holding.pages.push(self.pool.take().ok_or(Saturated::Pages)?);
        }
        Ok(())
    }

    /// Offers the prefix cache every page that the first `computed` tokens fill.
    pub fn publish(&mut self, holding: &mut Holding, sequence: &mut Sequence, computed: u32) {
        while (holding.published as u32 + 1) * self.page_tokens <= computed {
            let digest = sequence.digest(holding.published, self.page_tokens);
            self.pool.publish(&holding.pages[holding.published], digest);
            holding.published += 1;
        }
    }

    pub fn release(&mut self, holding: Holding) {
        self.releases += 1;
        self.mapper.release(holding.row);
        if let Some(shelf) = &mut self.shelf {
            shelf.abandon(holding.marks);
        }
        // Last page first, so that a prefix outlives the pages that are useless without it.
        holding.pages.into_iter().rev().for_each(|lease| self.pool.release(lease));
    }
}
