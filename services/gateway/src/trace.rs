//! The span of a whole request, under the caller's if it sent a `traceparent`. The coordinator adds
//! a span for each stage, and the request's meter fills in the outcome.

use std::collections::HashMap;

use axum::http::HeaderMap;
use baton_coordinator::TRACE_TARGET;
use tracing::Span;
use tracing::field::Empty;
use tracing_opentelemetry::OpenTelemetrySpanExt;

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
    if !span.is_disabled() {
        let read = |name: &str| Some((name.into(), headers.get(name)?.to_str().ok()?.into()));
        let caller = opentelemetry::global::get_text_map_propagator(|propagator| {
            let fields: HashMap<String, String> = propagator.fields().filter_map(read).collect();
            propagator.extract(&fields)
        });
        // This fails if the span is only for the log.
        let _ = span.set_parent(caller);
    }
    span
}
