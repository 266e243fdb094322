//! A request's stages, as spans that follow each other in its trace. No decision depends on them.

use tracing::{Span, debug_span};

use crate::TRACE_TARGET;

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// Until a worker starts on the prompt. A replay or a recompute comes back here.
    Queue,
    /// Until that worker's first token.
    Prefill,
    /// Until the generation side has had room and has all the pages.
    Transfer,
    Generation,
    /// On a standby, while the leader has it and takes it through those.
    Forward,
}

impl Stage {
    /// A span that lasts until it is dropped.
    pub fn span(self, request: &Span) -> Span {
        match self {
            Self::Queue => debug_span!(target: TRACE_TARGET, parent: request, "queue"),
            Self::Prefill => debug_span!(target: TRACE_TARGET, parent: request, "prefill"),
            Self::Transfer => debug_span!(target: TRACE_TARGET, parent: request, "transfer"),
            Self::Generation => debug_span!(target: TRACE_TARGET, parent: request, "generation"),
            Self::Forward => debug_span!(target: TRACE_TARGET, parent: request, "forward"),
        }
    }
}
