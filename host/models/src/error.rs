//! What can go wrong while a model is fetched, opened or run.

use std::fmt::Display;
use std::path::{Path, PathBuf};

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, with a message that names its cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file is missing, damaged, or describes something that opdock does not run.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    File {
        /// The file or folder at fault.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// A model could not be downloaded.
    #[error("cannot download {name}: {cause}")]
    #[non_exhaustive]
    Hub {
        /// The repository, and the file if one is at fault.
        name: String,
        /// What went wrong.
        cause: String,
    },
    /// More tokens were fed than the cache holds.
    #[error("{tokens} tokens do not fit in a context of {context}; {}", match limit {
        Some(limit) => format!("the model's own limit is {limit}, so shorten the text"),
        None => "raise it with --context".to_owned(),
    })]
    #[non_exhaustive]
    ContextFull {
        /// The length that the sequence would have had.
        tokens: usize,
        /// The most that it may have.
        context: usize,
        /// The length that the model was trained on, if that is too short as well.
        limit: Option<usize>,
    },
    /// Training has diverged.
    #[error("{0} is not finite; try a lower --lr")]
    NotFinite(String),
    /// An argument is out of range, or text could not be turned into tokens or back.
    #[error("{0}")]
    Invalid(String),
    /// The runtime refused or failed.
    #[error(transparent)]
    Runtime(#[from] opdock::Error),
}

impl Error {
    pub(crate) fn file(path: &Path, cause: impl Display) -> Self {
        Self::File { path: path.to_owned(), cause: cause.to_string() }
    }
}

/// Names the file that an error is about.
pub(crate) trait InFile<T> {
    fn in_file(self, path: &Path) -> Result<T>;
}

impl<T, E: Display> InFile<T> for Result<T, E> {
    fn in_file(self, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::file(path, cause))
    }
}
