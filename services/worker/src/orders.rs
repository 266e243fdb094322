//! What the device's thread does for each order, once the model is loaded.
//!
//! Running out of memory in a step, an abort and a strategy that does not work are setbacks: the
//! epoch ends, the coordinator is told, and the worker waits for its next order. Any other error
//! stops the worker.

use std::convert::Infallible;
use std::sync::Arc;

use baton_model::{Engine, Error, Limits, Parallelism, Strategy};
use baton_proto::v1::cluster::{self, Cause, Connect, Measured, Nothing, Reserved, Serve, Setback};
use baton_proto::v1::cluster::{answer::Kind as Answer, order::Kind as Order, report};
use sha2::{Digest, Sha256};
use tokio::sync::watch;

use crate::experts::Tally;
use crate::lockstep::Lockstep;
use crate::mesh::Mesh;
use crate::port::{Halt, Port};
use crate::serve::Rank;
use crate::transfer::Stock;

const DONE: Answer = Answer::Done(Nothing {});

/// All that outlasts a session.
pub struct Outfit {
    engine: Box<dyn Engine>,
    parallelism: Parallelism,
    /// Never set for a group of one.
    mesh: watch::Receiver<Option<Arc<Mesh>>>,
    stock: Arc<Stock>,
    reserved: Option<Limits>,
    /// Those last adopted, which spare a new coordinator the tuning.
    tactics: Option<Vec<u8>>,
    /// Present from `serve` until the next warmup.
    rank: Option<Rank>,
}

impl Outfit {
    pub fn new(
        engine: Box<dyn Engine>,
        parallelism: Parallelism,
        mesh: watch::Receiver<Option<Arc<Mesh>>>,
        stock: Arc<Stock>,
    ) -> Self {
        Self { engine, parallelism, mesh, stock, reserved: None, tactics: None, rank: None }
    }

    /// Obeys one coordinator until it is gone, and then drops its requests and leaves the exchange.
    pub fn obey_all(&mut self, mut port: Port) -> Result<(), Halt> {
        match self.answer_all(&mut port) {
            Err(Halt::Closed) => {}
            Err(halt) => return Err(halt),
        }
        port.pulse.watched(|| self.engine.disconnect());
        self.rank = None;
        Ok(())
    }

    /// Says that the model is loaded, and answers each order from then on.
    fn answer_all(&mut self, port: &mut Port) -> Result<Infallible, Halt> {
        let digest = Sha256::digest(self.engine.identity());
        let model = digest[..8].iter().map(|byte| format!("{byte:02x}")).collect();
        let mut answer = Some(Answer::Loaded(model));
        loop {
            if let kind @ Some(_) = answer {
                port.report(report::Kind::Answer(cluster::Answer { kind }))?;
            }
            answer = match port.order()? {
                // What a lost coordinator has left in the queue is of no use.
                _ if port.orders.is_closed() => return Err(Halt::Closed),
                order @ (Order::Submit(_)
                | Order::Cancel(_)
                | Order::Release(_)
                | Order::Adopt(_)
                | Order::StartEarly(_)
                | Order::Resume(_)) => {
                    self.rank.as_mut().ok_or(Halt::OutOfTurn)?.obey(order)?;
                    None
                }
                order => Some(self.obey(order, port)?),
            };
        }
    }

    fn obey(&mut self, order: Order, port: &mut Port) -> Result<Answer, Halt> {
        let engine = self.engine.as_mut();
        match order {
            Order::Describe(_) => Ok(Answer::Profile(engine.profile().into())),
            Order::Measure(measure) => {
                let strategy = measure.strategy.as_deref().map(strategy).transpose()?;
                let price =
                    |limits: cluster::Limits| engine.workspace_bytes(&limits.into(), strategy);
                let workspace_bytes = measure.candidates.into_iter().map(price).collect();
                Ok(Answer::Measured(Measured { workspace_bytes }))
            }
            Order::Connect(connect) => self.connect(connect),
            Order::Reserve(limits) => {
                // Warmup writes to pages, so whatever was lent out must end first.
                self.rank = None;
                port.pulse.experts.send_replace(None);
                let limits = limits.into();
                match self.reserved.replace(limits) {
                    None => engine.reserve(&limits)?,
                    Some(reserved) if reserved == limits => {}
                    Some(_) => return Err(Halt::OutOfTurn),
                }
                let shapes = engine.warmup_shapes(&limits).into_iter().map(Into::into).collect();
                Ok(Answer::Reserved(Reserved { shapes, cache: self.stock.open(engine)? }))
            }
            Order::Tune(_) => {
                Ok(Answer::Tactics(self.tactics.clone().map_or_else(|| engine.tune(), Ok)?))
            }
            Order::SetTactics(tactics) => {
                engine.set_tactics(self.tactics.insert(tactics))?;
                Ok(DONE)
            }
            Order::WarmUp(shape) => match engine.warm_up(shape.into()) {
                Ok(()) => Ok(DONE),
                Err(error) => self.survive(error.into()),
            },
            Order::Serve(serve) => {
                let Err(halt) = self.serve(serve, port);
                self.survive(halt)
            }
            Order::Disconnect(_) => {
                self.end_epoch("the coordinator ended the epoch");
                // A device that hangs may let go of an aborted step, and then hang here.
                port.pulse.watched(|| self.engine.disconnect());
                Ok(DONE)
            }
            _ => Err(Halt::OutOfTurn),
        }
    }

    fn connect(&mut self, connect: Connect) -> Result<Answer, Halt> {
        let (strategy, mesh) = (strategy(&connect.strategy)?, self.mesh.borrow().clone());
        let (mesh, limits) = mesh.zip(connect.limits).ok_or(Halt::OutOfTurn)?;
        let connected =
            mesh.form().and_then(|()| self.engine.connect(strategy, &limits.into(), mesh));
        Ok(connected.map_or_else(|error| self.setback(Cause::Strategy, error), |()| DONE))
    }

    fn serve(&mut self, serve: Serve, port: &mut Port) -> Result<Infallible, Halt> {
        if !serve.resume {
            let limits = serve.limits.ok_or(Halt::OutOfTurn)?.into();
            self.rank = Some(Rank::new(limits, self.engine.as_ref(), self.stock.loans.clone()));
            let tally = self.engine.expert_load().map(Tally::start).transpose()?;
            port.pulse.experts.send_replace(tally);
        }
        let group = self.mesh.borrow().clone().map(|mesh| Lockstep::new(mesh, self.parallelism));
        let rank = self.rank.as_mut().ok_or(Halt::OutOfTurn)?;
        rank.serve(self.engine.as_mut(), port, group)
    }

    /// Turns a step's failure into a setback, if it is one.
    fn survive(&self, halt: Halt) -> Result<Answer, Halt> {
        match halt {
            Halt::Engine(error @ (Error::Aborted | Error::OutOfMemory(_))) => {
                Ok(self.setback(Cause::OutOfMemory, error))
            }
            halt => Err(halt),
        }
    }

    /// `cause` is what the error means, unless it is only the echo of an abort.
    fn setback(&self, cause: Cause, error: Error) -> Answer {
        let first_reason = self.end_epoch(&error.to_string());
        let (cause, reason) = match (error, first_reason) {
            (Error::Aborted, Some(reason)) => (Cause::Aborted, reason),
            (error, _) => (cause, error.to_string()),
        };
        Answer::Setback(Setback { cause: cause.into(), reason })
    }

    fn end_epoch(&self, reason: &str) -> Option<String> {
        self.mesh.borrow().as_ref().map(|mesh| mesh.end(reason))
    }
}

fn strategy(name: &str) -> Result<Strategy, Halt> {
    name.parse().map_err(|_| Halt::OutOfTurn)
}
