//! What a whole group is told next, given how all its ranks answered the last order:
//!
//! ```text
//! describe ─► measure ─► connect ─► reserve ─► tune ─► set_tactics ─► warm_up … ─► serve
//!    ▲                      │                                            │           │
//!    └───── disconnect ◄────┴────────────── any setback ─────────────────┴───────────┘
//! ```
//!
//! Stages whose results stand are passed by. Each setback strikes a strategy, lowers the shapes'
//! ceiling or counts as an interruption, of which few are allowed in a row, so the loop ends.

use baton_model::Limits;
use baton_proto::v1::cluster::{Cause, Connect, Measure, Nothing, Profile, Serve, Setback};
use baton_proto::v1::cluster::{answer::Kind as Answer, order::Kind as Order};

use super::shapes::Shapes;
use super::strategies::Strategies;
use super::{Plan, Planner};
use crate::Settings;

/// Epochs in a row that may end with nothing learnt and nothing served.
const INTERRUPTIONS: u32 = 3;

#[derive(Default)]
enum Stage {
    /// Waiting until every rank has loaded.
    #[default]
    Gathering,
    Describing,
    Measuring(Planner),
    Connecting,
    Reserving,
    Tuning,
    Sharing,
    Warming,
    Serving,
    Disconnecting,
}

/// Why the last order failed.
pub struct Trouble {
    pub rank: u32,
    pub setback: Setback,
    pub timed_out: bool,
}

#[derive(Default)]
pub struct Warmup {
    stage: Stage,
    pub strategies: Strategies,
    pub shapes: Shapes,
    plan: Option<Plan>,
    /// What some rank has reserved, perhaps for an earlier coordinator. It cannot change.
    pub reserved: Option<Limits>,
    pub page_tokens: u32,
    tactics: Option<Vec<u8>>,
    /// Set from the first `serve` until a rank is lost.
    pub served: Option<Limits>,
    pub interruptions: u32,
}

impl Warmup {
    pub fn is_gathering(&self) -> bool {
        matches!(self.stage, Stage::Gathering)
    }

    /// What the ranks are doing, to end "did not finish …".
    pub fn doing(&self) -> String {
        match (&self.stage, self.strategies.current(), self.shapes.current()) {
            (Stage::Connecting, Some(strategy), _) => format!("connecting by {strategy}"),
            (Stage::Warming, _, Some(shape)) => {
                format!("the warmup shape of {} × {} tokens", shape.sequences, shape.tokens)
            }
            (Stage::Reserving, ..) => "reserving memory".into(),
            (Stage::Tuning | Stage::Sharing, ..) => "tuning".into(),
            (Stage::Serving | Stage::Disconnecting, ..) => "leaving the exchange".into(),
            _ => "planning memory".into(),
        }
    }

    /// After the loss of a rank: the others leave the exchange, and then wait.
    pub fn regroup(&mut self) -> Option<Order> {
        if let Stage::Gathering | Stage::Disconnecting = self.stage {
            (self.stage, self.interruptions) = (Stage::Gathering, 0);
            return None;
        }
        Some(self.disconnect())
    }

    /// The next order, or why the group cannot serve. The epoch and addresses of a `connect` are
    /// left for the caller.
    pub fn advance(&mut self, answers: Vec<Answer>, settings: &Settings) -> Result<Order, String> {
        match &self.stage {
            Stage::Gathering | Stage::Disconnecting => {
                self.enter(Stage::Describing, Order::Describe(Nothing {}))
            }
            Stage::Describing => self.described(answers, settings),
            Stage::Measuring(planner) => {
                let prices = each(answers, |answer| match answer {
                    Answer::Measured(measured) => Some(measured.workspace_bytes),
                    _ => None,
                })?;
                match planner.decide(&prices) {
                    Ok(plan) => self.plan = Some(plan),
                    Err(reason) if self.strategies.current().is_none() => return Err(reason),
                    Err(reason) => {
                        self.strategies.strike(reason);
                        return self.enter(Stage::Describing, Order::Describe(Nothing {}));
                    }
                }
                self.connect()
            }
            Stage::Connecting => self.connected(),
            Stage::Reserving => {
                let Some(Answer::Reserved(reserved)) = answers.first() else {
                    return out_of_turn();
                };
                self.shapes.restart(&reserved.shapes);
                self.tune()
            }
            Stage::Tuning => {
                let Some(Answer::Tactics(tactics)) = answers.first() else { return out_of_turn() };
                self.tactics = Some(tactics.clone());
                self.tune()
            }
            Stage::Sharing => self.warm_up(),
            Stage::Warming => {
                self.shapes.pass();
                self.warm_up()
            }
            Stage::Serving => out_of_turn(),
        }
    }

    /// Learns from a setback, and ends the epoch.
    pub fn retreat(&mut self, trouble: Trouble) -> Result<Order, String> {
        let Trouble { rank, setback, timed_out } = trouble;
        let reason = match timed_out {
            true => format!("rank {rank}: {} timed out", self.doing()),
            false => format!("rank {rank}: {}", setback.reason),
        };
        match (&self.stage, setback.cause()) {
            (Stage::Connecting, cause) if timed_out || cause != Cause::Aborted => {
                self.strategies.strike(reason);
            }
            (Stage::Warming, Cause::OutOfMemory) => {
                let shape = self.doing();
                if !self.shapes.skip() {
                    return Err(format!("not even {shape} runs: {reason}"));
                }
                tracing::warn!("skipped {shape}: {reason}");
            }
            _ if self.interruptions == INTERRUPTIONS => {
                return Err(format!("the group's epochs keep ending: {reason}"));
            }
            _ => {
                self.interruptions += 1;
                tracing::warn!("the epoch ended, and another starts: {reason}");
            }
        }
        Ok(self.disconnect())
    }

    fn enter(&mut self, stage: Stage, order: Order) -> Result<Order, String> {
        self.stage = stage;
        Ok(order)
    }

    fn disconnect(&mut self) -> Order {
        self.stage = Stage::Disconnecting;
        Order::Disconnect(Nothing {})
    }

    fn limits(&self) -> Limits {
        let planned = self.plan.as_ref().map(|plan| plan.limits);
        self.reserved.or(planned).expect("the plan precedes its use")
    }

    fn described(&mut self, answers: Vec<Answer>, settings: &Settings) -> Result<Order, String> {
        let profiles: Vec<Profile> = each(answers, |answer| match answer {
            Answer::Profile(profile) => Some(profile),
            _ => None,
        })?;
        let strategy = self.strategies.choose(&profiles, settings.strategy)?;
        self.page_tokens = profiles.first().map_or(0, |profile| profile.page_tokens);
        if self.reserved.is_some() {
            return self.connect();
        }
        let planner = Planner::new(&profiles, settings)?;
        let candidates = planner.candidates().map(Into::into).collect();
        self.enter(Stage::Measuring(planner), Order::Measure(Measure { candidates, strategy }))
    }

    fn connect(&mut self) -> Result<Order, String> {
        let Some(strategy) = self.strategies.current().map(Into::into) else {
            return self.connected();
        };
        let connect =
            Connect { strategy, limits: Some(self.limits().into()), ..Connect::default() };
        self.enter(Stage::Connecting, Order::Connect(connect))
    }

    fn connected(&mut self) -> Result<Order, String> {
        if let Some(limits) = self.served {
            return self.serve(limits, true);
        }
        if let (None, Some(plan)) = (self.reserved.replace(self.limits()), &self.plan) {
            plan.lowered.iter().for_each(|line| tracing::warn!("{line}"));
            tracing::info!("{plan}");
        }
        self.enter(Stage::Reserving, Order::Reserve(self.limits().into()))
    }

    fn tune(&mut self) -> Result<Order, String> {
        match self.tactics.clone() {
            Some(tactics) => self.enter(Stage::Sharing, Order::SetTactics(tactics)),
            None => self.enter(Stage::Tuning, Order::Tune(Nothing {})),
        }
    }

    fn warm_up(&mut self) -> Result<Order, String> {
        if let Some(shape) = self.shapes.current() {
            return self.enter(Stage::Warming, Order::WarmUp(shape));
        }
        let proved @ Limits { rows, step_tokens, .. } = self.shapes.proved(self.limits());
        if proved != self.limits() {
            tracing::warn!(
                "serving only what was proved: {rows} sequences, steps of {step_tokens}"
            );
        }
        self.interruptions = 0;
        self.serve(proved, false)
    }

    fn serve(&mut self, limits: Limits, resume: bool) -> Result<Order, String> {
        self.served = Some(limits);
        self.enter(Stage::Serving, Order::Serve(Serve { limits: Some(limits.into()), resume }))
    }
}

fn out_of_turn<T>() -> Result<T, String> {
    Err("a rank answered out of turn".into())
}

fn each<T>(answers: Vec<Answer>, open: fn(Answer) -> Option<T>) -> Result<Vec<T>, String> {
    answers.into_iter().map(|answer| open(answer).map_or_else(out_of_turn, Ok)).collect()
}
