use std::fmt::{self, Display};
use std::path::Path;
use std::sync::Arc;

/// The result of every fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure: a message that names the cause, and a [kind](ErrorKind) that says what to do.
///
/// Clones are cheap, since one failure often has to reach many callers.
#[derive(Clone)]
pub struct Error(Arc<(ErrorKind, String)>);

/// What the caller of a failed operation should do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, an option or the order of calls is wrong. Fix the program.
    Invalid,
    /// Stored state has other types, another kind or a newer format than this program reads, or
    /// nothing opens it. Migrate, rename, drop or keep it, or run the version that wrote it.
    Incompatible,
    /// The storage did not answer, or failed in a way that may pass. Try again.
    Unavailable,
    /// The storage refuses: credentials, permissions, a missing bucket, a full disk. Fix that.
    Refused,
    /// This checkpoint timed out or was overtaken. Take the next one, and roll nothing back:
    /// it may still turn out to be complete.
    Aborted,
    /// A newer run has taken the job or its output over, or the job's location was deleted. Stop.
    Fenced,
    /// An object that is needed is missing or corrupt. The message names it.
    Damaged,
    /// The local directory or the store in it failed. Restart: checkpoints do not depend on it.
    Local,
    /// The job was closed or dropped.
    Closed,
}

impl Error {
    /// An error for codecs, stores and sinks of your own to return.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self(Arc::new((kind, message.to_string())))
    }

    /// What to do about it.
    pub fn kind(&self) -> ErrorKind {
        self.0.0
    }

    /// The same error, with `subject` in front of its message.
    #[cold]
    pub fn context(self, subject: impl Display) -> Self {
        Self::new(self.kind(), format_args!("{subject}: {self}"))
    }

    /// Names `subject` as what is damaged. An error of any other kind is about something else.
    pub(crate) fn context_if_damaged(self, subject: impl Display) -> Self {
        if self.kind() == ErrorKind::Damaged { self.context(subject) } else { self }
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn incompatible(message: impl Display) -> Self {
        Self::new(ErrorKind::Incompatible, message)
    }

    pub(crate) fn damaged(message: impl Display) -> Self {
        Self::new(ErrorKind::Damaged, message)
    }

    pub(crate) fn local(path: &Path, cause: impl Display) -> Self {
        Self::new(ErrorKind::Local, format_args!("{}: {cause}", path.display()))
    }

    pub(crate) fn no_thread(cause: std::io::Error) -> Self {
        Self::new(ErrorKind::Local, format_args!("cannot start a thread: {cause}"))
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.1)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}
