//! The data path: one rank's links, and the steps that algorithms are written in.
//!
//! The caller's own thread does all the I/O. Once its buffers have grown, a call takes no lock, sets
//! no timer and allocates nothing.

mod drive;
mod idler;
mod lane;
mod local;
pub(crate) mod mailbox;
mod scratch;
mod steps;

pub(crate) use crate::topology::Topology;
pub(crate) use idler::{Idler, Stage};
pub(crate) use local::{place, source};
pub(crate) use scratch::Scratch;
pub(crate) use steps::{Buffer, Steps};

use crate::{
    monitor::Evidence,
    types::NoMemory,
    types::signature::{Digest, Head, Signature},
};
use allhands_transports::{Link, shared::ShmSlots};
use lane::Lane;

/// Why a call cannot go on. The watch turns it into a verdict.
#[derive(Debug)]
pub(crate) struct Fault(pub Option<Box<Evidence>>);

impl Fault {
    /// There is a verdict already.
    pub const VERDICT: Self = Self(None);

    #[cold]
    pub fn proof(kind: crate::ErrorKind, culprits: Vec<usize>, deed: String) -> Self {
        Evidence::Proof(kind, culprits, deed).into()
    }

    #[cold]
    pub fn no_memory(me: usize, lack: NoMemory) -> Self {
        Self::proof(crate::ErrorKind::System, vec![me], lack.to_string())
    }

    /// `peer` sent `theirs` during the call `mine`, whose head differs.
    #[cold]
    fn disagreement(peer: usize, theirs: Head, mine: Signature) -> Self {
        match theirs.call(mine) {
            call if call == mine => Evidence::Diverged(peer).into(),
            call => Evidence::Disagrees(peer, call).into(),
        }
    }

    #[cold]
    pub fn link(peer: usize, error: &std::io::Error) -> Self {
        match error.kind() {
            std::io::ErrorKind::InvalidData => Self::proof(
                crate::ErrorKind::Corrupt,
                vec![peer],
                "wrote nonsense into shared memory".into(),
            ),
            _ => Evidence::Lost(peer).into(),
        }
    }
}

impl From<Evidence> for Fault {
    #[cold]
    fn from(evidence: Evidence) -> Self {
        Self(Some(Box::new(evidence)))
    }
}

pub(crate) type Flow<T = ()> = Result<T, Fault>;

pub(crate) struct Engine {
    pub idler: Idler,
    pub slots: Option<ShmSlots>,
    /// The current call, or the last.
    pub signature: Signature,
    /// The head of the current phase, and that of the call's first.
    head: Head,
    first_head: Head,
    /// Counts phases. Each sends its head once on every link that it uses.
    pub phase: u64,
    digest: Digest,
    pub scratch: Scratch,
    /// Lent to one algorithm at a time, for lists of ranks.
    pub peers: Vec<usize>,
    /// Lent likewise, as a buffer for a call within a call.
    pub spare: Scratch,
    lanes: Vec<Option<Lane>>,
    /// The peers whose lanes have work.
    active: Vec<usize>,
}

impl Engine {
    pub fn new(mut idler: Idler, size: usize) -> Self {
        idler.waiter.reserve(2 * size);
        let (slots, scratch, peers, spare) = Default::default();
        let (lanes, active) = ((0..size).map(|_| None).collect(), Vec::with_capacity(size));
        Self {
            idler,
            slots,
            signature: Signature([0; 4]),
            head: Head::default(),
            first_head: Head::default(),
            phase: 0,
            digest: Digest::default(),
            scratch,
            peers,
            spare,
            lanes,
            active,
        }
    }

    /// Makes `call` the current one.
    #[inline]
    pub fn enter(&mut self, call: Signature, synchronises: bool) {
        (self.signature, self.head) = (call, Head::new(call, self.digest));
        (self.first_head, self.phase) = (self.head, self.phase + 1);
        if !synchronises {
            self.digest.add(call);
        }
    }

    /// Installs or replaces the link to `peer`.
    pub fn set_link(&mut self, peer: usize, link: Link) {
        self.lanes[peer] = Some(Lane::new(link));
    }
}
