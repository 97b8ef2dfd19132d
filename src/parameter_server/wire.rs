//! What workers and servers say to each other. A connection carries one request at a time.
//!
//! A message is a frame with its [`Preamble`], and then its ids and its values as raw arrays, which
//! go straight from and to the buffers that hold them.

use std::io::{self, IoSlice};
use std::time::Duration;

use bytemuck::cast_slice;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::arrays::{self, Source};
use super::checkpoint::manifest::SavedTable;
use super::declaration::Spec;
use super::steps::{PushId, StepResult};
use super::{Receipt, invalid};
use crate::runtime::{Contact, Service, ServiceId, frame};
use crate::types::settings::FOREVER;
use crate::{Error, ErrorKind, Result};

/// What a server leaves in the store.
#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    pub contact: Contact,
}

impl Record {
    /// `None` for anything but a framed record.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        pollster::block_on(frame::read(&mut &*bytes)).ok()
    }

    pub fn key(job: &str, server: usize) -> String {
        format!("{job}/parameter-server-{server}")
    }
}

pub(super) fn door(contact: &Contact) -> ServiceId {
    ServiceId { owner: contact.id, service: Service::Parameters }
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Preamble<T> {
    pub message: T,
    pub ids: usize,
    pub values: usize,
}

/// A request, and how long the server may hold it before it says what it is waiting for.
pub(super) type Asked<R = Query> = (R, Duration);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Query {
    /// After the reply, the connection carries only heartbeats of one byte.
    Hello {
        session: u64,
        whereabouts: String,
    },
    /// Asks a table's home which declaration came first.
    Claim(Spec),
    /// Makes a slice, with any values given, unless it exists.
    Create(Spec),
    /// `result` is the latest from the table's home.
    Table {
        name: String,
        result: Option<StepResult>,
        action: Action,
    },
    Complete,
    /// Takes a snapshot of every slice, and keeps it for this connection.
    Pin(Vec<Standing>),
    /// Writes the snapshots.
    Write {
        name: String,
        attempt: u64,
    },
    Commit {
        name: String,
        attempt: u64,
        tables: Vec<SavedTable>,
    },
    /// Removes the files of one attempt, or of all, unless they are the checkpoint.
    Sweep {
        name: String,
        only: Option<u64>,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum Action {
    Push {
        id: PushId,
        step: u64,
        weight: f32,
        then_pull: bool,
    },
    Arrive {
        id: PushId,
        step: u64,
    },
    /// Waits for a version, and gives the latest result.
    Await {
        at_least: u64,
    },
    Pull {
        at_least: u64,
    },
    /// The first half of a `Push` to several slices. Each refuses it now, or keeps it aside with
    /// room for its rows, in place of any earlier offer through the same handle.
    Offer {
        id: PushId,
        step: u64,
        weight: f32,
    },
    /// The second half, once no slice has refused. It is `Cancelled` if the offer has lapsed.
    Confirm {
        id: PushId,
        step: u64,
        then_pull: bool,
    },
    Withdraw {
        id: PushId,
    },
}

/// How far a slice has got, or must get.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Standing {
    pub table: String,
    pub version: u64,
    pub result: Option<StepResult>,
}

/// What all servers of a job must have in common.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Terms {
    pub servers: usize,
    pub workers: usize,
    pub max_request_bytes: usize,
    /// The checkpoint that it started from, with the attempt that wrote it.
    pub restored: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Reply {
    Refused {
        kind: ErrorKind,
        text: String,
        culprits: Vec<usize>,
    },
    Welcome {
        terms: Terms,
        heartbeat: Duration,
        whereabouts: String,
    },
    Claimed {
        spec: Spec,
        yours: bool,
    },
    Version {
        version: u64,
        result: Option<StepResult>,
    },
    Receipt(Receipt),
    /// Only the tables whose slices move in lockstep.
    Pinned(Vec<Standing>),
    Written(Vec<SavedTable>),
    Done,
}

impl From<Error> for Reply {
    fn from(error: Error) -> Self {
        let (kind, culprits) = (error.kind(), error.culprits().to_vec());
        Self::Refused { kind, text: error.to_string(), culprits }
    }
}

impl Reply {
    pub fn accepted(self) -> Result<Self> {
        match self {
            Self::Refused { kind, text, culprits } => Err(Error::new(kind, text).blaming(culprits)),
            reply => Ok(reply),
        }
    }
}

pub(super) fn unexpected_reply() -> Error {
    Error::new(ErrorKind::Corrupt, "a server's reply does not fit the request")
}

/// Refuses a request or a reply that is over the limit.
pub(super) fn check_size(ids: usize, values: usize, limit: usize) -> Result<()> {
    let bytes = ids as u128 * 8 + values as u128 * 4;
    if bytes <= limit as u128 {
        return Ok(());
    }
    Err(invalid(format!(
        "{bytes} bytes for one server are over its limit of {limit} (max_request_bytes)"
    )))
}

pub(super) async fn write(
    stream: &mut (impl AsyncWrite + Unpin),
    message: impl Serialize,
    ids: &[u64],
    values: &[f32],
) -> io::Result<()> {
    let head = frame::encode(&Preamble { message, ids: ids.len(), values: values.len() })?;
    let mut parts = &mut [&head, cast_slice(ids), cast_slice(values)].map(IoSlice::new)[..];
    while !parts.is_empty() {
        match stream.write_vectored(parts).await? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            count => IoSlice::advance_slices(&mut parts, count),
        }
    }
    Ok(())
}

/// A whole request.
pub(super) struct WholeQuery {
    pub request: Query,
    pub patience: Duration,
    pub ids: Vec<u64>,
    pub values: Vec<f32>,
}

/// Reads a request into a `buffer` of the length asked for. After the outer error the stream is of
/// no more use. The inner one is for lack of memory, and the request has then been skipped.
pub(super) async fn read_request(
    stream: &mut impl Source,
    limit: usize,
    buffer: impl FnOnce(usize) -> Result<Vec<f32>>,
) -> Result<Result<WholeQuery>> {
    let Preamble::<Asked> { message: (request, patience), ids, values } =
        frame::read(stream).await?;
    check_size(ids, values, limit)?;
    let (mut values, mut ids) = match buffer(values).and_then(|it| Ok((it, arrays::zeroed(ids)?))) {
        Ok(arrays) => arrays,
        Err(error) => {
            // A worker reads no reply until it has sent everything.
            let mut unwanted = stream.take(ids as u64 * 8 + values as u64 * 4);
            tokio::io::copy(&mut unwanted, &mut tokio::io::sink()).await?;
            return Ok(Err(error));
        }
    };
    arrays::read(stream, &mut ids).await?;
    arrays::read(stream, &mut values).await?;
    Ok(Ok(WholeQuery { request, patience: patience.min(FOREVER), ids, values }))
}
