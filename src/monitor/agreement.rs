//! Agreeing on the next group: single-decree Paxos, with each rank's state as a gossiped note.
//!
//! Seeing a higher ballot is the prepare, and showing it as one's own is the promise. A quorum is a
//! majority of the members that are not proven to have gone. A member's votes always arrive before
//! that proof, so two quorums cannot decide differently although they count different members.

use super::{
    Time,
    detector::PATIENCE,
    gossip::Gossip,
    group::{Group, Stage},
    notes::{Ballot, Body, Note, Plan, Subject, Vote, proposals},
};
use crate::{Error, ErrorKind, runtime::roster::Member, types::error::ranks};
use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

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
    /// When this rank last took up another's ballot, which then gets time to finish.
    outbid: Option<Time>,
    /// Why the attempt failed, and the ranks that were missing.
    pub failure: Option<(Error, Vec<usize>)>,
}

/// Tells those who regroup that this rank has dropped the group.
pub(super) fn abstain(gossip: &mut Gossip, group: super::GroupKey) {
    let (vote, version) = match gossip.note(Subject::Vote, group, gossip.me) {
        Some(Note { body: Body::Vote(vote), version, .. }) => ((**vote).clone(), *version),
        _ => Default::default(),
    };
    let is_asked = gossip.notes(Subject::Vote, group).next().is_some();
    if is_asked && !vote.has_left && gossip.decision(group).is_none() {
        let vote = Vote { ready: false, has_left: true, ..vote };
        gossip.post(group, gossip.me, version.saturating_add(1), Body::Vote(Box::new(vote)));
    }
}

/// The votes of one group, and who counts.
struct Poll<'a> {
    gossip: &'a Gossip,
    group: &'a Group,
    votes: BTreeMap<usize, &'a Vote>,
}

impl<'a> Poll<'a> {
    fn new(gossip: &'a Gossip, group: &'a Group) -> Self {
        let votes = gossip.notes(Subject::Vote, group.key).filter_map(|note| match &note.body {
            Body::Vote(vote) => Some((note.about, &**vote)),
            _ => None,
        });
        Self { gossip, group, votes: votes.collect() }
    }

    fn proposal(&self, (attempt, proposer): Ballot) -> Option<&'a Plan> {
        match &self
            .gossip
            .note(Subject::Proposal, proposals(self.group.key, attempt), proposer)?
            .body
        {
            Body::Proposal(plan) => Some(plan),
            _ => None,
        }
    }

    fn remains(&self, rank: usize) -> bool {
        self.gossip.departure(rank).is_none()
            && !self.votes.get(&rank).is_some_and(|it| it.has_left)
    }

    /// How many more than the ranks that are `counted` it would take to make a quorum.
    fn shortfall(&self, counted: impl Fn(usize) -> bool) -> usize {
        let among = |has_a_say: &dyn Fn(&usize) -> bool| {
            let electorate = || self.group.members.iter().copied().filter(has_a_say);
            let remaining = || electorate().filter(|&rank| self.remains(rank));
            let unseen = if self.gossip.overlay.is_in_doubt() {
                electorate().count().div_ceil(2)
            } else {
                0
            };
            let needed = (remaining().count() / 2 + 1).max(unseen);
            needed.saturating_sub(remaining().filter(|&rank| counted(rank)).count())
        };
        let is_old = |rank: &usize| !self.group.newcomers.contains(rank);
        let old_remain = self.group.members.iter().any(|rank| is_old(rank) && self.remains(*rank));
        match self.group.stage {
            Stage::Fresh if old_remain => among(&is_old),
            Stage::Admitted if old_remain => among(&is_old).max(among(&|_| true)),
            _ => among(&|_| true),
        }
    }

    fn quorum(&self, agrees: impl Fn(&Vote) -> bool) -> bool {
        self.shortfall(|rank| self.votes.get(&rank).is_some_and(|vote| agrees(vote))) == 0
    }

    /// Leaves out a few of `ranks`, so that no cut lies between the rest.
    fn without_cuts(&self, mut ranks: Vec<usize>) -> Vec<usize> {
        let (among, mut cuts) = (BTreeSet::from_iter(ranks.iter().copied()), Cuts::new());
        for &rank in &ranks {
            let peers = self.votes.get(&rank).and_then(|vote| vote.cuts.as_deref()).unwrap_or(&[]);
            for &peer in peers.iter().filter(|&peer| among.contains(peer) && *peer != rank) {
                cuts.entry(rank).or_default().insert(peer);
                cuts.entry(peer).or_default().insert(rank);
            }
        }
        let is_new =
            |rank| self.group.stage != Stage::Formed && self.group.newcomers.contains(&rank);
        let kept = most_apart(cuts.clone(), &is_new);
        ranks.retain(|rank| !cuts.contains_key(rank) || kept.contains(rank));
        ranks
    }
}

/// For each rank at a cut, those on its other side.
type Cuts = BTreeMap<usize, BTreeSet<usize>>;

/// The most ranks with no cut between them, old members and lower ranks first. That takes a search, so
/// while many ranks are left, it keeps the one with the fewest cuts.
fn most_apart(mut cuts: Cuts, is_new: &dyn Fn(usize) -> bool) -> BTreeSet<usize> {
    const SEARCHED: usize = 14;
    let keep = |cuts: &mut Cuts, rank: usize| {
        let dropped = cuts.remove(&rank).unwrap_or_default();
        cuts.retain(|other, _| !dropped.contains(other));
        cuts.values_mut().for_each(|peers| peers.retain(|peer| !dropped.contains(peer)));
    };
    let mut kept = BTreeSet::new();
    while let Some((&best, peers)) =
        cuts.iter().min_by_key(|(rank, peers)| (is_new(**rank), peers.len()))
    {
        if cuts.len() <= SEARCHED {
            // Either it or one of its peers is among the most.
            let with = |&rank: &usize| {
                let mut rest = cuts.clone();
                keep(&mut rest, rank);
                BTreeSet::from_iter(most_apart(rest, is_new).into_iter().chain([rank]))
            };
            let worth = |ranks: &BTreeSet<usize>| {
                (ranks.iter().filter(|&&it| !is_new(it)).count(), ranks.len())
            };
            kept.extend(
                peers.iter().rev().chain([&best]).map(with).max_by_key(worth).into_iter().flatten(),
            );
            break;
        }
        keep(&mut cuts, best);
        kept.insert(best);
    }
    kept
}

impl Agreement {
    /// Starts an attempt, or gives it up.
    pub fn begin(&mut self, attempt: Option<Attempt>, now: Time) {
        (self.attempt, self.failure) = (attempt.map(|attempt| (attempt, now)), None);
    }

    pub fn is_attempted(&self) -> bool {
        self.attempt.is_some()
    }

    pub fn poll(&mut self, gossip: &mut Gossip, group: &Group) {
        self.vote.ready = self.attempt.is_some();
        self.vote.shrinks |= self.vote.ready && group.failure.is_some();
        if self.vote.ready {
            challenge(gossip, group);
        }
        self.vote.cuts = cuts(gossip, group).filter(|_| self.vote.ready);
        while gossip.decision(group.key).is_none() {
            if let Some(note) = self.think(&Poll::new(gossip, group)) {
                gossip.spread(note, gossip.me);
            } else if self.vote != self.shown.0 {
                self.shown = (self.vote.clone(), self.shown.1 + 1);
                gossip.post(
                    group.key,
                    gossip.me,
                    self.shown.1,
                    Body::Vote(Box::new(self.vote.clone())),
                );
            } else {
                break;
            }
        }
    }

    /// Updates this rank's vote, and returns a proposal or a decision if it can make one.
    fn think(&mut self, poll: &Poll<'_>) -> Option<Note> {
        let Gossip { me, now, .. } = *poll.gossip;
        let ballot =
            poll.votes.values().map(|it| it.promised).fold(self.vote.promised, Ballot::max);
        if std::mem::replace(&mut self.vote.promised, ballot) != ballot {
            self.outbid = Some(now);
        }
        if let Some(plan) = poll.proposal(ballot) {
            self.vote.accepted = Some(ballot);
            if poll.quorum(|vote| vote.accepted == Some(ballot)) {
                let body = Body::Decision(Box::new(plan.clone()));
                return Some(Note { group: poll.group.key, about: 0, version: 0, body });
            }
        }
        let plan = self.collect(poll).filter(|plan| plan.kept.first() == Some(&me))?;
        if ballot.0 > 0 && ballot.1 == me {
            if self.vote.accepted != Some(ballot) && poll.quorum(|vote| vote.promised == ballot) {
                let plan = match poll.votes.values().filter_map(|vote| vote.accepted).max() {
                    Some(earlier) => poll.proposal(earlier)?.clone(),
                    None => plan,
                };
                let (group, body) =
                    (proposals(poll.group.key, ballot.0), Body::Proposal(Box::new(plan)));
                return Some(Note { group, about: me, version: 0, body });
            }
        } else if !poll.remains(ballot.1) || self.outbid.is_none_or(|at| now >= at + PATIENCE) {
            self.vote.promised = (ballot.0.saturating_add(1), me);
        }
        None
    }

    /// Gives the plan that this rank would propose, once nobody is worth waiting for.
    fn collect(&mut self, poll: &Poll<'_>) -> Option<Plan> {
        let (attempt, began) = self.attempt.as_ref().filter(|_| self.failure.is_none())?;
        let Poll { gossip, group, votes } = poll;
        // Its own vote is counted like the others, once it has been shown.
        votes.get(&gossip.me).filter(|vote| vote.ready)?;
        let waited = gossip.now - *began;
        let blamed = |rank: usize| {
            let verdict = group.failure.iter().filter(|verdict| verdict.kind != ErrorKind::Frozen);
            waited >= CULPRIT_GRACE && verdict.into_iter().any(|it| it.culprits.contains(&rank))
        };
        let (mut present, mut awaited) = (Vec::new(), BTreeSet::new());
        for &rank in group.members.iter().filter(|&&rank| poll.remains(rank)) {
            let (vote, timely) = (votes.get(&rank).filter(|it| it.ready), waited < attempt.window);
            match (gossip.silent_for(rank), vote) {
                // It has this long to deny its silence.
                (Some(time), _) if time < PATIENCE => drop(awaited.insert(rank)),
                (Some(_), _) => {}
                (None, Some(vote)) if vote.cuts.is_some() || !timely => present.push(rank),
                (None, Some(_)) => drop(awaited.insert(rank)),
                (None, None) if timely && !blamed(rank) => drop(awaited.insert(rank)),
                (None, None) => {}
            }
        }
        let kept = if awaited.is_empty() { poll.without_cuts(present) } else { present };
        let possible = BTreeSet::from_iter(kept.iter().chain(&awaited).copied());
        let short_of_quorum = poll.shortfall(|rank| possible.contains(&rank));
        let short_of_size =
            attempt.min_size.saturating_sub(attempt.newcomers.len() + possible.len());
        if short_of_quorum == 0 && short_of_size == 0 {
            return awaited.is_empty().then(|| Plan { kept, newcomers: attempt.newcomers.clone() });
        }
        let rule = match short_of_size > short_of_quorum {
            true => "ALLHANDS_MIN_SIZE",
            false if gossip.overlay.is_in_doubt() => {
                "half of all, and most of those not known to have exited, since this rank was out of touch"
            }
            false => "more than half of those not known to have exited",
        };
        let missing =
            Vec::from_iter(group.members.iter().copied().filter(|it| !possible.contains(it)));
        let without = if missing.is_empty() {
            String::new()
        } else {
            format!(" without {}", ranks(&missing))
        };
        let needed = possible.len() + short_of_quorum.max(short_of_size);
        let text = format!("too few ranks to go on{without}: it takes {needed} ({rule})");
        self.failure = Some((Error::new(ErrorKind::NoQuorum, text), missing));
        None
    }
}

/// Calls the neighbours silent that are out of touch in either direction, since waiting for their
/// votes is of no use. One that news still reaches by another way denies it.
fn challenge(gossip: &mut Gossip, group: &Group) {
    for peer in Vec::from_iter(gossip.remaining_neighbours().filter(|&it| group.has(it))) {
        if gossip.is_present(peer) && gossip.overlay.challenge(peer, gossip.now) {
            gossip.accuse(peer);
        }
    }
}

/// The members that this rank cannot hear, once that is clear for all its neighbours.
fn cuts(gossip: &Gossip, group: &Group) -> Option<Vec<usize>> {
    let mut cuts = Vec::new();
    for peer in gossip.remaining_neighbours().filter(|&it| group.has(it)) {
        // A denial may reach the proposer before this rank's next vote does.
        if gossip.overlay.neighbours[&peer].is_challenged {
            cuts.push(peer);
        } else if gossip.is_present(peer) {
            cuts.extend(gossip.overlay.is_cut(peer, gossip.now)?.then_some(peer));
        }
    }
    Some(cuts)
}
