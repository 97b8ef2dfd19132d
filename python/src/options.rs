//! What a handle asks of each call that is made through it.

use crate::{
    call::Checked,
    error::{Failure, Result, argument},
    queue::Turn,
};
use allhands::{Compression, ErrorKind, Group, untyped::CallName};
use std::{sync::Arc, time::Duration};

#[derive(Clone, Default)]
pub struct Options {
    pub limit: Option<Duration>,
    pub label: Option<Arc<str>>,
    pub compression: Option<Compression>,
}

impl Options {
    /// Gives the group's next call these options.
    #[inline]
    pub fn on<'a>(&self, group: &'a mut Group) -> &'a mut Group {
        if let Some(limit) = self.limit {
            group.within(limit);
        }
        if let Some(label) = &self.label {
            group.label_owned(label.clone());
        }
        if let Some(compression) = self.compression {
            group.compress(compression);
        }
        group
    }

    /// Makes `call`, which has the `name` in errors and in `allhands status`.
    #[inline]
    pub fn run(&self, turn: &Turn<'_>, call: &mut Checked, name: Option<CallName>) -> Result<()> {
        let outcome = call.run(turn, |group| _ = self.on(group).call_as(name));
        outcome.map_err(|failure| renamed(failure, name))
    }
}

/// The core refuses bad arguments before a call has its name, and puts its own in front of the text.
#[cold]
fn renamed(failure: Failure, name: Option<CallName>) -> Failure {
    if let (Failure::Group(error), Some(name)) = (&failure, name)
        && error.kind() == ErrorKind::Argument
        && let Some((_, problem)) = error.to_string().split_once(": ")
    {
        return argument(format!("{}: {problem}", name.as_str()));
    }
    failure
}
