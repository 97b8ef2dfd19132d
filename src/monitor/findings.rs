//! From evidence to a verdict and its words. Nothing here depends on time.

use super::{
    Mode,
    notes::{Departure, Status, Verdict},
};
use crate::{ErrorKind, types::error::ranks, types::signature::Signature};
use std::{collections::BTreeMap, time::Duration};

pub(super) type Answers<'a> = BTreeMap<usize, &'a Status>;

/// The number of the next call after `calls`.
pub(super) fn next_number(calls: &[Signature]) -> u64 {
    calls.last().map_or(0, |call| call.number().saturating_add(1))
}

pub(super) fn departed(rank: usize, departure: &Departure, liveness: Duration) -> Verdict {
    match departure {
        Departure::Exited => Verdict::new(ErrorKind::Exited, vec![rank], "exited unexpectedly"),
        Departure::Left { calls, reason } => {
            let when = calls
                .last()
                .map_or("before connecting".into(), |call| format!("after {}", call.title()));
            let why = reason.as_ref().map_or(String::new(), |reason| format!(": {reason}"));
            Verdict::new(ErrorKind::Left, vec![rank], format!("left {when}{why}"))
        }
        Departure::Silent | Departure::SilentThenClosed => frozen(vec![rank], liveness),
    }
}

pub(super) fn frozen(culprits: Vec<usize>, liveness: Duration) -> Verdict {
    let deed = format!(
        "sent no heartbeat for {liveness:?} (ALLHANDS_LIVENESS_TIMEOUT): frozen or cut off"
    );
    Verdict::new(ErrorKind::Frozen, culprits, deed)
}

/// The ranks behind each signature, largest party first.
pub(super) fn parties(claims: &BTreeMap<usize, Signature>) -> Vec<(Signature, Vec<usize>)> {
    let mut parties = BTreeMap::<_, Vec<_>>::new();
    claims.iter().for_each(|(&rank, &call)| parties.entry(call).or_default().push(rank));
    let mut parties: Vec<_> = parties.into_iter().collect();
    parties.sort_by_key(|(_, party)| (usize::MAX - party.len(), party[0]));
    parties
}

/// Blames the minority, or all on a tie.
pub(super) fn mismatch(parties: &[(Signature, Vec<usize>)]) -> Verdict {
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
    let deed = if tie { "made different calls" } else { "made another call than the rest" };
    let hint = if alike { "; do all ranks have the same build and settings?" } else { "" };
    Verdict::new(ErrorKind::Mismatch, culprits, format!("{deed}: {}{hint}", sides.join("; ")))
}

/// Why `me` is still in its call, when every remaining rank has answered. `limit` says what ran out.
pub(super) fn overdue(me: usize, answers: &Answers<'_>, limit: &str) -> Verdict {
    let in_call = answers.values().filter(|status| status.mode == Mode::Call);
    let oldest = in_call.filter_map(|status| status.calls.last()).min_by_key(|call| call.number());
    let waits_in_call = answers.get(&me).is_some_and(|mine| mine.mode == Mode::Call);
    if let Some(call) = oldest.filter(|_| waits_in_call) {
        let lagging =
            answers.iter().filter(|(_, status)| next_number(&status.calls) <= call.number());
        let absent: Vec<usize> = lagging.map(|(&rank, _)| rank).collect();
        if !absent.is_empty() {
            let deed = format!(
                "stayed alive but did not enter {call} {limit}{}",
                histories(&absent, answers)
            );
            return Verdict::new(ErrorKind::Absent, absent, deed);
        }
    }
    let awaited = |rank| {
        answers.get(&rank).filter(|it| it.mode != Mode::Idle).map_or(&[][..], |it| &it.awaited)
    };
    let blocked =
        |from, to| answers.get(&from).is_some_and(|it: &&Status| it.backlog.contains(&to));
    for &waiter in answers.keys() {
        if let Some(&sender) = awaited(waiter).iter().find(|&&sender| blocked(sender, waiter)) {
            let deed = format!("are both alive, but the link between them did not deliver {limit}");
            return Verdict::new(ErrorKind::Stalled, vec![waiter, sender], deed);
        }
    }
    // A peer that has finished the waiter's call owes it nothing: the waiter has yet to wake.
    let finished =
        |it: &Status| next_number(&it.calls).saturating_sub((it.mode == Mode::Call).into());
    let debtor = |waiter| {
        let in_call = answers.get(&waiter).filter(|it| it.mode == Mode::Call);
        awaited(waiter).iter().find(|peer| {
            in_call.zip(answers.get(peer)).is_none_or(|(it, peer)| finished(peer) <= finished(it))
        })
    };
    // Follow who waits for whom, to a rank that waits for nobody or around a circle.
    let mut chain = vec![me];
    while let Some(&next) = debtor(chain[chain.len() - 1]) {
        if let Some(start) = chain.iter().position(|&rank| rank == next) {
            let deed = format!("waited for each other, and did not finish {limit}");
            return Verdict::new(ErrorKind::Stalled, chain.split_off(start), deed);
        }
        chain.push(next);
    }
    let last = chain.split_off(chain.len() - 1);
    let deed = format!(
        "stayed alive but did not send or receive its part {limit}{}",
        histories(&last, answers)
    );
    Verdict::new(ErrorKind::Absent, last, deed)
}

fn histories(ranks: &[usize], answers: &Answers<'_>) -> String {
    let history = |rank: &usize| {
        let calls = answers.get(rank).map_or(&[][..], |status| &status.calls);
        let recent: Vec<_> =
            calls[calls.len().saturating_sub(3)..].iter().map(Signature::to_string).collect();
        format!("; the last calls of rank {rank}: {}", recent.join(", "))
    };
    ranks.iter().take(8).map(history).collect()
}
