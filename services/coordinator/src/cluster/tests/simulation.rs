//! The real coordinator and schedulers of one group under a virtual clock, with seeded clients.
//!
//! A step takes [`STEP`], and [`TOKEN`] more for each token of its busiest rank. Each client sends
//! its next request when its last has ended. One prompt in eight is long.

#[path = "../../../../worker/src/wire.rs"]
mod wire;

use std::collections::VecDeque;

use baton_model::Picked;
use baton_scheduler::Scheduler;

use super::*;

const STEP: Duration = Duration::from_millis(10);
const TOKEN: Duration = Duration::from_micros(20);
const PAGE_TOKENS: u32 = 16;

struct Run {
    ranks: u32,
    rows: u32,
    pages: u32,
    requests: u32,
    /// Steps in flight.
    depth: u32,
    /// Whether clients hang up, epochs end and ranks die. Small groups then also get long replies.
    faults: bool,
    /// Whether the coordinator is left out, and the ranks get requests in turn.
    round_robin: bool,
}

struct World {
    cluster: Cluster,
    schedulers: Vec<Scheduler>,
    /// For each rank, the reads of its steps in flight.
    flights: Vec<VecDeque<usize>>,
    profile: baton_model::Profile,
    preempted: bool,
    random: fastrand::Rng,
    now: Duration,
    /// For each live request, the tokens that it is still owed.
    owed: BTreeMap<RequestId, u32>,
}

impl Run {
    /// Checks that all ends well, and gives the world as it ends.
    fn play(&self, seed: u64) -> World {
        let Self { rows, pages, .. } = *self;
        let limits = Limits {
            rows,
            pages,
            context: 2304,
            step_tokens: 2048,
            step_reads: rows,
            snapshots: 0,
        };
        let profile = baton_model::Profile {
            device: String::new(),
            page_tokens: PAGE_TOKENS,
            page_bytes: 1,
            state_bytes: 0,
            memory: 1 << 30,
            preferred: limits.into(),
            mixed_step_tokens: 2048,
            depth: self.depth,
            keys_per_token: u32::MAX,
            strategies: vec![baton_model::Strategy::OneSided],
            max_context: limits.context,
        };
        let mut world = World {
            cluster: Cluster::group(ranks(self.ranks), &profile.clone().into()),
            schedulers: (0..self.ranks).map(|_| Scheduler::new(limits.into(), &profile)).collect(),
            flights: vec![VecDeque::new(); self.ranks as usize],
            profile,
            preempted: false,
            random: fastrand::Rng::with_seed(seed),
            now: Duration::ZERO,
            owed: BTreeMap::new(),
        };
        let longest = if self.faults && self.ranks < 64 { 1500 } else { 200 };
        let mut jobs: VecDeque<_> =
            (0..self.requests).map(|index| world.draw(index, longest)).collect();
        let mut deaths = vec![self.requests as usize / 8, self.requests as usize / 3];
        // A quarter of the rows stay free, so that there is a choice of rank.
        let clients = (self.ranks * rows * 3 / 4) as usize;
        while !(jobs.is_empty() && world.owed.is_empty() && world.cluster.requests.is_empty()) {
            while world.owed.len() < clients
                && let Some(job) = jobs.pop_front()
            {
                let turn = u64::from(self.requests) - jobs.len() as u64;
                world.submit(job, self.round_robin.then_some(turn));
            }
            if self.faults {
                world.disturb();
                if deaths.pop_if(|left| jobs.len() <= *left).is_some() {
                    world.replace_a_rank();
                }
            }
            world.deliver();
            world.step(self);
            world.deliver();
        }
        for load in world.schedulers.iter().map(Scheduler::load) {
            assert_eq!((load.free_pages, load.free_rows), (pages, rows));
        }
        for member in world.cluster.groups[&GROUP].members() {
            assert_eq!((member.status.requests, member.backlog, member.held.len()), (0, 0, 0));
        }
        world
    }
}

impl World {
    fn draw(&mut self, index: u32, longest: u32) -> Job {
        let long = self.random.u32(..8) == 0;
        let length = self.random.u32(if long { 1024..2048 } else { 32..256 });
        job(
            (0..length).map(|_| index),
            Some(self.random.u32(16..longest).min(self.profile.max_context - length)),
        )
    }

    fn submit(&mut self, job: Job, turn: Option<u64>) {
        let (id, tokens) = match turn {
            None => self.cluster.submit(job).unwrap(),
            Some(turn) => {
                let submit =
                    Request::new(job, false, u32::MAX, Duration::ZERO).unwrap().submit(turn, false);
                let (tokens, rank) = (submit.max_tokens, turn as usize % self.schedulers.len());
                self.schedulers[rank].submit(wire::request(submit)).unwrap();
                (turn, tokens)
            }
        };
        self.owed.insert(id, tokens);
    }

    fn disturb(&mut self) {
        if self.random.u32(..400) < self.schedulers.len() as u32
            && let Some(&id) = self.random.choice(self.owed.keys())
        {
            self.owed.remove(&id);
            self.cluster.cancel(id);
        }
        if self.random.u32(..50) == 0 {
            for scheduler in &mut self.schedulers {
                scheduler.plan();
                scheduler.discard();
            }
            self.flights.iter_mut().for_each(VecDeque::clear);
        }
    }

    /// The group re-forms, and every rank starts with nothing.
    fn replace_a_rank(&mut self) {
        self.deliver();
        let dead = self.random.u32(..self.schedulers.len() as u32);
        self.cluster.leave(WorkerId(dead));
        self.cluster.join(WorkerId(dead), hello(0, dead));
        let device = self.profile.clone().into();
        let actions = self.cluster.play(|_, order| match order {
            order::Kind::Abort(_) => Some(answer::Kind::Setback(Default::default())),
            order => sound(order, &device),
        });
        let of_requests = |action: &Action| {
            matches!(action, Action::Order(_, order::Kind::Submit(_)) | Action::Event(..))
        };
        self.cluster.outside.actions.extend(actions.into_iter().filter(of_requests));
        self.schedulers.fill_with(|| Scheduler::new(self.profile.preferred, &self.profile));
        self.flights.iter_mut().for_each(VecDeque::clear);
    }

    fn deliver(&mut self) {
        for action in self.cluster.take_actions() {
            match action {
                Action::Order(rank, order::Kind::Submit(submit)) => {
                    self.schedulers[rank.0 as usize].submit(wire::request(submit)).unwrap();
                }
                Action::Order(rank, order::Kind::Cancel(id)) => {
                    self.schedulers[rank.0 as usize].cancel(id);
                }
                Action::Event(_, Event::Started { .. }) => {}
                Action::Event(id, Event::Token(_)) => {
                    if let Some(owed) = self.owed.get_mut(&id) {
                        *owed -= 1;
                    }
                }
                Action::Event(id, Event::End(Ok(Finish::Length))) => self.ended(id),
                other => panic!("{other:?}"),
            }
        }
    }

    fn ended(&mut self, id: RequestId) {
        assert_eq!(self.owed.remove(&id), Some(0), "request {id} ends once, with all its tokens");
    }

    fn step(&mut self, run: &Run) {
        let steps: Vec<_> = self.schedulers.iter_mut().map(Scheduler::plan).collect();
        let busiest = steps.iter().flatten().map(|step| step.tokens() as u32).max();
        self.now += busiest.map_or(Duration::ZERO, |tokens| STEP + TOKEN * tokens);
        self.cluster.tick(self.now);
        let mut progress = busiest.is_some();
        for (rank, step) in steps.into_iter().enumerate() {
            let scheduler = &mut self.schedulers[rank];
            let flights = &mut self.flights[rank];
            flights.extend(step.as_ref().map(|step| step.reads()));
            let due = step.is_none() || flights.len() == run.depth as usize;
            if let Some(reads) = flights.pop_front_if(|_| due) {
                scheduler.complete(vec![Picked { token: 1, logprob: None, top: vec![] }; reads]);
                progress = true;
            }
            self.preempted |= scheduler.load().preemptions > 0;
            let outputs = scheduler.take_outputs();
            progress |= !outputs.is_empty();
            if !run.round_robin {
                let step = Stepped {
                    outputs: outputs.into_iter().map(wire::output).collect(),
                    ..Stepped::default()
                };
                self.cluster.report(WorkerId(rank as u32), report::Kind::Stepped(step));
                continue;
            }
            for (id, output) in outputs {
                if let baton_scheduler::Output::Ended(_) = output {
                    self.owed.remove(&id);
                }
            }
        }
        assert!(progress || self.cluster.requests.is_empty(), "requests wait on an idle group");
    }
}

#[test]
fn under_pressure_every_request_ends_once_and_every_page_and_row_comes_back() {
    for (depth, sizes) in [(1, [1, 3, 16, 64]), (2, [1, 2, 5, 256])] {
        let worlds = sizes.map(|ranks| {
            let (rows, pages, requests) = (4, 150, 60 + 6 * ranks);
            Run { ranks, rows, pages, requests, depth, faults: true, round_robin: false }
                .play(ranks.into())
        });
        assert!(worlds.iter().all(|world| world.cluster.replays > 0));
        assert!(worlds.iter().any(|world| world.preempted), "none at depth {depth}");
    }
}

#[test]
fn balancing_beats_round_robin_on_skewed_prompts() {
    for ranks in [4, 8, 32, 256] {
        let (rows, pages) = if ranks > 32 { (8, 1200) } else { (32, 4800) };
        let requests = ranks * rows * 6;
        let time = |round_robin| {
            Run { ranks, rows, pages, requests, depth: 1, faults: false, round_robin }.play(1).now
        };
        let gain = time(true).as_secs_f64() / time(false).as_secs_f64();
        println!("{ranks} ranks of {rows} rows: {gain:.2} times the throughput of round-robin");
        assert!(gain > 1.0, "{gain}");
    }
}
