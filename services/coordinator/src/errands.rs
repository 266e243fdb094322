//! The leader's end of a standby's call. Its requests are jobs like any other, whose events go back
//! in batches. They are cancelled when the call ends, and the standby then moves them itself.

use std::collections::HashMap;
use std::future::ready;

use baton_proto::v1::cluster::{Ending, Failed, Leader, News, Order, Output, Submit};
use baton_proto::v1::cluster::{order, output::Kind};
use baton_proto::{CLUSTER_PROTOCOL, HEARTBEAT};
use futures::stream::{self, BoxStream, SelectAll, abortable};
use futures::{FutureExt, StreamExt};
use tokio::sync::mpsc;
use tokio::time::{MissedTickBehavior, interval};
use tonic::{Status, Streaming};

use crate::{Event, Failure, Finish, Handle, Job};

/// The most events in one message.
const BATCH: usize = 1024;

/// A request's id, and events of it that must arrive together.
type Told = (u64, Option<Event>, Event);

/// Runs until the standby or this coordinator is gone.
pub async fn run(
    mut orders: Streaming<Order>,
    news: mpsc::Sender<Result<News, Status>>,
    cluster: Handle,
    source: String,
) -> Option<()> {
    let (mut jobs, mut cancels) = (SelectAll::new(), HashMap::new());
    let mut ticks = interval(HEARTBEAT);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut serving = cluster.serving();
    loop {
        let mut next = News::default();
        tokio::select! {
            order = orders.message() => match order.ok()??.kind? {
                order::Kind::Submit(submit) => {
                    let id = submit.id;
                    let (events, cancel) = abortable(start(submit, &cluster).await);
                    jobs.push(events);
                    cancels.insert(id, cancel);
                    continue;
                }
                order::Kind::Cancel(id) => {
                    cancels.remove(&id).inspect(|cancel| cancel.abort());
                    continue;
                }
                _ => return None,
            },
            Some(first) = jobs.next() => {
                let more = std::iter::from_fn(|| jobs.next().now_or_never()?);
                for (id, earlier, event) in [first].into_iter().chain(more).take(BATCH) {
                    if let Event::End(_) = event {
                        cancels.remove(&id);
                    }
                    earlier.into_iter().chain([event]).try_for_each(|it| add(&mut next, id, it))?;
                }
            }
            _ = ticks.tick() => next.leader = Some(describe(&cluster, &source)),
            changed = serving.changed() => {
                changed.ok()?;
                next.leader = Some(describe(&cluster, &source));
            }
        }
        news.send(Ok(next)).await.ok()?;
    }
}

fn describe(cluster: &Handle, source: &str) -> Leader {
    let status = serde_json::to_string(&*cluster.status().borrow()).expect("it is plain data");
    Leader { protocol: CLUSTER_PROTOCOL, source: source.into(), status }
}

async fn start(submit: Submit, cluster: &Handle) -> BoxStream<'static, Told> {
    let (id, stop_tokens) = (submit.id, submit.stop_tokens.clone());
    // The standby has checked the job against the workers, so they must have been lost since.
    let Ok(events) = cluster.submit_forwarded(Job::from(submit)).await else {
        return stream::iter([(id, None, Event::End(Err(Failure::WorkerLost)))]).boxed();
    };
    // A standby that heard a stop token and not the end would go on past it under the next leader.
    let mut held = None;
    let tell = move |event| match &event {
        Event::Token(picked) if stop_tokens.contains(&picked.token) && held.is_none() => {
            held = Some(event);
            ready(None)
        }
        _ => ready(Some((id, held.take(), event))),
    };
    events.filter_map(tell).boxed()
}

/// None if this coordinator has stopped.
fn add(news: &mut News, request: u64, event: Event) -> Option<()> {
    let mut output = |kind| news.outputs.push(Output { request, kind: Some(kind) });
    match event {
        Event::Started { cached_tokens } => output(Kind::Started(cached_tokens)),
        Event::Scores(scores) => scores.into_iter().for_each(|it| output(Kind::Score(it.into()))),
        Event::Token(picked) => output(Kind::Token(picked.into())),
        Event::End(Ok(Finish::Stop)) => output(Kind::Ended(Ending::Stop.into())),
        Event::End(Ok(Finish::Length)) => output(Kind::Ended(Ending::Length.into())),
        Event::End(Err(Failure::Stopped)) => return None,
        Event::End(Err(failure)) => {
            let failure = serde_json::to_string(&failure).expect("it is plain data");
            news.failed.push(Failed { request, failure });
        }
    }
    Some(())
}
