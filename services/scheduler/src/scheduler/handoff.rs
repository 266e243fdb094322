//! Both ends of a hand-off. A parked or incoming sequence holds a row and pages like any other, but
//! no step names it, so the end of an epoch leaves it as it is.

use super::Scheduler;
use crate::pages::PageLease;
use crate::sequence::{Running, Sequence};
use crate::{Loans, Output, Request, RequestId};

impl Scheduler {
    /// Records its loans in `loans`.
    pub fn lending(self, loans: Loans) -> Self {
        Self { loans, ..self }
    }

    /// Takes a row and pages for a prompt that another worker computes, or refuses, and never
    /// waits. The request must fit the context, and its `max_tokens` leaves out that worker's token.
    ///
    /// Nobody overtakes: after a refusal, all are refused until one is `first_in_line`.
    pub fn adopt(&mut self, mut request: Request, first_in_line: bool) {
        let id = request.id;
        let pages = request.prompt.len().div_ceil(self.cache.page_tokens as usize);
        // Keeps the place of the token to come.
        request.prompt.push(0);
        let mut sequence = Sequence::new(request);
        while self.admit().is_some() {}
        let (its_turn, promised) =
            (self.waiting.is_empty() && (first_in_line || !self.saturated), self.promised());
        let holding =
            its_turn.then(|| self.cache.admit(&mut sequence, promised, true).ok()).flatten();
        self.saturated = holding.is_none();
        let Some(holding) = holding else {
            return self.outputs.push((id, Output::Saturated { releases: self.cache.releases }));
        };
        let pages = holding.pages[..pages].iter().map(PageLease::page).collect();
        let (present, row) = (holding.published as u32, holding.row.tenancy().row);
        self.outputs.push((id, Output::Adopted { pages, present, row }));
        self.incoming.insert(id, (sequence, holding));
    }

    /// Runs an adopted request from the other worker's token, now that its pages and state cover the
    /// prompt.
    pub fn resume(&mut self, id: RequestId, token: u32) {
        let Some((mut sequence, mut holding)) = self.incoming.remove(&id) else { return };
        let prompt = sequence.request.prompt.len() as u32 - 1;
        (sequence.request.prompt[prompt as usize], sequence.started) = (token, true);
        sequence.request.guide.iter().for_each(|guide| guide.take(token));
        self.cache.publish(&mut holding, &mut sequence, prompt);
        let mut running = Running::new(sequence, holding, self.cache.page_tokens);
        (running.planned, running.computed) = (prompt, prompt);
        self.seat(running);
    }

    /// Offers the pages that no later step will write, and parks the sequence once it is `whole`.
    pub(super) fn offer(&mut self, index: usize, whole: bool) {
        let Running { sequence, holding, computed, .. } = &mut self.running[index];
        let full = (*computed / self.cache.page_tokens) as usize;
        let (id, ready) = (sequence.request.id, if whole { holding.pages.len() } else { full });
        let loan = holding.loan.get_or_insert_with(|| self.loans.grant());
        let fresh = &holding.pages[std::mem::replace(&mut loan.offered, ready)..ready];
        if !fresh.is_empty() {
            let pages = fresh.iter().map(PageLease::page).collect();
            let state = (whole && self.cache.shelf.is_some())
                .then(|| (holding.row.tenancy().row, *computed));
            self.outputs.push((id, Output::Offered { lease: loan.number, pages, whole, state }));
        }
        if whole {
            let holding = self.unseat(index).holding;
            self.parked.insert(id, holding);
        }
    }
}
