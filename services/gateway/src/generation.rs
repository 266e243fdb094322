//! A reply that is under way: a job for each choice, and one stream of all their deltas.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use baton_coordinator::{Events, Timing};
use futures::future::Either;
use futures::stream::{SelectAll, select_all};
use futures::{Stream, StreamExt};

use crate::delta::{Delta, Usage};
use crate::error::{Error, Result};
use crate::metrics::Meter;
use crate::request::MAX_SCORES;
use crate::transcript::Transcript;

/// One choice's deltas. The last item has a finish or is an error. Dropping it cancels the job.
pub struct Choice {
    pub index: u32,
    /// None once the choice has ended, which frees a job that a stop string cut short.
    pub events: Option<Events>,
    pub transcript: Transcript,
    pub meter: Meter,
}

impl Choice {
    /// Waits until a worker has been through the prompt, which is then in its prefix cache.
    pub async fn prefilled(&mut self) -> Result<()> {
        std::future::poll_fn(|context| {
            self.catch_up(context);
            self.transcript.prefilled().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Takes in the events that are waiting, and never waits for more.
    fn catch_up(&mut self, context: &mut Context<'_>) {
        let Self { events, transcript, meter, .. } = self;
        while let Some(source) = events
            && let Poll::Ready(Some(event)) = source.poll_next_unpin(context)
        {
            meter.see(&event);
            transcript.apply(event);
            if transcript.ended() {
                let timing = source.timing();
                transcript.time(timing);
                meter.end(transcript.finish(), timing);
                *events = None;
            }
        }
    }
}

impl Stream for Choice {
    type Item = Result<Delta>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.catch_up(context);
        match self.transcript.take() {
            None if self.events.is_some() => Poll::Pending,
            Some(Ok(delta)) => Poll::Ready(Some(Ok(Delta { index: self.index, ..delta }))),
            end => Poll::Ready(end),
        }
    }
}

/// A reply's deltas, whose usage and timing are those of the whole reply. The last item has the
/// timing or is an error. Dropping it cancels every job.
pub struct Generation {
    /// Most replies have one, which is spared the cost of a set. None after an error.
    choices: Option<Either<Choice, SelectAll<Choice>>>,
    /// Choices for each prompt.
    n: u32,
    /// What each choice has added to `usage`.
    counted: Vec<Usage>,
    usage: Usage,
    unfinished: usize,
    /// The first choice's.
    timing: Option<Timing>,
}

impl Generation {
    pub fn new(mut choices: Vec<Choice>, n: u32, prompt_tokens: u32) -> Self {
        let unfinished = choices.len();
        let choices = match unfinished {
            1 => choices.pop().map(Either::Left),
            _ => Some(Either::Right(select_all(choices))),
        };
        let usage = Usage { prompt: prompt_tokens, ..Usage::default() };
        let counted = vec![Usage::default(); unfinished];
        Self { choices, n, counted, usage, unfinished, timing: None }
    }

    /// Each choice whole, in order, and what the last delta said of the whole reply.
    pub async fn join(mut self) -> Result<(Vec<Delta>, Usage, Option<Timing>)> {
        let mut choices = vec![Delta::default(); self.counted.len()];
        let mut scores = 0;
        while let Some(delta) = self.next().await.transpose()? {
            scores += delta.score_count();
            if scores > MAX_SCORES {
                let cause = format!("a reply that is not streamed may hold at most {MAX_SCORES}");
                return Err(Error::invalid("logprobs", cause));
            }
            choices[delta.index as usize].append(delta);
        }
        Ok((choices, self.usage, self.timing))
    }

    fn restate(&mut self, delta: &mut Delta) {
        let before = std::mem::replace(&mut self.counted[delta.index as usize], delta.usage);
        self.usage.completion += delta.usage.completion - before.completion;
        // The other choices of a prompt find it cached only because the first has computed it.
        if delta.index.is_multiple_of(self.n) {
            self.usage.cached += delta.usage.cached - before.cached;
        }
        if delta.index == 0 {
            self.timing = delta.timing;
        }
        self.unfinished -= usize::from(delta.finish.is_some());
        (delta.usage, delta.timing) = (self.usage, self.timing.filter(|_| self.unfinished == 0));
    }
}

impl Stream for Generation {
    type Item = Result<Delta>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some(choices) = &mut self.choices else { return Poll::Ready(None) };
        let mut item = ready!(choices.poll_next_unpin(context));
        match &mut item {
            Some(Ok(delta)) => self.restate(delta),
            _ => self.choices = None,
        }
        Poll::Ready(item)
    }
}
