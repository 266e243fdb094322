//! The step loop. It sleeps only when every request has ended, and until then never waits for the
//! coordinator: outputs that find no room stay where they are, and leave with a later step's.

use std::convert::Infallible;

use baton_model::Engine;
use baton_proto::v1::cluster::{Output, Stepped, order, output, report};
use baton_scheduler::{Load, Scheduler};

use crate::port::{Halt, Port};
use crate::wire;

pub fn serve(
    engine: &mut dyn Engine,
    scheduler: Scheduler,
    port: Port,
) -> Result<Infallible, Halt> {
    let mut rank = Rank::new(scheduler, port);
    loop {
        rank.turn(engine)?;
    }
}

struct Rank {
    scheduler: Scheduler,
    port: Port,
    refusals: Vec<Output>,
    reported: Load,
}

impl Rank {
    fn new(scheduler: Scheduler, port: Port) -> Self {
        Self { reported: scheduler.load(), scheduler, port, refusals: Vec::new() }
    }

    /// Launches a step, or else finishes one, or else sleeps until there is an order.
    fn turn(&mut self, engine: &mut dyn Engine) -> Result<(), Halt> {
        while let Some(order) = self.port.try_order()? {
            self.obey(order)?;
        }
        if let Some(step) = self.scheduler.plan() {
            Ok(engine.launch(&step)?)
        } else if self.scheduler.in_flight() {
            self.scheduler.complete(engine.finish()?);
            if self.port.has_room() { self.report() } else { Ok(()) }
        } else {
            self.report()?;
            let order = self.port.order()?;
            self.obey(order)
        }
    }

    fn obey(&mut self, order: order::Kind) -> Result<(), Halt> {
        match order {
            order::Kind::Submit(submit) => {
                let request = submit.id;
                if let Err(rejected) = self.scheduler.submit(wire::request(submit)) {
                    let kind = Some(output::Kind::Refused(rejected.to_string()));
                    self.refusals.push(Output { request, kind });
                }
            }
            order::Kind::Cancel(id) => self.scheduler.cancel(id),
            _ => return Err(Halt::OutOfTurn),
        }
        Ok(())
    }

    /// Sends what is new, if anything is.
    fn report(&mut self) -> Result<(), Halt> {
        let mut outputs = std::mem::take(&mut self.refusals);
        outputs.extend(self.scheduler.take_outputs().into_iter().map(wire::output));
        let load @ Load { free_pages, free_rows, preemptions } = self.scheduler.load();
        if std::mem::replace(&mut self.reported, load) == load && outputs.is_empty() {
            return Ok(());
        }
        self.port.report(report::Kind::Stepped(Stepped {
            outputs,
            free_pages,
            free_rows,
            preemptions,
        }))
    }
}

#[cfg(test)]
#[path = "../../scheduler/tests/scheduling/fake.rs"]
mod fake;

#[cfg(test)]
mod tests {
    use baton_model::{Limits, Pick, Sampling};
    use baton_proto::v1::cluster::Submit;
    use tokio::sync::mpsc;

    use super::fake::{Fake, alone};
    use super::*;

    #[test]
    fn steps_go_on_while_reports_find_no_room_and_then_leave_together() {
        let limits = Limits { rows: 1, pages: 8, context: 16, step_tokens: 4, step_reads: 1 };
        let mut engine = Fake::new(limits, 4, 1);
        engine.reserve(&limits).unwrap();
        let ((inbox, orders), (reports, mut outbox)) = (mpsc::channel(1), mpsc::channel(1));
        let mut rank =
            Rank::new(Scheduler::new(limits, &engine.profile()), Port { orders, reports });
        let mut tokens = vec![7];
        let submit = Submit { prompt: tokens.clone(), max_tokens: 9, ..Submit::default() };
        inbox.try_send(order::Kind::Submit(submit)).unwrap();

        let mut tokens_after = |steps: usize| {
            (0..2 * steps).for_each(|_| rank.turn(&mut engine).unwrap());
            let Ok(report::Kind::Stepped(step)) = outbox.try_recv() else { panic!("no report") };
            let drawn = step.outputs.into_iter().filter_map(|output| match output.kind {
                Some(output::Kind::Token(picked)) => Some(picked.token),
                _ => None,
            });
            drawn.collect::<Vec<_>>()
        };
        let reported = [tokens_after(5), tokens_after(1)];
        for _ in 0..6 {
            tokens.push(alone(&tokens, Pick::Sample(Sampling::GREEDY), None).token);
        }
        assert_eq!(reported, [&tokens[1..2], &tokens[2..]]);
    }
}
