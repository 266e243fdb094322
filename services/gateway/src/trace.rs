//! The span of a whole request, under the caller's if it sent a `traceparent`. The coordinator adds
//! a span for each stage, and the request's meter fills in the outcome.

use axum::http::HeaderMap;
use baton_coordinator::TRACE_TARGET;
use tracing::Span;
use tracing::field::Empty;

pub fn request(protocol: &'static str, headers: &HeaderMap) -> Span {
    let span = tracing::debug_span!(
        target: TRACE_TARGET,
        "request",
        protocol,
        otel.kind = "server",
        otel.status_code = Empty,
        outcome = Empty,
        gen_ai.usage.input_tokens = Empty,
        gen_ai.usage.output_tokens = Empty,
    );
    baton_coordinator::trace::put_under(&span, |name| {
        Some(headers.get(name)?.to_str().ok()?.into())
    });
    span
}
