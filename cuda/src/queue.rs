//! Puts steps on the stream, two at a time, and takes their answers off it.
//!
//! A step in which every sequence decodes replays a graph, as does a latent model's short one. Any
//! other lasts long enough for the host to launch its kernels one by one and stay ahead.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use baton_model::{Error, Forward, Limits, Picked, Result, Steering, Step};

use crate::Cuda;
use crate::descriptor::{Answer, Keys, Sizes, bucket};
use crate::driver::{Gpu, Graph, Mark, Pinned};
use crate::estimate::DEPTH;
use crate::program::Action;
use crate::steering::Steerings;
use crate::timing::Timed;
use crate::workspace::Space;

/// A rank of a group queues at most three times so many launches, which the driver takes without
/// blocking. Were it to block behind a peer, it could not see the epoch end.
const STRETCH: usize = 200;

/// Launches that keep the GPU busy for about as long as the rest of a step takes to plan.
const HEAD_START: usize = 24;

/// The host's side of one step.
struct Slot {
    descriptor: Pinned,
    answers: Pinned,
    steerings: Steerings,
    /// What each read asked for.
    logprobs: Vec<Option<u8>>,
}

#[derive(Default)]
pub struct Queue {
    /// By the tokens that each was planned for.
    pub graphs: HashMap<usize, Graph>,
    /// The most tokens that a graph may be planned for.
    graph_tokens: usize,
    /// While a step that may start early is planned, how many of its launches have been queued.
    queued: Option<usize>,
    idle: Vec<Slot>,
    in_flight: VecDeque<(Slot, Mark)>,
}

impl Queue {
    pub fn new(gpu: &Gpu, limits: &Limits, descriptor_bytes: usize) -> Result<Self> {
        let slot = |_| {
            let answers = Pinned::new(gpu, size_of::<Answer>() * limits.step_reads as usize)?;
            Ok(Slot {
                descriptor: Pinned::new(gpu, descriptor_bytes)?,
                answers,
                steerings: Steerings::default(),
                logprobs: Vec::new(),
            })
        };
        let idle = (0..DEPTH).map(slot).collect::<Result<_>>()?;
        Ok(Self { idle, graph_tokens: bucket(limits.rows as usize), ..Self::default() })
    }

    /// Forgets the steps in flight, which must have left the stream.
    pub fn discard(&mut self) {
        self.idle.extend(self.in_flight.drain(..).map(|(slot, _)| slot));
    }
}

fn none_in_flight() -> Error {
    Error::Step("none is in flight".into())
}

impl Cuda {
    pub(crate) fn enqueue(&mut self, step: &Step, forward: Forward<Self>) -> Result<()> {
        let slot = self
            .queue
            .idle
            .last_mut()
            .ok_or_else(|| Error::Step("no slot is free for it".into()))?;
        let sizes = self.descriptor.describe(step);
        let on_device = self.program.setting.workspace.get(Space::Descriptor);
        let bytes = self.descriptor.write(
            slot.descriptor.as_mut_bytes(),
            on_device.address(),
            slot.answers.address(),
        );
        on_device.write(0, &slot.descriptor, bytes)?;
        slot.logprobs.clear();
        slot.logprobs
            .extend(step.chunks.iter().flat_map(|chunk| &chunk.reads).map(|read| read.logprobs));

        let decodes = sizes.reads > 0 || (sizes.tokens == 0 && self.connection.is_some());
        if decodes && sizes.tiles == 0 && sizes.slots <= self.queue.graph_tokens {
            self.replay(sizes.slots, forward)?;
        } else {
            self.queue.queued = self.connection.is_none().then_some(0);
            let prepared = self.prepare(sizes, forward);
            let first = self.queue.queued.take().unwrap_or(0);
            prepared.and_then(|()| self.run(first, self.connection.is_some()))?;
        }
        let done = self.gpu.mark()?;
        self.queue.in_flight.extend(self.queue.idle.pop().map(|slot| (slot, done)));
        Ok(())
    }

    /// Queues the draws of the step last launched, which left them out.
    pub(crate) fn enqueue_draws(&mut self, steerings: &[Steering]) -> Result<()> {
        let (slot, done) = self.queue.in_flight.back().ok_or_else(none_in_flight)?;
        let reads = slot.logprobs.len();
        // Pinning memory may wait for the device, which must not then be waiting for a peer.
        if self.connection.is_some() && !slot.steerings.has_room(reads, steerings) {
            self.wait(done)?;
        }
        let (slot, _) = self.queue.in_flight.back_mut().ok_or_else(none_in_flight)?;
        let address = slot.steerings.write(&self.gpu, reads, steerings)?;
        self.program.begin(Sizes { reads, ..Sizes::default() }, Keys::default());
        self.program.draw(address)?;
        self.run(0, false)?;
        self.queue.in_flight.back_mut().ok_or_else(none_in_flight)?.1 = self.gpu.mark()?;
        Ok(())
    }

    pub(crate) fn dequeue(&mut self) -> Result<Vec<Picked>> {
        let (slot, done) = self.queue.in_flight.pop_front().ok_or_else(none_in_flight)?;
        let picked = self.wait(&done).map(|()| {
            let answers = slot.answers.as_slice::<Answer>().iter().zip(&slot.logprobs);
            answers.map(|(answer, &logprobs)| answer.picked(logprobs)).collect()
        });
        self.queue.idle.push(slot);
        self.publish_timings()?;
        picked
    }

    fn wait(&self, mark: &Mark) -> Result<()> {
        self.connection.as_ref().map_or_else(|| mark.wait(), |connection| connection.wait(mark))
    }

    /// Makes the list of launches, and loads their kernels.
    fn prepare(&mut self, sizes: Sizes, forward: Forward<Self>) -> Result<()> {
        self.program.begin(sizes, self.descriptor.keys);
        forward(self)?;
        self.program.end();
        self.library.require(self.program.modules())
    }

    /// Queues the first layers of a list that is still being made. It is called at the end of each.
    pub(crate) fn give_head_start(&mut self) -> Result<()> {
        let planned = self.program.launches.len();
        if self.queue.queued == Some(0) && planned >= HEAD_START {
            self.library.require(self.program.modules())?;
            self.run(0, false)?;
            self.queue.queued = Some(planned);
        }
        Ok(())
    }

    /// Queues the list from `first`, in stretches if `paced`.
    pub(crate) fn run(&self, first: usize, paced: bool) -> Result<()> {
        let (mut after_kernel, mut earlier) = (false, None);
        for (index, launch) in self.program.launches[first..].iter().enumerate() {
            if paced && index % STRETCH == 0 {
                earlier.replace(self.gpu.mark()?).map_or(Ok(()), |mark| self.wait(&mark))?;
                after_kernel = false;
            }
            match (&launch.action, &self.connection) {
                (Action::Kernel(kernel, grid, arguments), _) => {
                    self.library.get(*kernel).launch(*grid, *arguments, after_kernel)?
                }
                (Action::Exchange(call), Some(connection)) => {
                    call().map_err(|error| connection.blame(error))?
                }
                (Action::Exchange(_), None) => return Err(Error::Aborted),
            }
            after_kernel = matches!(launch.action, Action::Kernel(..));
        }
        Ok(())
    }

    fn replay(&mut self, tokens: usize, forward: Forward<Self>) -> Result<()> {
        let splits = self.descriptor.max_splits(tokens);
        let sizes = Sizes {
            tokens,
            reads: tokens,
            split_tokens: tokens,
            results: splits,
            splits,
            slots: tokens,
            ..Sizes::default()
        };
        let missing = !self.queue.graphs.contains_key(&tokens);
        if missing || self.timing.is_some() {
            self.prepare(sizes, forward)?;
        }
        if missing {
            self.queue.graphs.insert(tokens, Graph::record(&self.gpu, || self.run(0, false))?);
        }
        self.queue.graphs[&tokens].launch()
    }

    fn publish_timings(&self) -> Result<()> {
        let Some((timings, stamps)) = &self.timing else { return Ok(()) };
        let stamps = stamps.read::<u64>(0, self.program.launches.len())?;
        let timed = stamps.windows(2).zip(&self.program.launches).map(|(stamps, launch)| Timed {
            time: Duration::from_nanos(stamps[1].saturating_sub(stamps[0])),
            ..launch.work
        });
        timings.set(timed.collect());
        Ok(())
    }
}
