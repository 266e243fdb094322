//! Who runs in each step.
//!
//! Requests are admitted in order of arrival, and the youngest is preempted first, so the oldest
//! always advances. Nothing that a step in flight uses is freed before that step completes.

mod handoff;

use std::collections::{BTreeMap, VecDeque};

use baton_model::{Limits, Picked, Profile, Step};

use crate::batch::{Batch, Budget, Flight, Part};
use crate::cache::{Cache, Holding};
use crate::mapper::Saturated;
use crate::sequence::{Running, Sequence};
use crate::{Ending, Loans, Output, Rejected, Request, RequestId};

/// How full a rank is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Load {
    /// Includes pages that only the prefix cache holds.
    pub free_pages: u32,
    /// Rows that no sequence and no step holds.
    pub free_rows: u32,
    /// Since the start.
    pub preemptions: u64,
    /// Times that a row has come free.
    pub releases: u64,
}

/// One rank's scheduler.
pub struct Scheduler {
    limits: Limits,
    profile: Profile,
    cache: Cache,
    /// Oldest first. All are younger than those that run.
    waiting: VecDeque<Sequence>,
    /// Oldest first.
    running: Vec<Running>,
    /// For each row that is in use, its index in `running`.
    index_of_row: Vec<usize>,
    flights: VecDeque<Flight>,
    loans: Loans,
    /// Prefilled, and kept for another worker to pull.
    parked: BTreeMap<RequestId, Holding>,
    /// Adopted, and waiting for their pages.
    incoming: BTreeMap<RequestId, (Sequence, Holding)>,
    /// Whether the last adoption was refused.
    saturated: bool,
    /// The request last denied admission, and the cache's count of releases at that time.
    denied: Option<(RequestId, u64)>,
    preemptions: u64,
    outputs: Vec<(RequestId, Output)>,
}

impl Scheduler {
    /// A scheduler for a device that has reserved `limits`. It queues as many requests as it runs.
    pub fn new(mut limits: Limits, profile: &Profile) -> Self {
        limits.context = limits.context.min(limits.pages.saturating_mul(profile.page_tokens));
        Self {
            limits,
            profile: profile.clone(),
            cache: Cache::new(&limits, profile.page_tokens),
            waiting: VecDeque::new(),
            running: Vec::new(),
            index_of_row: vec![0; limits.rows as usize],
            flights: VecDeque::new(),
            loans: Loans::default(),
            parked: BTreeMap::new(),
            incoming: BTreeMap::new(),
            saturated: false,
            denied: None,
            preemptions: 0,
            outputs: Vec::new(),
        }
    }

    /// Queues a request.
    pub fn submit(&mut self, request: Request) -> Result<(), Rejected> {
        let Limits { rows, context, .. } = self.limits;
        let length = request.prompt.len() + request.max_tokens as usize;
        if request.prompt.is_empty() {
            return Err(Rejected::EmptyPrompt);
        } else if length > context as usize {
            return Err(Rejected::TooLong { length, context });
        } else if self.waiting.len() >= rows as usize {
            return Err(Rejected::QueueFull(self.waiting.len()));
        }
        let (id, sequence) = (request.id, Sequence::new(request));
        if sequence.wants_nothing() {
            let outputs = [Output::Started { cached_tokens: 0 }, Output::Ended(Ending::Length)];
            self.outputs.extend(outputs.map(|output| (id, output)));
        } else {
            self.waiting.push_back(sequence);
        }
        Ok(())
    }

    /// Ends a request, if it has not ended.
    pub fn cancel(&mut self, id: RequestId) {
        if self.release(id) {
            self.outputs.push((id, Output::Ended(Ending::Cancelled)));
        }
    }

    /// Forgets a request with no output, and says whether it was there. If it was adopted, nothing
    /// may still be writing to its pages.
    pub fn release(&mut self, id: RequestId) -> bool {
        let incoming = self.incoming.remove(&id).map(|(_, holding)| holding);
        if let Some(holding) = incoming.or_else(|| self.parked.remove(&id)) {
            self.cache.release(holding);
        } else if let Some(at) = self.running.iter().position(|run| run.sequence.request.id == id) {
            self.evict(at);
        } else if let Some(at) = self.waiting.iter().position(|wait| wait.request.id == id) {
            self.waiting.remove(at);
        } else {
            return false;
        }
        true
    }

    /// The next step to launch, decodes first. `None` means that a step in flight must complete
    /// first or, if there is none, that every request has ended or waits for a transfer.
    pub fn plan(&mut self) -> Option<Step> {
        if self.flights.len() >= self.profile.depth as usize {
            return None;
        }
        let decodes = self.make_room_for_decodes().ok()?;
        let budget = Budget::new(&self.limits, &self.profile, decodes, self.waiting.len() as u32);
        let mut batch = Batch::new(budget, self.running.len() + 1);
        let page_tokens = self.cache.page_tokens;
        for running in self.running.iter_mut().filter(|running| running.decodes()) {
            batch.add(running, page_tokens);
        }
        let mut next = 0;
        while !batch.budget.is_spent() && (next < self.running.len() || self.admit().is_some()) {
            if self.running[next].prefills() {
                batch.add(&mut self.running[next], page_tokens);
            }
            next += 1;
        }
        let (step, flight) = batch.close()?;
        self.flights.push_back(flight);
        Some(step)
    }

    /// Whether some planned step has yet to be completed.
    pub fn in_flight(&self) -> bool {
        !self.flights.is_empty()
    }

    /// Takes the answers to the reads of the oldest step in flight.
    ///
    /// # Panics
    /// If no step is in flight, or there is not one answer for each read.
    pub fn complete(&mut self, answers: Vec<Picked>) {
        let flight = self.flights.pop_front().expect("a step is in flight");
        let reads: u32 = flight.parts.iter().map(|part| part.reads).sum();
        assert_eq!(answers.len(), reads as usize, "the device must answer each read once");
        self.outputs.reserve(answers.len());
        let mut answers = answers.into_iter();
        for part in flight.parts {
            let answers = answers.by_ref().take(part.reads as usize);
            let index = self.index_of_row[part.tenancy.row.0 as usize];
            match self.running.get(index) {
                Some(running) if running.holding.row.tenancy() == part.tenancy => {
                    self.advance(index, &part, answers);
                }
                // It was stopped or cancelled after this step was planned.
                _ => answers.for_each(drop),
            }
        }
        flight.retired.into_iter().for_each(|holding| self.cache.release(holding));
    }

    /// Forgets the steps in flight, and all that the device was told of its rows. What those steps
    /// wrote is never published, and each sequence goes on from its last token.
    pub fn discard(&mut self) {
        let retired = self.flights.drain(..).flat_map(|flight| flight.retired);
        retired.for_each(|holding| self.cache.release(holding));
        while let Some(last) = self.running.len().checked_sub(1) {
            let youngest = self.evict(last);
            self.waiting.push_front(youngest);
        }
    }

    /// Whether [`Self::take_outputs`] would give any.
    pub fn has_outputs(&self) -> bool {
        !self.outputs.is_empty()
    }

    /// What has happened to requests since this was last called.
    pub fn take_outputs(&mut self) -> Vec<(RequestId, Output)> {
        std::mem::take(&mut self.outputs)
    }

    /// How full the rank is.
    pub fn load(&self) -> Load {
        let (free_pages, free_rows) = (self.cache.free_pages(), self.cache.free_rows());
        Load { free_pages, free_rows, preemptions: self.preemptions, releases: self.cache.releases }
    }

    /// Finds a place for each decode's token, and counts them. Preemption waits until no step is in
    /// flight, when the victim's tokens are all known and its pages come free at once.
    fn make_room_for_decodes(&mut self) -> Result<u32, Saturated> {
        let (mut next, mut decodes) = (0, 0);
        while let Some(running) = self.running.get_mut(next) {
            if running.decodes() {
                if let Err(saturated) = self.cache.grow(&mut running.holding, running.planned + 1) {
                    if self.in_flight() {
                        return Err(saturated);
                    }
                    let youngest = self.evict(self.running.len() - 1);
                    self.waiting.push_front(youngest);
                    self.preemptions += 1;
                    continue;
                }
                decodes += 1;
            }
            next += 1;
        }
        Ok(decodes)
    }

    /// Starts the oldest waiting request, if there is room for it and for all that run to grow.
    fn admit(&mut self) -> Option<()> {
        let id = self.waiting.front()?.request.id;
        if self.denied == Some((id, self.cache.releases)) {
            return None;
        }
        let (promised, cache) = (self.promised(), &mut self.cache);
        let Ok(holding) = cache.admit(self.waiting.front_mut()?, promised) else {
            self.denied = Some((id, cache.releases));
            return None;
        };
        let mut running = Running::new(self.waiting.pop_front()?, holding, cache.page_tokens);
        if !std::mem::replace(&mut running.sequence.started, true) {
            self.outputs.push((id, Output::Started { cached_tokens: running.computed }));
        }
        self.seat(running);
        Some(())
    }

    /// Pages to leave free, so that the sequences that run or are on their way can grow.
    fn promised(&self) -> u32 {
        let running = self.running.iter().map(|run| (&run.sequence, &run.holding));
        let all = running.chain(self.incoming.values().map(|(sequence, held)| (sequence, held)));
        all.map(|(sequence, holding)| self.cache.headroom(sequence, holding.pages.len())).sum()
    }

    fn advance(&mut self, index: usize, part: &Part, answers: impl Iterator<Item = Picked>) {
        let Running { sequence, holding, computed, .. } = &mut self.running[index];
        let mut ending = (part.end == sequence.goal()).then_some(Ending::Length);
        for picked in answers {
            let (output, stop) = sequence.absorb(picked);
            self.outputs.push((sequence.request.id, output));
            ending = stop.or(ending);
        }
        *computed = part.end;
        self.cache.publish(holding, sequence, part.end);
        if sequence.request.hand_off && ending != Some(Ending::Stop) {
            self.offer(index, ending.is_some());
        } else if let Some(ending) = ending {
            self.end(index, ending);
        }
    }

    fn end(&mut self, index: usize, ending: Ending) {
        let id = self.evict(index).request.id;
        self.outputs.push((id, Output::Ended(ending)));
    }

    /// Takes a sequence off the device. If it is in flight, the newest step inherits its leases.
    fn evict(&mut self, index: usize) -> Sequence {
        let Running { sequence, holding, planned, computed, .. } = self.unseat(index);
        match self.flights.back_mut() {
            Some(flight) if planned > computed => flight.retired.push(holding),
            _ => self.cache.release(holding),
        }
        sequence
    }

    fn seat(&mut self, running: Running) {
        self.index_of_row[running.holding.row.tenancy().row.0 as usize] = self.running.len();
        self.running.push(running);
    }

    fn unseat(&mut self, index: usize) -> Running {
        for running in &self.running[index + 1..] {
            self.index_of_row[running.holding.row.tenancy().row.0 as usize] -= 1;
        }
        self.running.remove(index)
    }
}
