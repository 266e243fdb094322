//! The decision core, with the test playing the workers.

mod balance;
mod handoffs;
mod plans;
mod recovery;
mod requests;
mod rolls;
mod simulation;
mod warmup;

use baton_model::{Parallelism, Sampling};
use baton_proto::CLUSTER_PROTOCOL;
use baton_proto::v1::cluster::{Answer, Hello, Limits, Measured, Nothing, Profile, Reserved};
use baton_proto::v1::cluster::{Ending, Output, Shape, Stepped, Submit, answer, output, report};

use super::*;
use crate::{Layout, Serving};

const A: WorkerId = WorkerId(0);
const B: WorkerId = WorkerId(1);
const GROUP: GroupId = GroupId { role: Role::Both, number: 0 };
const SHAPES: [Shape; 2] = [Shape { sequences: 1, tokens: 8 }, Shape { sequences: 2, tokens: 1 }];

fn hello(group: u32, rank: u32) -> Hello {
    let (role, address) = ("both".into(), format!("host{rank}:1"));
    Hello {
        protocol: CLUSTER_PROTOCOL,
        role,
        group,
        rank,
        pid: 70 + group,
        address,
        ..Hello::default()
    }
}

fn job(prompt: impl IntoIterator<Item = u32>, max_tokens: Option<u32>) -> Job {
    Job {
        prompt: prompt.into_iter().collect(),
        max_tokens,
        sampling: Sampling::GREEDY,
        stop_tokens: Vec::new(),
        logprobs: None,
        prompt_logprobs: None,
        generated: 0,
        rules: Default::default(),
        priority: 0,
        cache_salt: None,
        has_deadline: false,
        span: tracing::Span::none(),
    }
}

fn ranks(ranks: u32) -> Settings {
    Settings { layout: Layout { ranks, parallelism: Parallelism::Data }, ..Settings::default() }
}

/// A device with two rows.
fn device(context: u32) -> Profile {
    Profile {
        page_tokens: 2,
        page_bytes: 1,
        memory: 1 << 20,
        preferred: Some(Limits {
            rows: 2,
            pages: 4096,
            context,
            step_tokens: 8,
            step_reads: 2,
            snapshots: 0,
        }),
        strategies: vec!["one-sided".into(), "nccl-send-recv".into()],
        ..Profile::default()
    }
}

/// What a sound worker answers at once.
fn sound(order: &order::Kind, device: &Profile) -> Option<answer::Kind> {
    use order::Kind::*;
    Some(match order {
        Describe(_) => answer::Kind::Profile(device.clone()),
        Measure(_) => answer::Kind::Measured(Measured { workspace_bytes: vec![1] }),
        Reserve(_) => answer::Kind::Reserved(Reserved { shapes: SHAPES.into(), cache: None }),
        Tune(_) => answer::Kind::Tactics(vec![7]),
        LoadModel(_) => answer::Kind::Loaded("model".into()),
        Connect(_) | SetTactics(_) | WarmUp(_) | Disconnect(_) => answer::Kind::Done(Nothing {}),
        _ => return None,
    })
}

impl Cluster {
    /// A ready group whose workers' ids are their ranks.
    fn group(settings: Settings, device: &Profile) -> Self {
        let mut cluster = Self::gathered(settings);
        cluster.play(|_, order| sound(order, device));
        cluster
    }

    fn gathered(settings: Settings) -> Self {
        let (ranks, mut cluster) = (settings.layout.ranks, Self::new(settings));
        (0..ranks).for_each(|rank| cluster.join(WorkerId(rank), hello(0, rank)));
        cluster
    }

    /// Answers orders until there are no more, and gives every action on the way.
    fn play(
        &mut self,
        mut worker: impl FnMut(WorkerId, &order::Kind) -> Option<answer::Kind>,
    ) -> Vec<Action> {
        let mut seen = Vec::new();
        while !self.outside.actions.is_empty() {
            for action in self.take_actions() {
                if let Action::Order(id, order) = &action
                    && let kind @ Some(_) = worker(*id, order)
                {
                    self.report(*id, report::Kind::Answer(Answer { kind }));
                }
                seen.push(action);
            }
        }
        seen
    }

    fn say<const N: usize>(&mut self, id: WorkerId, request: RequestId, kinds: [output::Kind; N]) {
        let outputs = kinds.map(|kind| Output { request, kind: Some(kind) }).into();
        self.report(id, report::Kind::Stepped(Stepped { outputs, ..Stepped::default() }));
    }

    fn finish(&mut self, id: WorkerId, request: RequestId) {
        self.say(id, request, [output::Kind::Ended(Ending::Length.into())]);
    }

    /// The last action, which must hand a request to a worker.
    fn placed(&mut self) -> (WorkerId, Submit) {
        match self.take_actions().pop() {
            Some(Action::Order(worker, order::Kind::Submit(submit))) => (worker, submit),
            other => panic!("expected a placement, found {other:?}"),
        }
    }

    fn place_of(&mut self, job: Job) -> (WorkerId, RequestId) {
        let (id, _) = self.submit(job).unwrap();
        (self.placed().0, id)
    }
}
