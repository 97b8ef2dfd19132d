//! What the watch threads tell each other.

use crate::{ErrorKind, runtime::Id, runtime::roster::Member, types::signature::Signature};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) enum Message {
    /// A heartbeat, for neighbours only, with the call that the sender is waiting in.
    Beat(Option<Signature>),
    Note(Note),
}

/// A fact that spreads to every rank. A higher version replaces a lower one of the same subject.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Note {
    pub about: usize,
    pub version: u64,
    pub body: Body,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) enum Body {
    Verdict(Verdict),
    /// Why a related group failed, through no rank of this one.
    Related(Verdict),
    Decision(Plan),
    /// The rank's side in a disagreement about a call.
    Claim(Signature),
    Gone(Departure),
    /// The rank's answer to the survey whose number is the note's version.
    Status(Status),
    Vote(Vote),
}

/// A new link hears the notes in this order, so that a cause arrives before its effects.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Subject {
    Verdict,
    Related,
    Decision,
    Claim,
    Gone,
    Status,
    Vote,
}

impl Note {
    pub fn subject(&self) -> Subject {
        match self.body {
            Body::Verdict(_) => Subject::Verdict,
            Body::Related(_) => Subject::Related,
            Body::Decision(_) => Subject::Decision,
            Body::Claim(_) => Subject::Claim,
            Body::Gone(_) => Subject::Gone,
            Body::Status(_) => Subject::Status,
            Body::Vote(_) => Subject::Vote,
        }
    }

    /// Whether every rank that it mentions exists.
    pub fn fits(&self, size: usize) -> bool {
        let exist = |ranks: &[usize]| ranks.iter().all(|&rank| rank < size);
        let sound = |plan: &Plan| exist(&plan.kept) && plan.kept.is_sorted_by(|a, b| a < b);
        self.about < size
            && match &self.body {
                Body::Verdict(verdict) | Body::Related(verdict) => {
                    self.about == 0 && self.version == 0 && exist(&verdict.culprits)
                }
                Body::Decision(plan) => self.about == 0 && self.version == 0 && sound(plan),
                Body::Status(status) => {
                    exist(&status.awaited) && exist(&status.backlog) && exist(&status.quiet)
                }
                Body::Vote(vote) => vote.accepted.as_ref().is_none_or(|(_, plan)| sound(plan)),
                Body::Claim(_) | Body::Gone(_) => true,
            }
    }
}

/// Why a group failed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Verdict {
    pub kind: ErrorKind,
    pub culprits: Vec<usize>,
    /// Culprits of a related group that are not in this one, and their hosts and pids.
    pub outsiders: Vec<(Id, String)>,
    /// What they did, worded to follow their names.
    pub deed: String,
}

impl Verdict {
    pub fn new(kind: ErrorKind, mut culprits: Vec<usize>, deed: impl Into<String>) -> Self {
        culprits.sort_unstable();
        culprits.dedup();
        Self { kind, culprits, outsiders: Vec::new(), deed: deed.into() }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) enum Departure {
    /// Its links closed with no goodbye.
    Exited,
    /// It said goodbye after these calls.
    Left { calls: Vec<Signature>, reason: Option<String> },
    /// It was given up for its silence, and may still be running.
    Silent,
    /// It was given up for its silence, and its links have closed since.
    SilentThenClosed,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Status {
    pub mode: super::Mode,
    /// Its last few calls, oldest first.
    pub calls: Vec<Signature>,
    /// Whom it last parked for, in the call that it is in.
    pub awaited: Vec<usize>,
    /// Whose hosts have not acknowledged all that it sent.
    pub backlog: Vec<usize>,
    /// Neighbours that it has not heard for half the liveness timeout.
    pub quiet: Vec<usize>,
}

/// Ordered by attempt, then by the proposer's rank.
pub(super) type Ballot = (u64, usize);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Vote {
    /// The rank is waiting to regroup.
    pub ready: bool,
    pub promised: Ballot,
    pub accepted: Option<(Ballot, Plan)>,
}

/// The members of the next group, in the order of their new ranks.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub kept: Vec<usize>,
    pub newcomers: Vec<Member>,
}
