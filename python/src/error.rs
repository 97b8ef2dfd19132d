//! What can go wrong, in a form that needs no GIL until it is raised.

use crate::reentry;
use allhands::ErrorKind;
use pyo3::prelude::*;
use std::sync::Arc;

pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Clone)]
pub enum Failure {
    Group(allhands::Error),
    /// One that the binding has found.
    Own(ErrorKind, String),
    /// What Python code raised.
    Raised(Arc<PyErr>),
    /// What a signal handler raised during a wait.
    Interrupted(Arc<PyErr>),
}

pub fn argument(text: impl Into<String>) -> Failure {
    Failure::Own(ErrorKind::Argument, text.into())
}

impl From<allhands::Error> for Failure {
    fn from(error: allhands::Error) -> Self {
        Self::Group(error)
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Raised(Arc::new(error))
    }
}

impl Failure {
    /// Whether the call may have ended here without a word to the peers.
    pub fn is_refusal(&self) -> bool {
        match self {
            Self::Group(error) => error.kind() == ErrorKind::Argument,
            Self::Own(kind, _) => *kind == ErrorKind::Argument,
            Self::Raised(_) => true,
            Self::Interrupted(_) => false,
        }
    }

    /// `class` takes a text, a kind and the culprits.
    #[cold]
    pub fn raise(self, class: &Bound<'_, PyAny>) -> PyErr {
        let (text, kind, culprits) = match self {
            Self::Group(error) => (error.to_string(), error.kind(), error.culprits().to_vec()),
            Self::Own(kind, text) => (text, kind, Vec::new()),
            Self::Raised(error) | Self::Interrupted(error) => return error.clone_ref(class.py()),
        };
        reentry::run(class.py(), || class.call1((text, format!("{kind:?}"), culprits)))
            .map_or_else(|it| it, PyErr::from_value)
    }
}
