//! Both ends of a hand-off. A parked or incoming sequence holds a row and pages like any other, but
//! no step advances it, so the end of an epoch leaves it as it is.

use super::Scheduler;
use crate::batch::Batch;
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
        let prompt = request.prompt.len() as u32;
        let pages = prompt.div_ceil(self.cache.page_tokens) as usize;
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
        sequence.started = true;
        let mut running = Running::new(sequence, holding, self.cache.page_tokens);
        (running.planned, running.computed) = (prompt, prompt);
        self.incoming.insert(id, running);
    }

    /// Puts an adopted request in the next step, now that its pages have come, though they may yet
    /// prove stale. That step counts only if the request is [resumed](Self::resume) before it
    /// completes, and is otherwise taken again. A recurrent state or a guide could not be wound back
    /// for that, so those wait.
    pub fn start_early(&mut self, id: RequestId, token: u32) {
        let Some(Running { sequence, computed, .. }) = self.incoming.get_mut(&id) else { return };
        sequence.request.prompt[*computed as usize] = token;
        if self.cache.shelf.is_none() && sequence.request.guide.is_none() {
            self.early = Some(id);
        }
    }

    pub(super) fn add_early(&mut self, batch: &mut Batch) {
        let early = self.early.take().filter(|_| !batch.budget.is_spent());
        if let Some(running) = early.and_then(|id| self.incoming.get_mut(&id)) {
            batch.add(running, &mut self.cache);
            running.rewind();
            batch.early = true;
        }
    }

    /// Whether a request started early in the oldest step in flight.
    pub fn has_early_answer(&self) -> bool {
        self.flights.front().is_some_and(|flight| flight.early)
    }

    /// Takes an adopted request out, with its early step if that is still in flight.
    pub(super) fn take_incoming(&mut self, id: RequestId) -> Option<Running> {
        let mut running = self.incoming.remove(&id)?;
        self.early.take_if(|early| *early == id);
        let mut parts = self.flights.iter().flat_map(|flight| &flight.parts);
        let early = parts.find(|part| part.tenancy == running.holding.row.tenancy());
        running.planned = early.map_or(running.computed, |part| part.end);
        Some(running)
    }

    /// Runs an adopted request from the other worker's token, now that its pages and state cover the
    /// prompt.
    pub fn resume(&mut self, id: RequestId, token: u32) {
        let Some(mut running) = self.take_incoming(id) else { return };
        let Running { sequence, holding, computed, .. } = &mut running;
        sequence.request.prompt[*computed as usize] = token;
        sequence.request.guide.iter().for_each(|guide| guide.take(token));
        self.cache.publish(holding, sequence, *computed);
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
