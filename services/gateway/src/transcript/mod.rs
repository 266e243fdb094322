//! From a job's events to its choice's deltas, with no I/O: text, stop strings and usage. The deltas
//! joined are the same whenever they are taken.

mod prompt;

use std::collections::VecDeque;
use std::sync::Arc;

use baton_coordinator::{self as coordinator, Event, Job, Timing};
use baton_model::Picked;

use crate::delta::{Delta, Finish, Score, Stop, Usage};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::request::Tokenized;
use crate::text::{Stops, Utf8};
use crate::turn::{Offer, Reader, Thinking};

/// The most tokens in a delta, which bounds a message's size and the time to write it.
const DELTA_TOKENS: usize = 1024;

/// What a request says of how its tokens become a reply.
pub struct Style {
    /// They have seen no text.
    pub stops: Stops,
    pub include_stop: bool,
    pub skip_special_tokens: bool,
    pub echo: bool,
    pub thinking: Thinking,
    pub offer: Option<Offer>,
    /// The field that any grammar came from.
    pub grammar_field: &'static str,
}

/// One choice in the making.
pub struct Transcript {
    model: Arc<Model>,
    style: Arc<Style>,
    stop_tokens: Vec<u32>,
    min_tokens: u32,
    utf8: Utf8,
    stops: Stops,
    reader: Reader,
    /// The newest token's text, before and after the search for stops. Kept for their memory.
    scratch: [String; 2],
    /// The prompt, if it is to be echoed or scored and has not yet been.
    prompt: Option<Tokenized>,
    /// For each prompt token but the first, if the request asked for log-probabilities.
    prompt_scores: Option<Vec<Picked>>,
    /// Characters so far, held ones included.
    offset: usize,
    usage: Usage,
    stop: Option<Stop>,
    deltas: VecDeque<Delta>,
    failure: Option<Error>,
    ended: bool,
}

impl Transcript {
    /// Awaits the events of `job`, whose prompt was made from `text`.
    pub fn new(model: Arc<Model>, style: Arc<Style>, job: &Job, text: Option<&str>) -> Self {
        let prompt = || Tokenized { ids: job.prompt.clone(), text: text.map(String::from) };
        Self {
            model,
            stop_tokens: job.stop_tokens.clone(),
            min_tokens: job.rules.min_tokens,
            utf8: Utf8::default(),
            stops: style.stops.clone(),
            reader: Reader::new(style.thinking, style.offer.clone()),
            scratch: Default::default(),
            prompt: (style.echo || job.prompt_logprobs.is_some()).then(prompt),
            prompt_scores: job.prompt_logprobs.map(|_| Vec::new()),
            style,
            offset: 0,
            usage: Usage { prompt: job.prompt.len() as u32, ..Usage::default() },
            stop: None,
            deltas: VecDeque::new(),
            failure: None,
            ended: false,
        }
    }

    /// Once true, the job is of no more use, and no more events may be applied.
    pub fn ended(&self) -> bool {
        self.ended
    }

    /// Set once a worker has been through the prompt, or the job has failed.
    pub fn prefilled(&self) -> Option<Result<()>> {
        (self.ended || self.usage.completion > 0).then(|| self.failure.clone().map_or(Ok(()), Err))
    }

    pub fn apply(&mut self, event: Event) {
        match event {
            Event::Started { cached_tokens } => self.usage.cached = cached_tokens,
            Event::Scores(scores) => self.prompt_scores = Some(scores),
            Event::Token(picked) => self.token(picked),
            Event::End(Ok(coordinator::Finish::Stop)) => self.end(Finish::Stop),
            Event::End(Ok(coordinator::Finish::Length)) => self.end(Finish::Length),
            Event::End(Err(failure)) => {
                self.failure = Some(Error::failed(failure, self.style.grammar_field));
                self.ended = true;
            }
        }
    }

    /// Why the choice finished, if it has and its last delta is yet to be taken.
    pub fn finish(&self) -> Option<Finish> {
        self.deltas.back()?.finish
    }

    /// Puts the job's timing on the delta that finished the choice, if one did.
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
        self.usage.completion += 1;
        let stops = self.stop_tokens.contains(&token);
        if stops && !self.model.eos.contains(&token) {
            self.stop = Some(Stop::Token(token));
        }
        let (bytes, special) = self.model.tokenizer.piece(token);
        let shown = !special || !self.style.skip_special_tokens || self.reader.needs(bytes);
        if shown && (!stops || self.style.include_stop) {
            self.utf8.push(bytes, &mut self.scratch[0]);
        }
        self.offset += self.scratch[0].chars().count();
        self.close_delta(delta, None);
    }

    fn end(&mut self, finish: Finish) {
        let delta = self.open_delta();
        self.utf8.finish(&mut self.scratch[0]);
        self.close_delta(delta, Some(finish));
    }

    /// The newest delta if it has room, so that a reader who is behind catches up in one message.
    fn open_delta(&mut self) -> Delta {
        if let Some(prompt) = self.prompt.take() {
            let (echo, scores) = (self.style.echo, self.prompt_scores.take());
            let deltas = prompt::deltas(&self.model.tokenizer, prompt, echo, scores);
            self.offset = deltas[0].echo.chars().count();
            self.deltas.extend(deltas.into_iter().map(|of| Delta { usage: self.usage, ..of }));
        }
        let has_room = |delta: &mut Delta| (1..DELTA_TOKENS).contains(&delta.ids.len());
        self.deltas.pop_back_if(has_room).unwrap_or_default()
    }

    /// Passes the new text through the stops and the reader, either of which may end the choice.
    fn close_delta(&mut self, mut delta: Delta, mut finish: Option<Finish>) {
        let [text, released] = &mut self.scratch;
        if self.usage.completion <= self.min_tokens {
            released.push_str(text);
        } else if let Some(stop) = self.stops.push(text, released) {
            released.push_str(if self.style.include_stop { &stop } else { "" });
            (self.stop, finish) = (Some(Stop::Text(stop)), Some(Finish::Stop));
        } else if finish.is_some() {
            self.stops.finish(released);
        }
        self.reader.push(released, &mut delta.said);
        self.scratch.iter_mut().for_each(String::clear);

        finish = self.reader.is_complete().then_some(Finish::Stop).or(finish);
        if finish.is_some() {
            self.reader.finish(&mut delta.said);
            (delta.stop, self.ended) = (self.stop.take(), true);
        }
        delta.finish = match finish {
            Some(Finish::Stop) if self.reader.chose_to_call() => Some(Finish::ToolCalls),
            finish => finish,
        };
        delta.usage = self.usage;
        self.deltas.push_back(delta);
    }
}
