//! A call's `grpc-timeout`, held for the whole stream: tonic holds it only until the headers.

use std::sync::{Arc, Mutex, PoisonError};
use std::task::Poll;
use std::time::Duration;

use futures::{Stream, StreamExt};
use tokio::task::JoinSet;
use tokio::time::Instant;
use tonic::Status;
use tonic::metadata::MetadataMap;

/// When a call that has just arrived must end. The header is up to eight digits and a unit.
pub fn of(metadata: &MetadataMap) -> Option<Instant> {
    let header = metadata.get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = header.split_at(header.len().checked_sub(1)?);
    let unit = match unit {
        "H" => Duration::from_hours(1),
        "M" => Duration::from_mins(1),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    Instant::now().checked_add(unit * count.parse().ok()?)
}

/// Drops `replies` at the deadline, from a task of its own, as the stream of a client that has
/// stopped reading is not polled.
pub fn enforce<T>(
    deadline: Instant,
    replies: impl Stream<Item = Result<T, Status>> + Send + Unpin + 'static,
) -> impl Stream<Item = Result<T, Status>> + Send {
    let replies = Arc::new(Mutex::new(Some(replies)));
    let (mut timer, doomed) = (JoinSet::new(), Arc::downgrade(&replies));
    timer.spawn(async move {
        tokio::time::sleep_until(deadline).await;
        if let Some(replies) = doomed.upgrade() {
            *replies.lock().unwrap_or_else(PoisonError::into_inner) = None;
        }
    });
    futures::stream::poll_fn(move |context| {
        if let Poll::Ready(fired) = timer.poll_join_next(context) {
            let expired =
                |_| Err(Status::deadline_exceeded("the deadline passed during generation"));
            return Poll::Ready(fired.map(expired));
        }
        let mut replies = replies.lock().unwrap_or_else(PoisonError::into_inner);
        replies.as_mut().map_or(Poll::Pending, |replies| replies.poll_next_unpin(context))
    })
}
