//! The step loop. It sleeps only when no rank of its group has work, and never waits for the
//! coordinator: outputs that find no room stay where they are, and leave with a later step's.

use std::collections::VecDeque;
use std::convert::Infallible;

use baton_model::{Engine, Limits};
use baton_proto::v1::cluster::{Output, Stepped, Submit, order, output, report};
use baton_scheduler::{Load, Loans, Request, Scheduler};

use crate::lockstep::Lockstep;
use crate::port::{Halt, Port};
use crate::steering::Guides;
use crate::wire;

/// One rank's requests, which may outlast an epoch.
pub struct Rank {
    scheduler: Scheduler,
    guides: Guides,
    depth: usize,
    /// For each step in flight, whether the scheduler planned it.
    flights: VecDeque<bool>,
    /// Whether the newest of them has yet to be steered.
    unsteered: bool,
    refusals: Vec<Output>,
    reported: Load,
}

impl Rank {
    pub fn new(limits: Limits, engine: &dyn Engine, loans: Loans) -> Self {
        let (profile, guides) = (&engine.profile(), Guides::new(engine.vocabulary()));
        let (scheduler, depth) =
            (Scheduler::new(limits, profile).lending(loans), profile.depth as usize);
        let (flights, unsteered, refusals) = Default::default();
        Self { reported: scheduler.load(), scheduler, guides, depth, flights, unsteered, refusals }
    }

    /// Steps until something fails, and then discards the steps in flight. A rank that is alone has
    /// no `group`.
    pub fn serve(
        &mut self,
        engine: &mut dyn Engine,
        port: &mut Port,
        mut group: Option<Lockstep>,
    ) -> Result<Infallible, Halt> {
        loop {
            if let Err(halt) = self.turn(engine, port, group.as_mut()) {
                self.flights.clear();
                self.unsteered = false;
                self.scheduler.discard();
                return Err(halt);
            }
        }
    }

    /// Launches a step, or else finishes one, or else sleeps until there may be work.
    fn turn(
        &mut self,
        engine: &mut dyn Engine,
        port: &mut Port,
        mut group: Option<&mut Lockstep>,
    ) -> Result<(), Halt> {
        self.obey_waiting(port)?;
        // Its masks follow from the tokens of the step before, and were begun when those were read.
        if self.unsteered && self.flights.len() == 1 {
            let mut steerings = self.scheduler.steer();
            if let Some(group) = &group {
                steerings = group.steer(steerings)?;
            }
            port.pulse.watched(|| engine.steer(&steerings))?;
            self.unsteered = false;
        }
        if self.flights.len() < self.depth && !self.unsteered {
            let mut step = self.scheduler.plan();
            let planned = step.is_some();
            if let Some(group) = &mut group
                && (planned || !self.flights.is_empty() || group.mesh.is_called())
            {
                step = group.agree(step)?;
            }
            if let Some(step) = step {
                // A request that starts now is not left to be announced at the step's end.
                if self.flights.is_empty() && self.scheduler.has_outputs() {
                    self.report(port)?;
                }
                self.flights.push_back(planned);
                self.unsteered = step.steered;
                return Ok(port.pulse.watched_launch(|| engine.launch(&step))?);
            }
        }
        let Some(planned) = self.flights.pop_front() else {
            let unsent = !self.report(port)?;
            let order = port
                .sleep(unsent, [group.map(|group| &group.mesh.bell), Some(self.guides.bell())])?;
            return order.map_or(Ok(()), |order| self.obey(order));
        };
        let answers = port.pulse.watched(|| engine.finish())?;
        if let Some(group) = group {
            group.confirm()?;
            if self.flights.is_empty()
                && tracing::enabled!(target: "baton_cache", tracing::Level::TRACE)
            {
                let checksum = engine.cache_checksum()?;
                tracing::trace!(target: "baton_cache", planned, checksum, "stepped");
            }
        }
        if planned {
            // It is kept only if its request has been resumed by now.
            if self.scheduler.has_early_answer() {
                self.obey_waiting(port)?;
            }
            self.scheduler.complete(answers);
        }
        self.report(port).map(drop)
    }

    fn obey_waiting(&mut self, port: &mut Port) -> Result<(), Halt> {
        while let Some(order) = port.try_order()? {
            self.obey(order)?;
        }
        Ok(())
    }

    pub fn obey(&mut self, order: order::Kind) -> Result<(), Halt> {
        match order {
            order::Kind::Submit(submit) => {
                let request = submit.id;
                if let Err(rejected) = self.scheduler.submit(self.request(submit)) {
                    let kind = Some(output::Kind::Refused(rejected.to_string()));
                    self.refusals.push(Output { request, kind });
                }
            }
            order::Kind::Cancel(id) => self.scheduler.cancel(id),
            order::Kind::Release(id) => _ = self.scheduler.release(id),
            order::Kind::Adopt(adopt) => {
                let request = self.request(adopt.submit.ok_or(Halt::OutOfTurn)?);
                self.scheduler.adopt(request, adopt.first_in_line);
            }
            order::Kind::StartEarly(early) => {
                self.scheduler.start_early(early.request, early.token)
            }
            order::Kind::Resume(resume) => self.scheduler.resume(resume.request, resume.token),
            _ => return Err(Halt::OutOfTurn),
        }
        Ok(())
    }

    fn request(&self, mut submit: Submit) -> Request {
        Request { guide: self.guides.guide(&mut submit), ..wire::request(submit) }
    }

    /// Sends what is new, if anything is. False if there is no room to.
    fn report(&mut self, port: &Port) -> Result<bool, Halt> {
        if !port.has_room() {
            return Ok(false);
        }
        let mut outputs = std::mem::take(&mut self.refusals);
        outputs.extend(self.scheduler.take_outputs().into_iter().map(wire::output));
        let load @ Load { free_pages, free_rows, preemptions, releases } = self.scheduler.load();
        if std::mem::replace(&mut self.reported, load) != load || !outputs.is_empty() {
            let step = Stepped { outputs, free_pages, free_rows, preemptions, releases };
            port.report(report::Kind::Stepped(step))?;
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests;
