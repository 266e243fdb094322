//! A live request. It keeps all that another worker would need to go on from its last token, and
//! hides such a move from its reader.

use std::time::Duration;

use baton_model::{Picked, Rules};
use baton_proto::v1::cluster::{Forwarded, Submit};
use tracing::Span;

use super::{RequestId, Seat, Stage};
use crate::{Event, Failure, Job, Refusal, TRACE_TARGET, Timing, trace};

/// Losses of its group in a row after which a request is given up.
const FATAL_LOSSES: u32 = 3;
/// Tokens that end a row of losses. One would not do, as a replay's first comes of a prefill.
const TOKENS_TO_CLEAR: usize = 4;

pub struct Request {
    /// Its prompt grows by each token emitted, and its `prompt_logprobs` is unset once answered.
    job: Job,
    /// Its leading tokens that were not generated.
    prompt: usize,
    length: u32,
    /// Whether its client set no limit, so that `length` is only the context that it found.
    open_ended: bool,
    started: bool,
    /// The prompt's scores so far, until they are complete.
    scores: Vec<Picked>,
    /// Set once it is placed, though it may still be held.
    pub seat: Option<Seat>,
    /// Tokens that its rank is thought to have yet to prefill.
    pub backlog: usize,
    pub cancelled: bool,
    /// Set once a hand-off is given up. It then gets no other, so that nothing that a prefill worker
    /// still says of it can be taken for news.
    pub stays_local: bool,
    pub timing: Timing,
    /// When the part of its timing that is running began.
    lap: Duration,
    prefilled: bool,
    /// Losses of its group in a row, and its count of tokens at the last.
    losses: (u32, usize),
    stage: (Stage, Span),
}

/// A standby's request, on the leader.
impl From<Submit> for Job {
    fn from(submit: Submit) -> Self {
        let Submit {
            id: _,
            prompt,
            max_tokens,
            sampling,
            stop_tokens,
            logprobs,
            prompt_logprobs,
            hand_off: _,
            rules,
            generated,
            priority,
            cache_salt,
            forwarded,
        } = submit;
        let Forwarded { has_deadline, trace: headers, open_ended: _ } =
            forwarded.unwrap_or_default();
        let span = tracing::debug_span!(target: TRACE_TARGET, parent: None, "leader");
        trace::put_under(&span, |name| headers.get(name).cloned());
        Self {
            prompt,
            generated,
            max_tokens: Some(max_tokens),
            rules: rules.map(|rules| (*rules).into()).unwrap_or_default(),
            priority,
            cache_salt,
            sampling: sampling.unwrap_or_default().into(),
            stop_tokens,
            logprobs: logprobs.map(|count| count as u8),
            prompt_logprobs: prompt_logprobs.map(|count| count as u8),
            has_deadline,
            span,
        }
    }
}

impl Request {
    pub fn new(job: Job, open_ended: bool, context: u32, now: Duration) -> Result<Self, Refusal> {
        let prompt = job.prompt.len();
        let output = job.max_tokens.filter(|_| !open_ended).unwrap_or(1);
        if prompt == 0 {
            return Err(Refusal::EmptyPrompt);
        }
        if prompt + output as usize > context as usize {
            return Err(Refusal::TooLong { prompt, output, context });
        }
        let length = job.max_tokens.map_or(context, |most| context.min(prompt as u32 + most));
        Ok(Self {
            stage: (Stage::Queue, Stage::Queue.span(&job.span)),
            prompt: prompt.saturating_sub(job.generated as usize),
            job,
            length,
            open_ended,
            started: false,
            scores: Vec::new(),
            seat: None,
            backlog: 0,
            cancelled: false,
            stays_local: false,
            timing: Timing::default(),
            lap: now,
            prefilled: false,
            losses: (0, 0),
        })
    }

    pub fn span(&self) -> &Span {
        &self.job.span
    }

    pub fn stage(&self) -> Stage {
        self.stage.0
    }

    /// Ends the span of its stage, and then starts that of the next.
    pub fn enter(&mut self, stage: Stage) {
        self.stage = (stage, Span::none());
        self.stage.1 = stage.span(&self.job.span);
    }

    /// The prompt and what has been emitted.
    pub fn tokens(&self) -> &[u32] {
        &self.job.prompt
    }

    /// Those of them that were not generated.
    pub fn prompt_length(&self) -> usize {
        self.prompt
    }

    /// The most tokens that it may come to.
    pub fn length(&self) -> u32 {
        self.length
    }

    /// Makes do with a smaller context if it would have, had it arrived only now.
    pub fn shrink_to(&mut self, context: u32) {
        if self.may_shrink() && self.prompt < context as usize {
            self.length = self.length.min(context);
        }
    }

    fn may_shrink(&self) -> bool {
        self.open_ended && self.tokens().len() == self.prompt
    }

    pub fn tokens_left(&self) -> u32 {
        self.length.saturating_sub(self.tokens().len() as u32)
    }

    pub fn priority(&self) -> i32 {
        self.job.priority
    }

    pub fn cache_salt(&self) -> Option<&str> {
        self.job.cache_salt.as_deref()
    }

    pub fn has_deadline(&self) -> bool {
        self.job.has_deadline
    }

    /// Notes that its group was lost, and fails if that keeps happening.
    pub fn suffer_a_loss(&mut self) -> Result<(), Failure> {
        let losses = self.losses_in_a_row() + 1;
        self.losses = (losses, self.tokens().len());
        if losses < FATAL_LOSSES { Ok(()) } else { Err(Failure::KillsWorkers(losses)) }
    }

    /// Whether one more loss would end it.
    pub fn is_suspect(&self) -> bool {
        self.losses_in_a_row() + 1 == FATAL_LOSSES
    }

    fn losses_in_a_row(&self) -> u32 {
        let (losses, tokens) = self.losses;
        if self.tokens().len() < tokens + TOKENS_TO_CLEAR { losses } else { 0 }
    }

    /// The time since the last call, or since it arrived.
    pub fn lap(&mut self, now: Duration) -> Duration {
        now - std::mem::replace(&mut self.lap, now)
    }

    /// The order to run it, to its end or as far as a hand-off.
    pub fn submit(&mut self, id: RequestId, hand_off: bool) -> Submit {
        self.scores.clear();
        let max_tokens = if hand_off { 1 } else { self.tokens_left() };
        let prompt_logprobs = self.job.prompt_logprobs.map(u32::from);
        Submit { max_tokens, prompt_logprobs, hand_off, ..self.sequel(id, self.tokens().len()) }
    }

    /// The order with which a standby has the leader run it.
    pub fn forward(&mut self, id: RequestId) -> Submit {
        self.enter(Stage::Forward);
        let (has_deadline, trace) = (self.has_deadline(), trace::headers(&self.stage.1));
        let forwarded = Forwarded { has_deadline, trace, open_ended: self.may_shrink() };
        Submit { forwarded: Some(forwarded), ..self.submit(id, false) }
    }

    /// What is left once another worker has computed `prompt` tokens and drawn the next.
    pub fn sequel(&self, id: RequestId, prompt: usize) -> Submit {
        Submit {
            id,
            prompt: self.job.prompt[..prompt].to_vec(),
            max_tokens: self.length.saturating_sub(prompt as u32 + 1),
            sampling: Some(self.job.sampling.into()),
            stop_tokens: self.job.stop_tokens.clone(),
            logprobs: self.job.logprobs.map(u32::from),
            rules: (self.job.rules != Rules::default())
                .then(|| Box::new(self.job.rules.clone().into())),
            generated: (prompt - self.prompt) as u32,
            priority: self.priority(),
            cache_salt: self.job.cache_salt.clone(),
            ..Submit::default()
        }
    }

    pub fn start(&mut self, cached_tokens: u32, now: Duration, emit: &mut impl FnMut(Event)) {
        if self.stage() == Stage::Queue {
            self.enter(Stage::Prefill);
        }
        if !std::mem::replace(&mut self.started, true) {
            self.timing.queue = self.lap(now);
            emit(Event::Started { cached_tokens });
            self.emit_scores_if_whole(emit);
        }
    }

    /// Notes that a worker has been through the prompt. False if one had already.
    pub fn prefilled(&mut self, now: Duration) -> bool {
        let first = !std::mem::replace(&mut self.prefilled, true);
        if first {
            self.timing.prefill = self.lap(now);
        }
        first
    }

    pub fn score(&mut self, score: Picked, emit: &mut impl FnMut(Event)) {
        self.scores.push(score);
        self.emit_scores_if_whole(emit);
    }

    pub fn extend(&mut self, token: Picked, emit: &mut impl FnMut(Event)) {
        self.job.prompt.push(token.token);
        emit(Event::Token(token));
    }

    fn emit_scores_if_whole(&mut self, emit: &mut impl FnMut(Event)) {
        if self.scores.len() + 1 == self.tokens().len() && self.job.prompt_logprobs.take().is_some()
        {
            emit(Event::Scores(std::mem::take(&mut self.scores)));
        }
    }
}
