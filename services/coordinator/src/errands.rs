//! The leader's end of a standby's call. Its requests are jobs like any other, whose events go back
//! in batches. They are cancelled when the call ends, and the standby then moves them itself.

use std::collections::HashMap;
use std::task::{Poll, ready};

use baton_proto::v1::cluster::{Ending, Failed, Leader, News, Order, Output, Submit, Transferred};
use baton_proto::v1::cluster::{order, output::Kind};
use baton_proto::{CLUSTER_PROTOCOL, HEARTBEAT};
use futures::stream::{self, BoxStream, SelectAll, abortable};
use futures::{FutureExt, StreamExt};
use tokio::sync::mpsc;
use tokio::time::{MissedTickBehavior, interval};
use tonic::{Status, Streaming};

use crate::actor::Origin;
use crate::{Event, Failure, Finish, Handle, Job, Timing};

/// The most events in one message.
const BATCH: usize = 1024;

struct Told {
    request: u64,
    /// A stop token waits for the end that follows it. A standby that heard only the token would go
    /// on past it under the next leader.
    stop: Option<Event>,
    event: Event,
    /// Zero but at the end.
    timing: Timing,
}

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
                for told in [first].into_iter().chain(more).take(BATCH) {
                    let Told { request, stop, event, timing } = told;
                    if let Event::End(_) = event {
                        cancels.remove(&request);
                        next.transferred.extend(transferred(request, timing));
                    }
                    stop.into_iter().chain([event]).try_for_each(|it| add(&mut next, request, it))?;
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
    let (request, stop_tokens) = (submit.id, submit.stop_tokens.clone());
    let told = move |event| Told { request, stop: None, event, timing: Timing::default() };
    let open_ended = submit.forwarded.as_ref().is_some_and(|forwarded| forwarded.open_ended);
    // The standby has checked the job against the workers, so they must have been lost since.
    let Ok(mut events) = cluster.enqueue(Job::from(submit), Origin::Standby { open_ended }).await
    else {
        return stream::iter([told(Event::End(Err(Failure::WorkerLost)))]).boxed();
    };
    let mut stop = None;
    let tell = stream::poll_fn(move |context| {
        while let Some(event) = ready!(events.poll_next_unpin(context)) {
            let timing = match &event {
                Event::Token(it) if stop.is_none() && stop_tokens.contains(&it.token) => {
                    stop = Some(event);
                    continue;
                }
                Event::End(_) => events.timing(),
                _ => Timing::default(),
            };
            return Poll::Ready(Some(Told { stop: stop.take(), timing, ..told(event) }));
        }
        Poll::Ready(None)
    });
    tell.boxed()
}

fn transferred(
    request: u64,
    Timing { transfer, retry, retries, .. }: Timing,
) -> Option<Transferred> {
    let [transfer_micros, retry_micros] = [transfer, retry].map(|time| time.as_micros() as u64);
    let any = transfer_micros > 0 || retries > 0;
    any.then_some(Transferred { request, transfer_micros, retry_micros, retries })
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
