//! From a job's events to its reply's deltas, with no I/O: text, stop strings, the echo and usage.
//! The deltas joined are the same whenever they are taken.

use std::collections::VecDeque;
use std::sync::Arc;

use baton_coordinator::{self as coordinator, Event, Timing};
use baton_model::Picked;

use crate::delta::{Delta, Finish, Score, Usage};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::request::{Tokenized, Valid};
use crate::text::{Stops, Utf8};

/// The most tokens in a delta, which bounds a message's size and the time to write it.
const DELTA_TOKENS: usize = 1024;

/// One reply in the making.
pub struct Transcript {
    model: Arc<Model>,
    stop_tokens: Vec<u32>,
    stops: Stops,
    utf8: Utf8,
    /// The prompt, until it has been echoed.
    echo: Option<Tokenized>,
    /// For each prompt token but the first, if the request asked for log-probabilities.
    prompt_scores: Option<Vec<Picked>>,
    /// Characters so far, held ones included.
    offset: usize,
    usage: Usage,
    deltas: VecDeque<Delta>,
    failure: Option<Error>,
    ended: bool,
}

impl Transcript {
    /// Parts a request into the job and the transcript that awaits its events.
    pub fn begin(model: Arc<Model>, Valid { job, stops, echo }: Valid) -> (coordinator::Job, Self) {
        let transcript = Self {
            model,
            stop_tokens: job.stop_tokens.clone(),
            stops: Stops::new(stops),
            utf8: Utf8::default(),
            echo,
            prompt_scores: job.prompt_logprobs.map(|_| Vec::new()),
            offset: 0,
            usage: Usage { prompt: job.prompt.len() as u32, ..Usage::default() },
            deltas: VecDeque::new(),
            failure: None,
            ended: false,
        };
        (job, transcript)
    }

    /// Once true, the job is of no more use, and no more events may be applied.
    pub fn ended(&self) -> bool {
        self.ended
    }

    pub fn apply(&mut self, event: Event) {
        match event {
            Event::Started { cached_tokens } => self.usage.cached = cached_tokens,
            Event::Scores(scores) => self.prompt_scores = Some(scores),
            Event::Token(picked) => self.token(picked),
            Event::End(Ok(coordinator::Finish::Stop)) => self.end(Finish::Stop),
            Event::End(Ok(coordinator::Finish::Length)) => self.end(Finish::Length),
            Event::End(Err(failure)) => (self.failure, self.ended) = (Some(failure.into()), true),
        }
    }

    /// Why the reply finished, if it has and its last delta is yet to be taken.
    pub fn finish(&self) -> Option<Finish> {
        self.deltas.back()?.finish
    }

    /// Puts the job's timing on the delta that finished the reply, if one did.
    pub fn time(&mut self, timing: Timing) {
        if let Some(last) = self.deltas.back_mut().filter(|last| last.finish.is_some()) {
            last.timing = Some(timing);
        }
    }

    /// The oldest delta not yet taken; after them all, the failure if there was one.
    pub fn take(&mut self) -> Option<Result<Delta>> {
        self.deltas.pop_front().map(Ok).or_else(|| self.failure.take().map(Err))
    }

    fn token(&mut self, Picked { token, logprob, top }: Picked) {
        let mut delta = self.open_delta();
        delta.ids.push(token);
        if logprob.is_some() {
            delta.scores.push(Score { id: token, logprob, top, offset: self.offset });
        }
        let mut text = String::new();
        if !self.stop_tokens.contains(&token) {
            self.utf8.push(self.model.tokenizer.reply_bytes(token), &mut text);
        }
        self.offset += text.chars().count();
        self.usage.completion += 1;
        let stopped = self.stops.push(&text, &mut delta.text);
        self.close_delta(delta, stopped.then_some(Finish::Stop));
    }

    fn end(&mut self, finish: Finish) {
        let (mut delta, mut text) = (self.open_delta(), String::new());
        self.utf8.finish(&mut text);
        let stopped = self.stops.push(&text, &mut delta.text);
        self.stops.finish(&mut delta.text);
        self.close_delta(delta, Some(if stopped { Finish::Stop } else { finish }));
    }

    /// The newest delta if it has room, so that a reader who is behind catches up in one message.
    fn open_delta(&mut self) -> Delta {
        if let Some(prompt) = self.echo.take() {
            self.echo_prompt(prompt);
        }
        let has_room = |delta: &mut Delta| !delta.echoed && delta.ids.len() < DELTA_TOKENS;
        self.deltas.pop_back_if(has_room).unwrap_or_default()
    }

    fn close_delta(&mut self, delta: Delta, finish: Option<Finish>) {
        self.ended = finish.is_some();
        self.deltas.push_back(Delta { finish, usage: self.usage, ..delta });
    }

    fn echo_prompt(&mut self, Tokenized { ids, text }: Tokenized) {
        let (mut utf8, mut decoded) = (Utf8::default(), String::new());
        let (mut offsets, mut offset) = (Vec::with_capacity(ids.len()), 0);
        for &id in &ids {
            offsets.push(offset);
            let start = decoded.len();
            utf8.push(self.model.tokenizer.bytes(id), &mut decoded);
            offset += decoded[start..].chars().count();
        }
        utf8.finish(&mut decoded);
        // The echo of text is the text as sent, without what the tokenizer put before it.
        let start = text.as_ref().and_then(|text| decoded.rfind(text)).unwrap_or(0);
        let added = decoded[..start].chars().count();
        let text = text.unwrap_or(decoded);
        self.offset = text.chars().count();

        let blank = Delta { echoed: true, usage: self.usage, ..Delta::default() };
        let mut delta = Delta { text, ..blank.clone() };
        if let Some(picks) = self.prompt_scores.take() {
            let first = Picked { token: ids[0], logprob: None, top: Vec::new() };
            for (Picked { token, logprob, top }, offset) in
                [first].into_iter().chain(picks).zip(offsets)
            {
                if delta.scores.len() == DELTA_TOKENS {
                    self.deltas.push_back(std::mem::replace(&mut delta, blank.clone()));
                }
                delta.scores.push(Score {
                    id: token,
                    logprob,
                    top,
                    offset: offset.saturating_sub(added),
                });
            }
        }
        self.deltas.push_back(delta);
    }
}
