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
    let mut rank = Rank { reported: scheduler.load(), scheduler, port, refusals: Vec::new() };
    loop {
        while let Some(order) = rank.port.try_order()? {
            rank.obey(order)?;
        }
        if let Some(step) = rank.scheduler.plan() {
            engine.launch(&step)?;
        } else if rank.scheduler.in_flight() {
            rank.scheduler.complete(engine.finish()?);
            if rank.port.has_room() {
                rank.report()?;
            }
        } else {
            rank.report()?;
            let order = rank.port.order()?;
            rank.obey(order)?;
        }
    }
}

struct Rank {
    scheduler: Scheduler,
    port: Port,
    refusals: Vec<Output>,
    reported: Load,
}

impl Rank {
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
