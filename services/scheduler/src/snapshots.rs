//! Copies of recurrent state, by which a hybrid model skips a cached prefix. Each is taken at the
//! end of a page and known by that page's digest, so state and KV can only meet at one position.
//!
//! A sequence takes one at the last page of its prompt, one where it leaves a cached prefix that had
//! none, and one at each page of its output, which replaces the one before.

use baton_model::{Chunk, Input, Save, Snapshot, Snapshots};

use crate::mapper::Tenancy;
use crate::pages::{PageLease, Pool};
use crate::sequence::{Running, Sequence};

/// What a sequence's prefill is to do with snapshots. A position of zero is none.
#[derive(Debug, Default)]
pub struct Marks {
    /// For its first chunk.
    restore: Option<PageLease>,
    /// Where it leaves the pages that were cached.
    branch: u32,
    /// The end of its last page that a token follows.
    last: u32,
}

impl Marks {
    /// Where a chunk that is meant for these positions must end, as it can save only once.
    pub fn cut(&self, start: u32, end: u32) -> u32 {
        if start < self.branch && self.branch < self.last && self.last <= end {
            self.branch
        } else {
            end
        }
    }
}

/// A step's lease on a slot.
pub struct Use {
    lease: PageLease,
    /// Whose state it saves, and after how many tokens. Unset if it restores.
    pub saves: Option<(Tenancy, u32)>,
}

/// The slots are leased, cached and reused as pages are.
pub struct Shelf {
    slots: Pool,
    page_tokens: u32,
}

fn snapshot(lease: &PageLease) -> Snapshot {
    Snapshot(lease.page().0)
}

impl Shelf {
    pub fn new(slots: u32, page_tokens: u32) -> Self {
        Self { slots: Pool::new(slots), page_tokens }
    }

    /// How many of a sequence's `cached` leading pages it can skip.
    pub fn skippable(&self, sequence: &mut Sequence, cached: usize) -> usize {
        let has_state =
            |&page: &usize| self.slots.find(&sequence.digest(page, self.page_tokens)).is_some();
        (0..cached).rev().find(has_state).map_or(0, |page| page + 1)
    }

    /// For a sequence that skips as many of its `cached` pages as [`Self::skippable`] has just said.
    pub fn marks(&mut self, sequence: &mut Sequence, skipped: usize, cached: usize) -> Marks {
        let size = self.page_tokens;
        let found =
            skipped.checked_sub(1).and_then(|page| self.slots.find(&sequence.digest(page, size)));
        Marks {
            restore: found.map(|slot| self.slots.share(slot)),
            branch: cached as u32 * size,
            last: (sequence.known() - 1) / size * size,
        }
    }

    /// Fills in the snapshots of a sequence's chunk, and adds their leases to `uses`.
    pub fn attach(&mut self, running: &mut Running, chunk: &mut Chunk, uses: &mut Vec<Use>) {
        let (Running { sequence, holding, .. }, size) = (running, self.page_tokens);
        let (Marks { restore, branch, last }, new) =
            (&mut holding.marks, chunk.cached + 1..=chunk.end());
        let position = if chunk.input == Input::Sampled {
            Some(chunk.end()).filter(|end| end.is_multiple_of(size))
        } else {
            let lacking = |&at: &u32| {
                self.slots.find(&sequence.digest((at / size - 1) as usize, size)).is_none()
            };
            [*branch, *last].into_iter().filter(|at| new.contains(at)).find(lacking)
        };
        let save = position.and_then(|at| Some((at, self.slots.take()?)));
        chunk.snapshots = Snapshots {
            restore: restore.as_ref().map(snapshot),
            save: save
                .as_ref()
                .map(|(at, lease)| Save { tokens: at - chunk.cached, to: snapshot(lease) }),
        };
        uses.extend(restore.take().map(|lease| Use { lease, saves: None }));
        uses.extend(
            save.map(|(at, lease)| Use { lease, saves: Some((holding.row.tenancy(), at)) }),
        );
    }

    /// Offers other sequences what a completed step has saved of this one.
    pub fn publish(&mut self, used: &Use, running: &mut Running, position: u32) {
        let page = (position / self.page_tokens - 1) as usize;
        let digest = running.sequence.digest(page, self.page_tokens);
        if position > running.holding.marks.last
            && let Some(earlier) = running.sequence.output_snapshot.replace(digest)
            && earlier != digest
        {
            self.slots.forget(&earlier);
        }
        self.slots.publish(&used.lease, digest);
    }

    pub fn release(&mut self, used: Use) {
        self.slots.release(used.lease);
    }

    pub fn abandon(&mut self, marks: Marks) {
        marks.restore.into_iter().for_each(|lease| self.slots.release(lease));
    }
}
