//! What the monitors tell each other.

use super::GroupKey;
use crate::{ErrorKind, runtime::roster::Member, types::signature::Signature};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) enum Message {
    /// A heartbeat. `deaf` asks for a new link, because the old one has brought nothing of late.
    Beat { deaf: bool },
    /// For everyone.
    Verdict(Verdict),
    /// For everyone.
    Note(Note),
    /// For one rank, by way of the neighbours that are nearest to it.
    Routed(Routed),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Routed {
    pub from: usize,
    pub to: usize,
    pub group: GroupKey,
    /// `None` asks for it.
    pub standing: Option<Standing>,
}

/// Where a rank is in one group.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Standing {
    /// Its last few calls, oldest first.
    pub calls: Vec<Signature>,
    pub has_left: bool,
    pub panicked: bool,
}

/// A fact that spreads to every rank. A higher version replaces a lower one of the same subject.
/// It is copied for each neighbour, so the parts that every rank posts are shared.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Note {
    /// Zero if it concerns the process.
    pub group: GroupKey,
    pub about: usize,
    pub version: u64,
    pub body: Body,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) enum Body {
    Decision(Box<Plan>),
    /// The rank's side in a disagreement about a call.
    Claim(Signature),
    /// The plan that goes with a ballot. It is filed under [`proposals`] of its group.
    Proposal(Box<Plan>),
    Vote(Box<Vote>),
    /// An odd version says that the rank is silent. If it hears so, it answers with the next.
    Presence,
    Gone(Departure),
    /// The rank's answer to the survey whose number is the note's version. Answers to an even one go
    /// down a tree, which costs a rank n messages and not n log n, but does not get past a fault.
    Status(Arc<Status>),
}

/// A new link hears the verdicts and then the notes in this order. So a cause arrives before its
/// effects, and a rank's vote before the news of its exit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Subject {
    Decision,
    Claim,
    Proposal,
    Vote,
    Presence,
    Gone,
    Status,
}

impl Note {
    pub fn key(&self) -> (Subject, GroupKey, usize) {
        let subject = match self.body {
            Body::Decision(_) => Subject::Decision,
            Body::Claim(_) => Subject::Claim,
            Body::Proposal(_) => Subject::Proposal,
            Body::Vote(_) => Subject::Vote,
            Body::Presence => Subject::Presence,
            Body::Gone(_) => Subject::Gone,
            Body::Status(_) => Subject::Status,
        };
        (subject, self.group, self.about)
    }
}

impl Message {
    /// Whether every rank that it mentions exists.
    pub fn fits(&self, size: usize) -> bool {
        let exist = |ranks: &[usize]| ranks.iter().all(|&rank| rank < size);
        match self {
            Self::Beat { .. } => true,
            Self::Routed(routed) => exist(&[routed.from, routed.to]),
            Self::Verdict(verdict) => exist(&verdict.culprits) && exist(&verdict.side),
            Self::Note(Note { about, .. }) if *about >= size => false,
            Self::Note(note) => match &note.body {
                Body::Decision(plan) => note.about == 0 && note.version == 0 && exist(&plan.kept),
                Body::Status(status) => {
                    exist(&status.quiet) && status.waits.iter().all(|wait| exist(&wait.awaited))
                }
                Body::Proposal(plan) => note.version == 0 && exist(&plan.kept),
                Body::Claim(_) | Body::Vote(_) | Body::Presence | Body::Gone(_) => true,
            },
        }
    }
}

/// Why groups fail: all that hold a culprit unless it is confined, and one more that it `reaches`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Verdict {
    pub kind: ErrorKind,
    pub culprits: Vec<usize>,
    /// What they did, worded to follow their names.
    pub reason: String,
    pub reaches: Option<GroupKey>,
    pub is_confined: bool,
    /// The witnesses, if they are a minority. To all others it is these who were cut off.
    pub side: Vec<usize>,
}

impl Verdict {
    pub fn new(kind: ErrorKind, mut culprits: Vec<usize>, reason: impl Into<String>) -> Self {
        culprits.sort_unstable();
        culprits.dedup();
        Self {
            kind,
            culprits,
            reason: reason.into(),
            reaches: None,
            is_confined: false,
            side: Vec::new(),
        }
    }

    /// The same verdict, for `group` alone.
    pub fn confined_to(&self, group: GroupKey) -> Self {
        Self { reaches: Some(group), is_confined: true, ..self.clone() }
    }

    /// Whether `other` would fail no further group.
    pub fn covers(&self, other: &Self) -> bool {
        (self.kind, &self.culprits, &self.side) == (other.kind, &other.culprits, &other.side)
            && self.is_confined == other.is_confined
            && [self.reaches, None].contains(&other.reaches)
    }
}

/// How a process left the job. Both kinds are proof that it takes no further part.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) enum Departure {
    /// It ended with no goodbye.
    Exited,
    /// It said goodbye. These are the groups that it left last.
    Left(Arc<[(GroupKey, Standing)]>),
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Status {
    /// Its last few calls in each group.
    pub calls: Vec<(GroupKey, Vec<Signature>)>,
    /// All that it has in flight.
    pub waits: Vec<Wait>,
    /// Whose hosts have not acknowledged all that it sent, and in which group.
    pub backlog: Vec<(GroupKey, usize)>,
    /// Neighbours that it has not heard for half the liveness timeout.
    pub quiet: Vec<usize>,
}

/// A call that has not finished.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Wait {
    pub group: GroupKey,
    /// The number of a collective call. A message has none.
    pub number: Option<u64>,
    /// With its label and its group, for people to read.
    pub title: String,
    /// Some of those that it last parked for.
    pub awaited: Vec<usize>,
    /// Whether the rank may be doing something else meanwhile.
    pub in_background: bool,
}

/// Ordered by attempt, then by the proposer's rank.
pub(super) type Ballot = (u64, usize);

/// The key under which a group's proposals of one attempt are kept.
pub(super) fn proposals(group: GroupKey, attempt: u64) -> GroupKey {
    group.wrapping_add(attempt)
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Vote {
    /// The rank is waiting to regroup.
    pub ready: bool,
    /// Neighbours that it cannot hear, though they are not silent. `None` until it is sure.
    pub cuts: Option<Vec<usize>>,
    /// It has come to regroup after a failure, and so makes no more calls in any group.
    pub shrinks: bool,
    /// It has dropped the group, and votes no more.
    pub has_left: bool,
    pub promised: Ballot,
    pub accepted: Option<Ballot>,
}

/// The members of the next group.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Plan {
    /// In the old group's order.
    pub kept: Vec<usize>,
    pub newcomers: Vec<Member>,
}
