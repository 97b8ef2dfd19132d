//! Agreeing on the next group: single-decree Paxos, with each rank's state as a gossiped note.
//!
//! Seeing a higher ballot is the prepare, and showing it as one's own is the promise. A quorum is
//! every rank that remains, and they must outnumber those given up for silence. So two quorums can
//! be disjoint only if each side gave up the other, and then at most one is the larger.

use super::{
    Time, detector,
    gossip::Gossip,
    notes::{Ballot, Body, Departure, Plan, Subject, Vote},
};
use crate::{
    Error, ErrorKind, Quorum, Round, round::Event, runtime::roster::Member, types::error::ranks,
};
use std::{collections::BTreeMap, time::Duration};

/// A living culprit may have hung, so it gets only this long to come.
const CULPRIT_GRACE: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) struct Attempt {
    /// How long to wait for the ranks that are alive.
    pub window: Duration,
    pub min_size: usize,
    pub newcomers: Vec<Member>,
}

#[derive(Debug, Default)]
pub(super) struct Agreement {
    vote: Vote,
    /// The vote as the others have it, and its version.
    shown: (Vote, u64),
    attempt: Option<(Attempt, Time)>,
    failure: Option<Error>,
}

pub(super) fn decision(gossip: &Gossip) -> Option<&Plan> {
    match &gossip.note(Subject::Decision, 0)?.body {
        Body::Decision(plan) => Some(plan),
        _ => None,
    }
}

impl Agreement {
    pub fn begin(&mut self, attempt: Option<Attempt>, now: Time) {
        (self.attempt, self.failure) = (attempt.map(|attempt| (attempt, now)), None);
    }

    pub fn failure(&self) -> Option<Error> {
        self.failure.clone()
    }

    pub fn poll(&mut self, gossip: &mut Gossip, now: Time) {
        let idle = self.attempt.is_none() && gossip.notes(Subject::Vote).next().is_none();
        if idle || gossip.is_given_up(gossip.me) {
            return;
        }
        while decision(gossip).is_none() {
            self.vote.ready = self.attempt.is_some();
            if let Some(plan) = self.think(gossip, now) {
                gossip.post(0, 0, Body::Decision(plan));
            } else if self.vote != self.shown.0 {
                self.shown = (self.vote.clone(), self.shown.1 + 1);
                gossip.post(gossip.me, self.shown.1, Body::Vote(self.vote.clone()));
            } else {
                break;
            }
        }
    }

    /// Updates this rank's vote, and returns the plan if it is now decided.
    fn think(&mut self, gossip: &Gossip, now: Time) -> Option<Plan> {
        let votes: BTreeMap<usize, &Vote> = gossip
            .notes(Subject::Vote)
            .filter_map(|note| {
                if let Body::Vote(vote) = &note.body { Some((note.about, vote)) } else { None }
            })
            .collect();
        let accepted = || votes.values().filter_map(|vote| vote.accepted.as_ref());
        self.vote.promised =
            votes.values().map(|vote| vote.promised).fold(self.vote.promised, Ballot::max);
        let ballot = self.vote.promised;
        if let Some(proposal) = accepted().find(|(at, _)| *at == ballot) {
            self.vote.accepted = Some(proposal.clone());
        }

        let remaining: Vec<usize> = gossip.remaining().collect();
        let quorum = |agrees: &dyn Fn(&Vote) -> bool| {
            remaining.len() >= majority(gossip)
                && remaining.iter().all(|rank| votes.get(rank).is_some_and(|vote| agrees(vote)))
        };
        if let Some((at, plan)) = &self.vote.accepted
            && quorum(&|vote| vote.accepted.as_ref().is_some_and(|(other, _)| other == at))
        {
            return Some(plan.clone());
        }

        let ready = |rank: usize| votes.get(&rank).is_some_and(|vote| vote.ready);
        let plan = self
            .collect(gossip, &ready, now)
            .filter(|plan| plan.kept.first() == Some(&gossip.me))?;
        if ballot.0 == 0 || ballot.1 != gossip.me {
            self.vote.promised = (ballot.0.saturating_add(1), gossip.me);
        } else if quorum(&|vote| vote.promised == ballot) {
            let earlier = accepted().max_by_key(|(at, _)| *at).map(|(_, plan)| plan.clone());
            self.vote.accepted = Some((ballot, earlier.unwrap_or(plan)));
        }
        None
    }

    /// Runs the round of candidates on what is known now, and returns its plan if it has closed.
    /// Who is expected changes as ranks go, so the round is replayed each time.
    fn collect(
        &mut self,
        gossip: &Gossip,
        ready: &dyn Fn(usize) -> bool,
        now: Time,
    ) -> Option<Plan> {
        let (attempt, began) = self.attempt.as_ref().filter(|_| self.failure.is_none())?;
        let blamed = |rank| {
            detector::verdict(gossip).is_some_and(|verdict| verdict.culprits.contains(&rank))
        };
        let minimum =
            majority(gossip).max(attempt.min_size.saturating_sub(attempt.newcomers.len()));
        let expected = gossip
            .remaining()
            .filter(|&rank| ready(rank) || !blamed(rank) || now < *began + CULPRIT_GRACE);
        let present: Vec<usize> = gossip.remaining().filter(|&rank| ready(rank)).collect();
        if let Ok(quorum) =
            Quorum::new(expected.count(), minimum, attempt.window.max(Duration::from_millis(1)))
        {
            let mut round = Round::new("regroup", quorum);
            let mut events: Vec<_> = present
                .iter()
                .flat_map(|&rank| round.arrive(*began, 0, rank as u64, rank).events)
                .collect();
            events.extend(round.expire(now));
            match events.pop() {
                Some(Event::Closed { counted, .. }) => {
                    let kept = counted.into_iter().map(|(_, rank)| rank).collect();
                    return Some(Plan { kept, newcomers: attempt.newcomers.clone() });
                }
                Some(Event::Failed { .. }) => {}
                _ => return None,
            }
        }
        let missing = |rank: &usize| {
            gossip.departure(*rank).is_some() || (!ready(*rank) && *rank != gossip.me)
        };
        let missing: Vec<usize> = (0..gossip.size).filter(missing).collect();
        let rule = match minimum > majority(gossip) {
            true => "ALLHANDS_MIN_SIZE",
            false if minimum > outnumbering(gossip) => {
                "half of all, since this rank was out of touch and may have been given up"
            }
            false => "more than half of those not known to have exited",
        };
        let without = if missing.is_empty() {
            String::new()
        } else {
            format!(" without {}", ranks(&missing))
        };
        let text = format!("too few ranks to go on{without}: it takes {minimum} ({rule})");
        self.failure = Some(Error::new(ErrorKind::NoQuorum, text).blaming(missing));
        None
    }
}

/// The fewest ranks that may go on.
fn majority(gossip: &Gossip) -> usize {
    outnumbering(gossip).max(if gossip.may_be_given_up() { gossip.size.div_ceil(2) } else { 0 })
}

/// The fewest ranks that outnumber those who may be running unheard.
fn outnumbering(gossip: &Gossip) -> usize {
    let (mut silent, mut closed) = (0, 0);
    for (_, departure) in gossip.departures() {
        silent += usize::from(matches!(departure, Departure::Silent | Departure::SilentThenClosed));
        closed += usize::from(*departure == Departure::SilentThenClosed);
    }
    let remaining = gossip.remaining().count();
    // A silent rank may close its links because it has regrouped without us. On a tie it cannot
    // have, so there the closing does show that it has exited.
    let rivals = if silent == remaining { silent - closed } else { silent };
    (remaining + rivals) / 2 + 1
}
