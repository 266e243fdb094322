//! Who runs in each step. Nothing that a step in flight uses is freed before that step completes.

mod handoff;
mod seats;

use std::collections::{BTreeMap, VecDeque};

use baton_model::{Limits, Picked, Profile, Steering, Step};

use crate::batch::{Batch, Budget, Flight, Part};
use crate::cache::{Cache, Holding};
use crate::mapper::Tenancy;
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
    /// By priority, and then oldest first.
    waiting: VecDeque<Sequence>,
    /// Likewise.
    running: Vec<Running>,
    /// For each row that is in use, its index in `running`.
    index_of_row: Vec<usize>,
    flights: VecDeque<Flight>,
    loans: Loans,
    /// Prefilled, and kept for another worker to pull.
    parked: BTreeMap<RequestId, Holding>,
    /// Adopted, and waiting for their pages.
    incoming: BTreeMap<RequestId, Running>,
    /// The one of those that is to start early.
    early: Option<RequestId>,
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
            cache: Cache::new(&limits, profile),
            waiting: VecDeque::new(),
            running: Vec::new(),
            index_of_row: vec![0; limits.rows as usize],
            flights: VecDeque::new(),
            loans: Loans::default(),
            parked: BTreeMap::new(),
            incoming: BTreeMap::new(),
            early: None,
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
            let priority = sequence.request.priority;
            let at = self.waiting.partition_point(|other| other.request.priority <= priority);
            self.waiting.insert(at, sequence);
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
        if let Some(running) = self.take_incoming(id) {
            self.retire(running);
        } else if let Some(holding) = self.parked.remove(&id) {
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
    /// first or, if there is none, that every request has ended or waits for a transfer or for its
    /// guide.
    pub fn plan(&mut self) -> Option<Step> {
        if self.flights.len() >= self.profile.depth as usize {
            return None;
        }
        let decodes = self.make_room_for_decodes().ok()?;
        let budget = Budget::new(&self.limits, &self.profile, decodes, self.waiting.len() as u32);
        let mut batch = Batch::new(budget, self.running.len() + 1);
        for running in self.running.iter_mut().filter(|running| running.decodes()) {
            batch.add(running, &mut self.cache);
        }
        self.add_early(&mut batch);
        let mut seated = 0..self.running.len();
        while !batch.budget.is_spent()
            && let Some(next) = seated.next().or_else(|| self.admit())
        {
            if self.running[next].prefills() {
                batch.add(&mut self.running[next], &mut self.cache);
            }
        }
        let (step, flight) = batch.close()?;
        self.flights.push_back(flight);
        Some(step)
    }

    /// What steers the draws of a [steered](Step::steered) step, once it is the only one in flight.
    /// A request whose guide fails ends here.
    pub fn steer(&mut self) -> Vec<Steering> {
        let (mut steerings, mut stuck, mut reads) = (Vec::new(), Vec::new(), 0);
        for part in self.flights.iter().flat_map(|flight| &flight.parts) {
            reads += part.reads;
            let request = self.index_of(part.tenancy).map(|at| &self.running[at].sequence.request);
            let drawing = request.filter(|request| request.prompt.len() == part.end as usize);
            match drawing.and_then(|request| request.guide.as_ref()).map(|guide| guide.steering()) {
                Some(Ok(steering)) => steerings.push(Steering { read: reads - 1, ..steering }),
                Some(Err(cause)) => stuck.push((part.tenancy, cause)),
                None => {}
            }
        }
        for (tenancy, cause) in stuck {
            self.end(self.index_of_row[tenancy.row.0 as usize], Ending::Stuck(cause));
        }
        steerings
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
        for used in &flight.snapshots {
            if let Some((tenancy, position)) = used.saves
                && let Some((index, shelf)) = self.index_of(tenancy).zip(self.cache.shelf.as_mut())
            {
                shelf.publish(used, &mut self.running[index], position);
            }
        }
        let mut answers = answers.into_iter();
        for part in &flight.parts {
            let answers = answers.by_ref().take(part.reads as usize);
            match self.index_of(part.tenancy) {
                Some(index) => self.advance(index, part, answers),
                None => answers.for_each(drop),
            }
        }
        self.land(flight);
    }

    /// Forgets the steps in flight, and all that the device was told of its rows. What those steps
    /// wrote is never published, and each sequence goes on from its last token.
    pub fn discard(&mut self) {
        while let Some(flight) = self.flights.pop_front() {
            self.land(flight);
        }
        while !self.running.is_empty() {
            self.requeue_last();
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

    /// Its place in `running`, unless it was stopped or cancelled after its step was planned.
    fn index_of(&self, tenancy: Tenancy) -> Option<usize> {
        let index = self.index_of_row[tenancy.row.0 as usize];
        self.running.get(index).filter(|run| run.holding.row.tenancy() == tenancy).map(|_| index)
    }

    /// Gives back what a step has held.
    fn land(&mut self, flight: Flight) {
        flight.retired.into_iter().for_each(|holding| self.cache.release(holding));
        if let Some(shelf) = &mut self.cache.shelf {
            flight.snapshots.into_iter().for_each(|used| shelf.release(used));
        }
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
}
