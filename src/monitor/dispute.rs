//! Settling who is at fault when the ranks of a group make different calls.

use super::{
    gossip::Gossip,
    group::Group,
    notes::{Body, Subject, Verdict},
};
use crate::{
    ErrorKind,
    types::{error::ranks, signature::Signature},
};
use std::{collections::BTreeMap, time::Duration};

/// How long a dispute waits for more claims once the majority is clear.
const DECIDED: Duration = Duration::from_millis(500);
/// How long it waits for latecomers who could change the majority.
const UNDECIDED: Duration = Duration::from_secs(5);

/// Opens a dispute. The earliest call wins, since later ones may differ only because of it.
pub(super) fn claim(gossip: &mut Gossip, group: &Group, rank: usize, call: Signature) {
    gossip.post(group.key, rank, u64::MAX - call.number(), Body::Claim(call));
}

pub(super) fn is_open(gossip: &Gossip, group: &Group) -> bool {
    gossip.notes(Subject::Claim, group.key).next().is_some()
}

/// Opens a dispute if one of `theirs` differs from this rank's call of the same number. The data
/// path cannot see that when the two calls send each other nothing.
pub(super) fn compare(gossip: &mut Gossip, group: &Group, theirs: Vec<(usize, Signature)>) {
    if theirs.is_empty() {
        return;
    }
    if let Some((rank, call)) = first_difference(group, theirs) {
        claim(gossip, group, rank, call);
    }
}

/// The earliest of `theirs` that differs from this rank's call of the same number.
fn first_difference(group: &Group, theirs: Vec<(usize, Signature)>) -> Option<(usize, Signature)> {
    let mine = group.probe.calls();
    let differs = |(_, theirs): &(usize, Signature)| {
        mine.iter().any(|it| it.number() == theirs.number() && it != theirs)
    };
    theirs.into_iter().filter(differs).min_by_key(|(_, call)| call.number())
}

/// For a rank that is closing: compares its last calls with those in the goodbyes that have come.
pub(super) fn compare_with_departed(gossip: &mut Gossip, group: &mut Group) {
    if group.uncompared.is_empty() || !group.is_working(gossip) {
        return;
    }
    let theirs = farewell_calls(gossip, group);
    compare(gossip, group, theirs);
    let present = group.uncompared.iter().copied().filter(|&rank| !group.has_lost(gossip, rank));
    group.uncompared = present.collect();
}

/// What this rank knows so far of a disagreement, without waiting for the other sides.
pub(super) fn known_mismatch(gossip: &Gossip, group: &Group) -> Option<Verdict> {
    let mut sides = claimed(gossip, group);
    let farewells = farewell_calls(gossip, group);
    let differing = first_difference(group, farewells.clone());
    let number = sides.iter().chain(&differing).map(|(_, call)| call.number()).min()?;
    sides.extend(farewells);
    sides.extend(group.probe.calls().into_iter().map(|call| (gossip.me, call)));
    let claims = BTreeMap::from_iter(sides.into_iter().filter(|(_, call)| call.number() == number));
    let parties = parties(&claims);
    (parties.len() > 1).then(|| mismatch(&parties))
}

/// The sides that have been taken in a dispute.
fn claimed(gossip: &Gossip, group: &Group) -> Vec<(usize, Signature)> {
    let claims = gossip.notes(Subject::Claim, group.key).filter_map(|note| match note.body {
        Body::Claim(call) => Some((note.about, call)),
        _ => None,
    });
    claims.collect()
}

/// The last calls of the members that said goodbye.
pub(super) fn farewell_calls(gossip: &Gossip, group: &Group) -> Vec<(usize, Signature)> {
    let farewells = group.farewells(gossip);
    farewells.flat_map(|(rank, it)| it.calls.iter().map(move |&call| (rank, call))).collect()
}

/// Adds this rank's side, and gives the verdict once enough sides are known.
pub(super) fn settle(gossip: &mut Gossip, group: &mut Group) {
    let number = claimed(gossip, group).iter().map(|(_, call)| call.number()).min();
    let disputed = |call: &Signature| Some(call.number()) == number;
    if let Some(mine) = group.probe.calls().into_iter().find(disputed) {
        claim(gossip, group, gossip.me, mine);
    }
    let sides = claimed(gossip, group).into_iter().chain(farewell_calls(gossip, group));
    let claims = BTreeMap::from_iter(sides.filter(|(_, call)| disputed(call)));
    let is_unknown = |&&rank: &&usize| !claims.contains_key(&rank) && !group.has_lost(gossip, rank);
    let unknown = group.members.iter().filter(is_unknown).count();
    let parties = parties(&claims);
    let wait = match parties.get(1) {
        Some(_) if unknown == 0 => Duration::ZERO,
        Some(second) if parties[0].1.len() > second.1.len() + unknown => DECIDED,
        _ => UNDECIDED,
    };
    if gossip.now >= *group.dispute.get_or_insert(gossip.now) + wait {
        group.condemn(gossip, mismatch(&parties));
    }
}

/// The ranks behind each signature, largest party first.
fn parties(claims: &BTreeMap<usize, Signature>) -> Vec<(Signature, Vec<usize>)> {
    let mut parties = BTreeMap::<_, Vec<_>>::new();
    claims.iter().for_each(|(&rank, &call)| parties.entry(call).or_default().push(rank));
    let mut parties: Vec<_> = parties.into_iter().collect();
    parties.sort_by_key(|(_, party)| (usize::MAX - party.len(), party[0]));
    parties
}

/// Blames the minority, or all on a tie.
fn mismatch(parties: &[(Signature, Vec<usize>)]) -> Verdict {
    let tie = parties.get(1).is_none_or(|second| second.1.len() == parties[0].1.len());
    let culprits =
        parties.iter().skip(usize::from(!tie)).flat_map(|(_, party)| party).copied().collect();
    let alike = parties.get(1).is_some_and(|it| it.0.to_string() == parties[0].0.to_string());
    let describe = |call| if alike { format!("{call:#}") } else { format!("{call}") };
    let sides: Vec<_> = parties
        .iter()
        .take(8)
        .rev()
        .map(|(call, party)| format!("{} called {}", ranks(party), describe(call)))
        .collect();
    let reason = if tie { "made different calls" } else { "made another call than the rest" };
    let by_label = parties.get(1).is_some_and(|it| it.0.differs_only_in_label(parties[0].0));
    let hint = if alike {
        "; do all ranks have the same build and settings?"
    } else if by_label {
        "; only the labels differ, so either ranks made their calls in different orders, or they \
         label one call differently, which takes ALLHANDS_CHECK_LABELS=0"
    } else {
        ""
    };
    Verdict::new(ErrorKind::Mismatch, culprits, format!("{reason}: {}{hint}", sides.join("; ")))
}
