//! From every rank's snapshot to the answer: is the job stuck, and because of whom? Unlike a verdict,
//! it fails no group.

use super::{
    Snapshot,
    findings::{Answers, Waits},
    notes::Wait,
    snapshot::Detail,
};
use crate::types::error::listed;
use serde::Serialize;
use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

/// A rank is slow if it waits for so much less of its time than a typical rank.
const SLOW: f64 = 0.2;

/// How a job is doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    /// Nothing holds it up.
    Healthy,
    /// Its ranks have begun to meet.
    Forming,
    /// It goes on, at the pace of some ranks.
    Slow,
    /// A call has waited too long, a rank does not answer, or a link is cut.
    Stuck,
    /// A group has failed, and its ranks have yet to exit or regroup.
    Failed,
}

#[derive(Debug)]
pub(crate) struct Diagnosis {
    pub health: Health,
    pub suspects: Vec<usize>,
    pub text: String,
}

/// What is known of a job. Each rank is in at most one of the first two.
pub(crate) struct Examination<'a> {
    pub snapshots: BTreeMap<usize, &'a Snapshot>,
    /// The ranks that should be there, and gave no answer.
    pub mute: Vec<usize>,
    /// Ranks that both answer, but could not reach each other.
    pub cuts: Vec<[usize; 2]>,
    /// Each rank's host and process id, as text.
    pub processes: Vec<String>,
    /// A call in which nothing has moved for this long is stuck.
    pub patience: Duration,
}

type Stalled<'a> = Vec<(usize, &'a Wait, &'a Detail)>;

impl<'a> Examination<'a> {
    pub fn diagnose(&self) -> Diagnosis {
        let stalled = self.stalled();
        if let Some((text, suspects)) = self.snapshots.values().find_map(|it| it.failure.clone()) {
            return Diagnosis { health: Health::Failed, suspects, text };
        }
        let cause = self.silence().or_else(|| self.cut()).or_else(|| self.source(&stalled));
        let Some((suspects, mut text)) = cause else { return self.pace() };
        if let Some(longest) = stalled.iter().map(|it| it.2.waited).max() {
            text += &match BTreeSet::from_iter(stalled.iter().map(|it| it.0)).len() {
                1 => format!("; 1 rank has waited {} s", longest.as_secs()),
                count => format!("; {count} ranks have waited {} s", longest.as_secs()),
            };
        }
        if let Some(rank) = suspects.first()
            && let Some(location) = self.snapshots.get(rank).and_then(|it| it.location.as_ref())
        {
            text += &format!("; rank {rank} is at {location}");
        }
        Diagnosis { health: Health::Stuck, suspects, text }
    }

    /// The ranks by name, and the form of a verb that goes with them.
    fn subject(&self, ranks: &[usize], [one, several]: [&str; 2]) -> String {
        let name = |&rank: &usize| format!("rank {rank} ({})", self.processes[rank]);
        let verb = if ranks.len() == 1 { one } else { several };
        format!("{} {verb}", listed(ranks.iter().map(name)))
    }

    /// The calls that somebody waits for, and that move on none of their ranks.
    fn stalled(&self) -> Stalled<'a> {
        let of = |(&rank, &it): (&usize, &&'a Snapshot)| {
            it.status.waits.iter().zip(&it.details).map(move |(wait, detail)| (rank, wait, detail))
        };
        let all = self.snapshots.iter().flat_map(of);
        let (mut still, moving): (Stalled<'a>, Stalled<'a>) =
            all.partition(|it| it.2.still >= self.patience);
        // A rank that has only just come to a call has moved nothing in it.
        let is_at_work = |it: &&(_, _, &Detail)| it.2.waited >= it.2.still.saturating_mul(2);
        let moving = moving.iter().filter(is_at_work).filter(|it| it.1.number.is_some());
        let moving = BTreeSet::from_iter(moving.map(|it| (it.1.group, it.1.number)));
        still.retain(|it| !it.1.in_background && !moving.contains(&(it.1.group, it.1.number)));
        still
    }

    fn silence(&self) -> Option<(Vec<usize>, String)> {
        let who = self.subject(&self.mute, ["does", "do"]);
        let text = format!("{who} not answer: stopped, frozen or cut off");
        (!self.mute.is_empty()).then(|| (self.mute.clone(), text))
    }

    fn cut(&self) -> Option<(Vec<usize>, String)> {
        let of =
            |(&rank, it): (&usize, &&'a Snapshot)| it.unheard.iter().map(move |&peer| [rank, peer]);
        let cuts = self.snapshots.iter().flat_map(of).chain(self.cuts.iter().copied());
        let cuts = cuts.filter(|[_, peer]| self.snapshots.contains_key(peer));
        let cuts = BTreeSet::from_iter(cuts.map(|[a, b]| [a.min(b), a.max(b)]));
        let first = *cuts.first()?;
        let common =
            Vec::from_iter(first.into_iter().filter(|end| cuts.iter().all(|it| it.contains(end))));
        let ends = Vec::from_iter(BTreeSet::from_iter(cuts.iter().flatten().copied()));
        Some(match common[..] {
            [_, _] => {
                let who = self.subject(&first, ["", "are"]);
                (common, format!("{who} both alive, but the link between them delivers nothing"))
            }
            [_] => {
                let who = self.subject(&common, ["is", ""]);
                (
                    common,
                    format!("{who} alive, but its links to {} ranks deliver nothing", cuts.len()),
                )
            }
            _ => {
                let links = listed(cuts.iter().map(|[a, b]| format!("{a}-{b}")));
                (ends, format!("the links between these ranks deliver nothing: {links}"))
            }
        })
    }

    /// Follows the waits to the ranks that wait for nobody.
    fn source(&self, stalled: &Stalled<'a>) -> Option<(Vec<usize>, String)> {
        let &(oldest, its_wait, _) = stalled.iter().max_by_key(|it| it.2.waited)?;
        let answers =
            Answers::from_iter(self.snapshots.iter().map(|(&rank, it)| (rank, &it.status)));
        let (waits, mut calls, mut start) = (Waits(&answers), BTreeSet::new(), Vec::new());
        for &(_, wait, detail) in stalled {
            start.extend(waits.debtors(wait).map(|rank| (rank, wait)));
            if wait.number.is_some() && calls.insert((wait.group, wait.number)) {
                let members = detail.group.iter().cloned().flatten();
                let absent = members.filter(|&rank| !waits.has_entered(rank, wait));
                start.extend(absent.map(|rank| (rank, wait)));
            }
        }
        let sources = waits.sources(start);
        let Some((&first, wait)) = sources.first_key_value() else {
            let mut circle = waits.circle(oldest, its_wait);
            circle.sort_unstable();
            let place = |rank: &usize| {
                let wait = answers.get(rank)?.waits.iter().find(|it| !it.in_background)?;
                Some(format!("rank {rank} is in {}", wait.title))
            };
            let who = self.subject(&circle, ["waits for itself", "wait for each other"]);
            let places = listed(circle.iter().filter_map(place));
            return Some((circle, format!("{who}: {places}")));
        };
        let suspects = Vec::from_iter(sources.keys().copied());
        let is_alike = |other: &&Wait| (other.group, other.number) == (wait.group, wait.number);
        let deed = match wait.number {
            Some(_) if !waits.has_entered(first, wait) => "entered",
            Some(_) => "sent or received its part of",
            None => "answered",
        };
        let others = if sources.values().all(is_alike) { "" } else { ", or other calls" };
        let who = self.subject(&suspects, ["has", "have"]);
        Some((suspects, format!("{who} not {deed} {}{others}", wait.title)))
    }

    /// Everyone waits for a slow rank, be it through others, and it waits for nobody.
    fn pace(&self) -> Diagnosis {
        let mut shares = Vec::from_iter(self.snapshots.values().map(|it| it.waiting()));
        shares.sort_by(f64::total_cmp);
        let typical = shares.get(shares.len() / 2).copied().unwrap_or_default();
        let is_slow =
            |it: &Snapshot| it.span >= Duration::from_secs(1) && it.waiting() <= typical - SLOW;
        let slow = self.snapshots.iter().filter(|(_, it)| is_slow(it));
        let suspects = Vec::from_iter(slow.map(|(&rank, _)| rank));
        let (health, text) = if !suspects.is_empty() {
            let (who, percent) = (self.subject(&suspects, ["is", "are"]), 100.0 * typical);
            (
                Health::Slow,
                format!("{who} slow: a typical rank spends {percent:.0}% of its time waiting"),
            )
        } else if self.snapshots.values().all(|it| it.recent.calls == 0 && it.details.is_empty()) {
            (Health::Healthy, "no rank waits, and none has made a call in the last seconds".into())
        } else {
            (Health::Healthy, "the job is healthy".into())
        };
        Diagnosis { health, suspects, text }
    }
}
