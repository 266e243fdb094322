//! What can go wrong between a checkpoint and a device.

/// A result with this crate's [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

/// Each message is one line that names the cause.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The checkpoint is missing, damaged or of a kind that is not supported.
    #[error("{0}")]
    Checkpoint(String),
    /// The device cannot hold what was asked of it. Nothing was taken.
    #[error("out of memory: {0}")]
    OutOfMemory(String),
    /// A step does not fit the reserved limits. It was not run.
    #[error("step refused: {0}")]
    Step(String),
    /// The group's epoch has ended. Every step in flight is lost; the engine is otherwise sound.
    #[error("the group's exchange was aborted")]
    Aborted,
    /// The device is absent or has failed. The worker cannot go on.
    #[error("{0}")]
    Device(String),
}

impl Error {
    pub(crate) fn unreadable(path: &std::path::Path, cause: impl std::fmt::Display) -> Self {
        Self::Checkpoint(format!("cannot read {}: {cause}", path.display()))
    }
}
