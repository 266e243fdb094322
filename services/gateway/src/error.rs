//! Why the gateway cannot start, and why a request fails. Each protocol gives an [`Error`] its own
//! status. A message may quote the request, so it goes to the client and never to the log.

use baton_coordinator::{Failure, Refusal};

const MESSAGE_BYTES: usize = 1024;

/// Why the gateway cannot load or serve.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// The checkpoint's configuration cannot be read.
    #[error(transparent)]
    Model(#[from] baton_model::Error),
    /// A tokenizer, template or generation file is missing or damaged.
    #[error("{file}: {cause}")]
    File {
        /// The file's path.
        file: String,
        /// What is wrong with it.
        cause: String,
    },
    /// A listener failed.
    #[error("the {protocol} server failed: {cause}")]
    Listener {
        /// HTTP or gRPC.
        protocol: &'static str,
        /// What happened.
        cause: String,
    },
}

impl StartError {
    pub(crate) fn file(path: &std::path::Path, cause: impl ToString) -> Self {
        Self::File { file: path.display().to_string(), cause: cause.to_string() }
    }

    pub(crate) fn listener(protocol: &'static str, cause: impl ToString) -> Self {
        Self::Listener { protocol, cause: cause.to_string() }
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why one request fails.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// A field has a value that can never be served.
    #[error("{field}: {cause}")]
    Invalid { field: String, cause: String },
    /// The body is not a request at all.
    #[error("{0}")]
    Malformed(String),
    /// The prompt and its reply can never fit.
    #[error("{0}")]
    TooLong(String),
    #[error("the model `{asked}` is not served here; this server has `{served}`")]
    UnknownModel { asked: String, served: String },
    #[error("the request is larger than the limit of {} MiB", .0 >> 20)]
    TooLarge(usize),
    #[error("{0}")]
    Unauthenticated(&'static str),
    /// The queue is full. Worth a retry.
    #[error("{0}")]
    Busy(String),
    /// No worker can serve the request now. Worth a retry.
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Internal(String),
}

impl Error {
    /// What the client is told. It is cut short if it quotes at length, as gRPC sends it in a header.
    pub fn message(&self) -> String {
        let mut message = self.to_string();
        if message.len() > MESSAGE_BYTES {
            message.truncate(message.floor_char_boundary(MESSAGE_BYTES));
            message.push_str("...");
        }
        message
    }

    /// For a job whose grammar, if it had one, came from `grammar_field`.
    pub fn failed(failure: Failure, grammar_field: &str) -> Self {
        match failure {
            Failure::WorkerLost | Failure::Stopped => Self::Unavailable(failure.to_string()),
            Failure::Grammar(_) => Self::invalid(grammar_field, failure),
            Failure::KillsWorkers(_) | Failure::Internal(_) => Self::Internal(failure.to_string()),
        }
    }

    pub fn invalid(field: impl Into<String>, cause: impl ToString) -> Self {
        Self::Invalid { field: field.into(), cause: cause.to_string() }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let message = refusal.to_string();
        match refusal {
            Refusal::NotReady => Self::Unavailable(message),
            Refusal::QueueFull { .. } => Self::Busy(message),
            Refusal::TooLong { .. } => Self::TooLong(message),
            Refusal::EmptyPrompt => Self::invalid("prompt", "is empty"),
        }
    }
}
