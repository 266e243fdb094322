//! A trace's way from one process to another, in the headers of W3C Trace Context.

use std::collections::HashMap;

use opentelemetry::global::get_text_map_propagator;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// Makes a new `span` the child of the caller's, whose headers `header` gives by name.
pub fn put_under(span: &Span, header: impl Fn(&str) -> Option<String>) {
    if span.is_disabled() {
        return;
    }
    let caller = get_text_map_propagator(|propagator| {
        let read = |name: &str| Some((name.into(), header(name)?));
        propagator.extract(&propagator.fields().filter_map(read).collect::<HashMap<String, _>>())
    });
    // This fails if the span is only for the log.
    let _ = span.set_parent(caller);
}

pub(crate) fn headers(span: &Span) -> HashMap<String, String> {
    let mut headers = HashMap::new();
    get_text_map_propagator(|propagator| propagator.inject_context(&span.context(), &mut headers));
    headers
}
