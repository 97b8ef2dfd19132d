//! From evidence to a verdict and its words. Nothing here depends on time.

use super::{
    GroupKey,
    notes::{Departure, Standing, Status, Verdict, Wait},
};
use crate::{ErrorKind, types::signature::Signature};
use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

pub(super) type Answers<'a> = BTreeMap<usize, &'a Status>;

/// The number of the next call after `calls`.
pub(super) fn next_number(calls: &[Signature]) -> u64 {
    calls.last().map_or(0, |call| call.number().saturating_add(1))
}

/// `farewell` is what the rank said about the group that needs it, if anything.
pub(super) fn departed(
    rank: usize,
    how: Option<&Departure>,
    farewell: Option<&Standing>,
) -> Verdict {
    let panicked = match (how, farewell) {
        (_, Some(farewell)) => farewell.panicked,
        (Some(Departure::Left(groups)), None) => groups.iter().any(|(_, it)| it.panicked),
        _ => return Verdict::new(ErrorKind::Exited, vec![rank], "exited unexpectedly"),
    };
    let when = match farewell.map(|it| it.calls.last()) {
        Some(Some(call)) => format!("after {}", call.title()),
        Some(None) => "before connecting".into(),
        None => "the job".into(),
    };
    let why = if panicked { ": it panicked" } else { "" };
    Verdict::new(ErrorKind::Left, vec![rank], format!("left {when}{why}"))
}

pub(super) fn frozen(culprits: Vec<usize>, liveness: Duration) -> Verdict {
    let reason = format!(
        "sent no heartbeat for {liveness:?} (ALLHANDS_LIVENESS_TIMEOUT): frozen or cut off"
    );
    Verdict::new(ErrorKind::Frozen, culprits, reason)
}

pub(super) fn link(ends: [usize; 2], what: &str) -> Verdict {
    let reason = format!("are both alive, but the link between them {what}");
    Verdict::new(ErrorKind::Stalled, ends.into(), reason)
}

pub(super) fn unreachable(me: usize, peer: usize, cause: &str) -> Verdict {
    let reason = format!(
        "cannot be reached from rank {me} ({cause}); check ALLHANDS_INTERFACE there, and the firewalls between them"
    );
    Verdict::new(ErrorKind::Connect, vec![peer], reason)
}

/// Who waits for whom, across groups and messages, by the answers to one survey.
pub(super) struct Waits<'a>(pub &'a Answers<'a>);

impl<'a> Waits<'a> {
    pub fn calls(&self, rank: usize, group: GroupKey) -> &'a [Signature] {
        let groups = self.0.get(&rank).map_or(&[][..], |status| &status.calls);
        groups.iter().find(|it| it.0 == group).map_or(&[], |it| &it.1)
    }

    fn of(&self, rank: usize) -> &'a [Wait] {
        self.0.get(&rank).map_or(&[], |status| &status.waits)
    }

    pub fn has_entered(&self, rank: usize, wait: &Wait) -> bool {
        wait.number.is_none_or(|number| next_number(self.calls(rank, wait.group)) > number)
    }

    /// Its part in the same collective call, if it is still in that.
    fn twin(&self, rank: usize, wait: &Wait) -> Option<&'a Wait> {
        let same = |it: &&Wait| (it.group, it.number) == (wait.group, wait.number);
        self.of(rank).iter().find(same).filter(|_| wait.number.is_some())
    }

    /// A peer that has finished the call owes it nothing: the waiter has yet to wake.
    pub fn debtors(&self, wait: &'a Wait) -> impl Iterator<Item = usize> {
        wait.awaited.iter().copied().filter(move |&peer| {
            wait.number.is_none()
                || !self.has_entered(peer, wait)
                || self.twin(peer, wait).is_some()
        })
    }

    /// What keeps `rank` from doing its part in `wait`.
    fn hindrances(&self, rank: usize, wait: &Wait) -> Vec<&'a Wait> {
        let hinders =
            |it: &&Wait| !it.in_background || (it.group == wait.group && it.number.is_some());
        match self.twin(rank, wait) {
            Some(twin) => vec![twin],
            None => self.of(rank).iter().filter(hinders).collect(),
        }
    }

    /// Follows the waits from `start` to the ranks that wait for nobody, each with a call that waits
    /// for it. Those that are in no call come before those that are merely busy in one.
    pub fn sources(&self, mut start: Vec<(usize, &'a Wait)>) -> BTreeMap<usize, &'a Wait> {
        let (mut idle, mut busy) = (BTreeMap::new(), BTreeMap::new());
        let (mut seen, mut at) = (BTreeSet::new(), 0);
        while let Some(&(rank, wait)) = start.get(at) {
            at += 1;
            let hindrances = self.hindrances(rank, wait);
            if hindrances.iter().all(|it| self.debtors(it).next().is_none()) {
                if hindrances.is_empty() { &mut idle } else { &mut busy }
                    .entry(rank)
                    .or_insert(wait);
            }
            for next in hindrances.into_iter().filter(|it| seen.insert(std::ptr::from_ref(*it))) {
                start.extend(self.debtors(next).map(|peer| (peer, next)));
            }
        }
        if idle.is_empty() { busy } else { idle }
    }

    /// The groups whose calls keep `members` from `mine`, at first hand or through other ranks.
    pub fn groups_in_the_way(&self, mine: &'a Wait, members: &[usize]) -> BTreeSet<GroupKey> {
        let absent = members.iter().filter(|&&rank| !self.has_entered(rank, mine));
        let mut pending =
            Vec::from_iter(absent.copied().chain(self.debtors(mine)).map(|rank| (rank, mine)));
        let (mut groups, mut seen) = (BTreeSet::new(), BTreeSet::new());
        while let Some((rank, wait)) = pending.pop() {
            for next in self.hindrances(rank, wait) {
                if seen.insert(std::ptr::from_ref(next)) {
                    groups.insert(next.group);
                    pending.extend(self.debtors(next).map(|peer| (peer, next)));
                }
            }
        }
        groups
    }

    /// Why `me` is still in `mine`, a call of the group of `members`. `limit` says what ran out.
    pub fn overdue(&self, me: usize, mine: &'a Wait, members: &[usize], limit: &str) -> Verdict {
        let absent = members.iter().filter(|&&rank| !self.has_entered(rank, mine));
        let absent = Vec::from_iter(absent.map(|&rank| (rank, mine)));
        if absent.is_empty()
            && let Some(ends) = self.blocked_link(mine.group)
        {
            return link(ends, &format!("did not deliver {limit}"));
        }
        let start = match absent.is_empty() {
            true => self.debtors(mine).map(|peer| (peer, mine)).collect(),
            false => absent.clone(),
        };
        let mut sources = if start.is_empty() { [(me, mine)].into() } else { self.sources(start) };
        if sources.is_empty() {
            sources.extend(absent);
        }
        let Some((&first, &wait)) = sources.first_key_value() else {
            let reason =
                format!("waited for each other, and did not finish {} {limit}", mine.title);
            return Verdict::new(ErrorKind::Stalled, self.circle(me, mine), reason);
        };
        let deed =
            if self.has_entered(first, wait) { "send or receive its part of" } else { "enter" };
        let histories = sources.iter().take(8).map(|(&rank, wait)| self.history(rank, wait.group));
        let histories = String::from_iter(histories);
        let reason = format!("stayed alive but did not {deed} {} {limit}{histories}", wait.title);
        Verdict::new(ErrorKind::Absent, sources.into_keys().collect(), reason)
    }

    /// A rank that waits for a peer whose bytes its host does not acknowledge.
    fn blocked_link(&self, group: GroupKey) -> Option<[usize; 2]> {
        self.0.iter().find_map(|(&sender, status)| {
            let awaits = |waiter| {
                self.of(waiter).iter().any(|it| it.group == group && it.awaited.contains(&sender))
            };
            let stuck = status.backlog.iter().find(|&&(of, waiter)| of == group && awaits(waiter));
            stuck.map(|&(_, waiter)| [waiter, sender])
        })
    }

    pub fn circle(&self, me: usize, mut wait: &'a Wait) -> Vec<usize> {
        let mut chain = vec![me];
        while let Some(next) = self.debtors(wait).next() {
            if let Some(start) = chain.iter().position(|&rank| rank == next) {
                return chain.split_off(start);
            }
            chain.push(next);
            let onward = self.hindrances(next, wait).into_iter();
            let Some(hindrance) = onward.into_iter().find(|it| self.debtors(it).next().is_some())
            else {
                break;
            };
            wait = hindrance;
        }
        chain
    }

    fn history(&self, rank: usize, group: GroupKey) -> String {
        let calls = self.calls(rank, group);
        let recent =
            Vec::from_iter(calls[calls.len().saturating_sub(3)..].iter().map(Signature::to_string));
        let waits = self.of(rank).first().map(|wait| format!("; rank {rank} is in {}", wait.title));
        let recent = (!recent.is_empty())
            .then(|| format!("; the last calls of rank {rank}: {}", recent.join(", ")));
        recent.into_iter().chain(waits).collect()
    }
}
