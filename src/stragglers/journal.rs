//! The file in which one rank of one group records its calls, for the command to read later.
//!
//! It holds [`MAGIC`] and then [`Record`]s in postcard, of which the first is the header. It is only
//! ever appended to, so any prefix of it is a true account. Times are nanoseconds on the rank's own
//! monotonic clock, since the header's epoch.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::tally::{Charge, nanos};

pub(super) const MAGIC: &[u8] = b"allhands calls 1\n";
pub(super) const EXTENSION: &str = "calls";
/// Longer names are cut, so that a record always fits the reader's buffer.
const LONGEST_NAME: usize = 256;
/// About a hundred million calls. A job that runs for weeks must not fill the disk.
const LARGEST_FILE: u64 = 1 << 30;
/// Calls this many nanoseconds apart are written at once, so that a kill loses little, while a
/// tight loop makes one write for thousands of calls.
const WRITE_EVERY: u64 = 2_000_000;
const NOT_IN_A_CALL: u64 = u64::MAX;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Header {
    pub group: [u8; 16],
    /// False for a split or a duplicate.
    pub root: bool,
    pub rank: usize,
    pub size: usize,
    pub host: String,
    pub pid: u32,
    /// This host's wall clock at time zero, in nanoseconds since 1970.
    pub epoch: u64,
}

/// All that is recorded of a call but its times. `N` is how it holds a name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Facts<N> {
    pub operation: N,
    pub label: N,
    pub bytes: u64,
    pub synchronising: bool,
    pub succeeded: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Record<'a> {
    Header(Header),
    /// What `id` stands for from here on.
    Name {
        id: u16,
        text: &'a str,
    },
    /// `idle` counts from the end of the call before, which keeps the numbers short.
    Call {
        idle: u64,
        inside: u64,
        facts: Facts<u16>,
    },
    /// The rank was still in a call at `end`. A later record replaces this one.
    Unfinished {
        start: u64,
        end: u64,
    },
    /// One step of the users' own durations. Only rank 0 writes these.
    Spread {
        label: u16,
        charge: Charge,
    },
}

/// The writing end. A write that fails ends the recording, never the job.
pub(super) struct Journal(Arc<Shared>);

struct Shared {
    origin: Instant,
    /// When the current call began.
    entered: AtomicU64,
    output: Mutex<Output>,
}

struct Output {
    file: Option<File>,
    buffer: Vec<u8>,
    length: u64,
    last_end: u64,
    last_write: u64,
}

impl Journal {
    /// Creates the file, with `origin` as its time zero.
    pub fn create(folder: &Path, header: Header, origin: Instant) -> io::Result<Self> {
        let name = format!("{}-{}.{EXTENSION}", hex::encode(header.group), header.rank);
        let start = postcard::to_extend(&Record::Header(header), MAGIC.to_vec());
        let start = start.map_err(io::Error::other)?;
        let create = || {
            fs::create_dir_all(folder)?;
            let mut file = File::create_new(folder.join(name))?;
            file.write_all(&start).map(|()| file)
        };
        let file = Some(create().map_err(|error| {
            let text = format!("cannot record calls in {} (ALLHANDS_RECORD)", folder.display());
            io::Error::new(error.kind(), format!("{text}: {error}"))
        })?);
        let output = Output { file, buffer: Vec::new(), length: 0, last_end: 0, last_write: 0 };
        let (entered, output) = (AtomicU64::new(NOT_IN_A_CALL), Mutex::new(output));
        Ok(Self(Arc::new(Shared { origin, entered, output })))
    }

    pub fn name(&self, id: u16, text: &str) {
        let text = &text[..text.floor_char_boundary(LONGEST_NAME)];
        self.0.output.lock().push(&Record::Name { id, text });
    }

    pub fn spread(&self, label: u16, charge: Charge) {
        let mut output = self.0.output.lock();
        output.push(&Record::Spread { label, charge });
        output.write();
    }

    pub fn enter(&self, start: u64) {
        self.0.entered.store(start, Relaxed);
    }

    pub fn leave(&self, start: u64, end: u64, facts: Facts<u16>) {
        let mut output = self.0.output.lock();
        self.0.entered.store(NOT_IN_A_CALL, Relaxed);
        let due = !facts.succeeded || end >= output.last_write + WRITE_EVERY;
        let idle = start.saturating_sub(output.last_end);
        output.push(&Record::Call { idle, inside: end.saturating_sub(start), facts });
        output.last_end = end;
        if due {
            output.last_write = end;
            output.write();
        }
    }

    pub fn flusher(&self) -> impl Fn() + Send + Sync + use<> {
        let shared = Arc::clone(&self.0);
        move || shared.flush()
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        self.0.flush();
        self.0.output.lock().file = None;
    }
}

impl Shared {
    fn flush(&self) {
        let mut output = self.output.lock();
        let start = self.entered.load(Relaxed);
        if start != NOT_IN_A_CALL {
            output.push(&Record::Unfinished { start, end: nanos(self.origin.elapsed()) });
        }
        output.write();
    }
}

impl Output {
    fn push(&mut self, record: &Record<'_>) {
        postcard::to_io(record, &mut self.buffer).expect("a record can be written to memory");
    }

    fn write(&mut self) {
        if let Some(file) = &mut self.file {
            self.length += self.buffer.len() as u64;
            let written = match self.length {
                ..=LARGEST_FILE => file.write_all(&self.buffer),
                _ => Err(io::Error::other("the file has reached its limit of 1 GiB")),
            };
            if let Err(error) = written {
                tracing::warn!("no more calls are recorded in ALLHANDS_RECORD: {error}");
                self.file = None;
            }
        }
        self.buffer.clear();
    }
}
