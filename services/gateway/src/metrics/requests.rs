//! What the gateway counts of replies: tokens, latencies and endings. A request's span gets the same.
//!
//! A token costs a look at the clock and a few atomic additions, with no lock and no allocation.
//! Labels are looked up only when a request ends.

use std::sync::Arc;
use std::time::Instant;

use baton_coordinator::{Event, Refusal, Timing};
use prometheus::proto::MetricFamily;
use prometheus::{Histogram, HistogramOpts, IntCounter, IntCounterVec, Opts};
use tracing::Span;

use super::Sheet;
use crate::delta::Finish;

/// From a GPU's step to a long reply on the CPU.
const SECONDS: &[f64] = &[
    0.001, 0.0015, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15,
    0.25, 0.5, 0.75, 1.0, 1.5, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 640.0,
];

/// The counts over all requests.
pub struct Requests {
    sheet: Sheet,
    prompt_tokens: IntCounter,
    generation_tokens: IntCounter,
    prefix_queries: IntCounter,
    prefix_hits: IntCounter,
    endings: IntCounterVec,
    refusals: IntCounterVec,
    first_token: Histogram,
    between_tokens: Histogram,
    end_to_end: Histogram,
    queue: Histogram,
    prefill: Histogram,
}

impl Requests {
    pub fn new(model: &str) -> Self {
        let sheet = Sheet::new(model);
        let counter = |name, help| sheet.add(IntCounter::new(name, help));
        let seconds = |name, help| {
            sheet.add(Histogram::with_opts(HistogramOpts::new(name, help).buckets(SECONDS.into())))
        };
        // Each series starts at zero, or a rate would miss its first rise.
        let by = |name, help, label, values: &[&str]| {
            let counters = sheet.add(IntCounterVec::new(Opts::new(name, help), &[label]));
            values.iter().for_each(|value| counters.with_label_values(&[value]).reset());
            counters
        };
        Self {
            prompt_tokens: counter("prompt_tokens_total", "Tokens of prompts that have started."),
            generation_tokens: counter("generation_tokens_total", "Tokens generated."),
            prefix_queries: counter("prefix_cache_queries_total", "Tokens sought in the cache."),
            prefix_hits: counter("prefix_cache_hits_total", "Tokens found in the cache."),
            endings: by(
                "request_success_total",
                "Requests that were taken and have ended.",
                "finished_reason",
                &["stop", "length", "abort", "error"],
            ),
            refusals: by(
                "request_refusals_total",
                "Requests that the cluster would not take.",
                "reason",
                &["unavailable", "queue_full", "invalid"],
            ),
            first_token: seconds("time_to_first_token_seconds", "From arrival to the first token."),
            between_tokens: seconds("inter_token_latency_seconds", "From one token to the next."),
            end_to_end: seconds("e2e_request_latency_seconds", "From arrival to the finish."),
            queue: seconds("request_queue_time_seconds", "Until a worker started on the prompt."),
            prefill: seconds("request_prefill_time_seconds", "From then to the first token."),
            sheet,
        }
    }

    pub fn refused(&self, refusal: &Refusal, span: &Span) {
        let reason = match refusal {
            Refusal::NotReady => "unavailable",
            Refusal::QueueFull { .. } => "queue_full",
            Refusal::TooLong { .. } | Refusal::EmptyPrompt => "invalid",
        };
        span.record("outcome", reason).record("otel.status_code", "error");
        self.refusals.with_label_values(&[reason]).inc();
    }

    pub(super) fn gather(&self) -> Vec<MetricFamily> {
        self.sheet.0.gather()
    }
}

/// Follows one request that was taken. One that is dropped before its end counts as aborted.
pub struct Meter {
    all: Arc<Requests>,
    arrived: Instant,
    span: Span,
    prompt_tokens: u64,
    output_tokens: i64,
    last_token: Option<Instant>,
    ended: bool,
}

impl Meter {
    pub fn new(all: Arc<Requests>, arrived: Instant, prompt_tokens: usize, span: Span) -> Self {
        span.record("gen_ai.usage.input_tokens", prompt_tokens as i64);
        let prompt_tokens = prompt_tokens as u64;
        Self { all, arrived, span, prompt_tokens, output_tokens: 0, last_token: None, ended: false }
    }

    pub fn see(&mut self, event: &Event) {
        let all = &self.all;
        match *event {
            Event::Started { cached_tokens } => {
                all.prompt_tokens.inc_by(self.prompt_tokens);
                all.prefix_queries.inc_by(self.prompt_tokens);
                all.prefix_hits.inc_by(cached_tokens.into());
            }
            Event::Token(_) => {
                let now = Instant::now();
                all.generation_tokens.inc();
                self.output_tokens += 1;
                match self.last_token.replace(now) {
                    None => all.first_token.observe((now - self.arrived).as_secs_f64()),
                    Some(last) => all.between_tokens.observe((now - last).as_secs_f64()),
                }
            }
            Event::Scores(_) | Event::End(_) => {}
        }
    }

    /// With no finish, the request failed.
    pub fn end(&mut self, finish: Option<Finish>, timing: Timing) {
        let Some(finish) = finish else {
            self.span.record("otel.status_code", "error");
            return self.count("error");
        };
        self.all.end_to_end.observe(self.arrived.elapsed().as_secs_f64());
        self.all.queue.observe(timing.queue.as_secs_f64());
        self.all.prefill.observe(timing.prefill.as_secs_f64());
        self.count(match finish {
            Finish::Stop | Finish::ToolCalls => "stop",
            Finish::Length => "length",
        });
    }

    fn count(&mut self, reason: &str) {
        if !std::mem::replace(&mut self.ended, true) {
            self.span
                .record("outcome", reason)
                .record("gen_ai.usage.output_tokens", self.output_tokens);
            self.all.endings.with_label_values(&[reason]).inc();
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        // An exported span ends when it was last left.
        let span = self.span.clone();
        span.in_scope(|| self.count("abort"));
    }
}
