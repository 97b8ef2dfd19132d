//! Authenticated connections between processes, on a background thread of their own.

mod addresses;
mod dial;
pub(crate) mod frame;
pub(crate) mod handshake;
mod lobby;
mod node;
pub(crate) mod roster;

pub(crate) use addresses::Contact;
pub(crate) use dial::DialError;
pub(crate) use lobby::Visitors;
pub(crate) use node::{Endpoint, Node};

use crate::{Error, ErrorKind, Result};

/// A random name for a node or a group.
pub(crate) type Id = [u8; 16];

/// Bytes that nobody can guess.
pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::new(ErrorKind::System, format!("no random numbers: {error}")))?;
    Ok(bytes)
}

/// What a connection is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Service {
    CheckIn,
    Join,
    Parameters,
    Watch,
    Calls,
    Messages,
}

impl Service {
    const ALL: [Self; 6] =
        [Self::CheckIn, Self::Join, Self::Parameters, Self::Watch, Self::Calls, Self::Messages];

    /// A group's links may be dialled before the far end knows of the group.
    fn may_come_early(self) -> bool {
        matches!(self, Self::Watch | Self::Calls | Self::Messages)
    }
}

/// Where a connection is delivered, behind a node's one listener.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Door {
    /// The group, or the node itself for a service that belongs to no group.
    pub owner: Id,
    pub service: Service,
}
