//! A scheduler joined to the fake engine, with a record of all that passed between them.

use std::collections::{BTreeMap, HashSet};

use baton_model::{Engine, Limits, Pick, Sampling, Step};
use baton_scheduler::{Ending, Output, Request, RequestId, Scheduler};

use crate::fake::{Fake, PAGE_TOKENS, alone, steered_alone};
use crate::guides::Echo;

pub const ROOMY: Limits =
    Limits { rows: 4, pages: 64, context: 64, step_tokens: 16, step_reads: 4, snapshots: 0 };

pub fn request(id: RequestId, prompt: impl IntoIterator<Item = u32>, max_tokens: u32) -> Request {
    Request {
        id,
        prompt: prompt.into_iter().collect(),
        max_tokens,
        sampling: Sampling { seed: id, ..Sampling::GREEDY },
        guide: None,
        priority: 0,
        cache_salt: None,
        stop_tokens: Vec::new(),
        logprobs: None,
        prompt_logprobs: None,
        hand_off: false,
    }
}

/// What must follow a request's start, worked out with no scheduler and no cache.
pub fn reference(request: &Request) -> Vec<Output> {
    let (mut tokens, mut outputs) = (request.prompt.clone(), Vec::new());
    if let logprobs @ Some(_) = request.prompt_logprobs {
        let score = |at: usize| alone(&tokens[..at], Pick::Given(tokens[at]), logprobs);
        outputs.extend((1..tokens.len()).map(score).map(Output::Score));
    }
    let mut ending = Ending::Length;
    for _ in 0..request.max_tokens {
        let steering = request.guide.as_ref().map(|_| Echo::after(&tokens[request.prompt.len()..]));
        let picked = steered_alone(
            &tokens,
            Pick::Sample(request.sampling),
            request.logprobs,
            &steering.unwrap_or_default(),
        );
        tokens.push(picked.token);
        outputs.push(Output::Token(picked.clone()));
        if request.stop_tokens.contains(&picked.token) {
            ending = Ending::Stop;
            break;
        }
    }
    outputs.push(Output::Ended(ending));
    outputs
}

pub struct Rig {
    pub scheduler: Scheduler,
    pub steps: Vec<Step>,
    pub outputs: BTreeMap<RequestId, Vec<Output>>,
    pub engine: Fake,
    limits: Limits,
    unsteered: bool,
}

impl Rig {
    pub fn new(limits: Limits, mixed_step_tokens: u32, depth: u32) -> Self {
        Self::on(Fake::new(limits, mixed_step_tokens, depth), limits)
    }

    /// With a recurrent state.
    pub fn hybrid(limits: Limits, mixed_step_tokens: u32, depth: u32) -> Self {
        Self::on(Fake::new(limits, mixed_step_tokens, depth).hybrid(), limits)
    }

    fn on(mut engine: Fake, limits: Limits) -> Self {
        engine.reserve(&limits).unwrap();
        let scheduler = Scheduler::new(limits, &engine.profile());
        Self {
            scheduler,
            steps: Vec::new(),
            outputs: BTreeMap::new(),
            engine,
            limits,
            unsteered: false,
        }
    }

    /// Makes attention costly, before any request.
    pub fn with_keys_per_token(mut self, keys_per_token: u32) -> Self {
        let profile = baton_model::Profile { keys_per_token, ..self.engine.profile() };
        self.scheduler = Scheduler::new(self.limits, &profile);
        self
    }

    pub fn submit(&mut self, request: &Request) {
        self.scheduler.submit(request.clone()).unwrap();
    }

    /// Launches a step or else completes one, as a worker does. False if it is idle.
    pub fn turn(&mut self) -> bool {
        self.assert_flights_hold_their_leases();
        let mut busy = true;
        if self.engine.in_flight.len() == 1 && std::mem::take(&mut self.unsteered) {
            self.engine.steer(&self.scheduler.steer()).unwrap();
        }
        if let Some(step) = self.scheduler.plan() {
            self.unsteered = step.steered;
            self.engine.launch(&step).unwrap();
            self.steps.push(step);
        } else if self.scheduler.in_flight() {
            self.scheduler.complete(self.engine.finish().unwrap());
        } else {
            busy = false;
        }
        for (id, output) in self.scheduler.take_outputs() {
            self.outputs.entry(id).or_default().push(output);
        }
        busy
    }

    /// Loses the steps in flight, as an abort does.
    pub fn abort(&mut self) {
        self.engine.disconnect();
        self.scheduler.discard();
        self.unsteered = false;
    }

    /// Runs until idle, when nothing may still be held.
    pub fn drain(&mut self) {
        assert!((0..10_000).any(|_| !self.turn()), "the scheduler makes no progress");
        let load = self.scheduler.load();
        assert_eq!((load.free_pages, load.free_rows), (self.limits.pages, self.limits.rows));
    }

    /// Runs requests together to their right ends, and gives the last one's cached tokens.
    pub fn serve(&mut self, requests: &[Request]) -> u32 {
        requests.iter().for_each(|request| self.submit(request));
        self.drain();
        requests.iter().map(|request| self.assert_right(request)).fold(0, |_, cached| cached)
    }

    /// Checks a request's outputs against the reference, and gives its cached tokens.
    pub fn assert_right(&self, request: &Request) -> u32 {
        let [Output::Started { cached_tokens }, rest @ ..] = &self.outputs[&request.id][..] else {
            panic!("request {} did not start first", request.id);
        };
        assert_eq!(rest, reference(request), "request {}", request.id);
        assert!((*cached_tokens as usize) < request.prompt.len());
        assert_eq!(cached_tokens % PAGE_TOKENS, 0);
        *cached_tokens
    }

    /// The new tokens of each chunk of each step.
    pub fn shapes(&self) -> Vec<Vec<u32>> {
        let shape = |step: &Step| step.chunks.iter().map(|chunk| chunk.tokens()).collect();
        self.steps.iter().map(shape).collect()
    }

    fn assert_flights_hold_their_leases(&self) {
        let chunks = || self.engine.in_flight.iter().flat_map(|step| &step.chunks);
        let rows: HashSet<_> = chunks().map(|chunk| chunk.row).collect();
        let pages: HashSet<_> = chunks().flat_map(|chunk| &chunk.new_pages).collect();
        let load = self.scheduler.load();
        assert!(load.free_rows + rows.len() as u32 <= self.limits.rows);
        assert!(load.free_pages + pages.len() as u32 <= self.limits.pages);
    }
}
