//! A job's status as text: the verdict, and then its ranks, folded where they are alike.

use crate::text::{bytes, plain, runs};
use allhands::internal::status::{Call, Presence, Rank, Report};
use std::collections::{BTreeMap, BTreeSet};

const HEADING: [&str; 10] =
    ["ranks", "group", "call", "label", "for", "waits for", "calls/s", "bytes/s", "waiting", "at"];
/// How many ranks that gave no answer are told apart by their causes.
const CAUSES: usize = 8;

type Line<'a> = (&'a Rank, Option<&'a Call>);

pub fn render(report: &Report) -> String {
    let mut lines = vec![report.verdict.clone()];
    if let Some(job) = report.job.as_ref().filter(|_| !report.ranks.is_empty()) {
        lines.extend([String::new(), format!("job {job:?}, {} ranks", report.ranks.len())]);
        lines.extend(align(&rows(report)));
    }
    let cause = |it: &Rank| {
        Some(format!("rank {} ({}, pid {}): {}", it.rank, it.host, it.pid, it.error.as_ref()?))
    };
    lines.extend(report.ranks.iter().filter_map(cause).take(CAUSES));
    if let Some(stragglers) = &report.stragglers {
        lines.push(String::new());
        lines.extend(stragglers.to_string().lines().map(String::from));
    }
    lines.iter().map(|line| plain(line) + "\n").collect()
}

fn rows(report: &Report) -> Vec<[String; 10]> {
    let mut folds = BTreeMap::<_, Vec<Line<'_>>>::new();
    for rank in &report.ranks {
        // Ranks that get on are caught in whichever call happens to be under way.
        let calls = rank.calls.iter().filter(|call| call.seconds >= 1.0);
        let idle = calls.clone().all(|call| call.background).then_some(None);
        for call in calls.map(Some).chain(idle) {
            let what = call.map(|call| (&call.group, &call.call, &call.label, call.background));
            let is_suspect = report.suspects.binary_search(&rank.rank).is_ok();
            let key = (
                !is_suspect,
                rank.state,
                what,
                call.is_none() && is_active(rank),
                location(rank, call),
            );
            folds.entry(key).or_default().push((rank, call));
        }
    }
    let mut folds = Vec::from_iter(folds);
    folds.sort_by_key(|(key, lines)| (key.0, lines[0].0.rank));
    [HEADING.map(String::from)]
        .into_iter()
        .chain(folds.iter().map(|(_, lines)| row(lines)))
        .collect()
}

fn is_active(rank: &Rank) -> bool {
    rank.calls_per_second > 0.0 || !rank.calls.is_empty()
}

/// A rank that gets on is caught at whichever line it happens to be, which says nothing.
fn location<'a>(rank: &'a Rank, call: Option<&Call>) -> Option<&'a str> {
    rank.location.as_deref().filter(|_| call.is_some() || !is_active(rank))
}

fn row(lines: &[Line<'_>]) -> [String; 10] {
    let ((first, call), calls) = (lines[0], lines.iter().filter_map(|line| line.1));
    let mut ranks = Vec::from_iter(lines.iter().map(|line| line.0.rank));
    ranks.dedup();
    let mut row = HEADING.map(|_| String::new());
    row[0] = runs(&ranks);
    row[2] = match (first.state, call) {
        (_, Some(call)) if call.background => format!("{}, in the background", call.call),
        (_, Some(call)) => call.call.clone(),
        (Presence::Running, None) if is_active(first) => "(at work)".into(),
        (Presence::Running, None) => "(in no call)".into(),
        (Presence::Regrouping, None) => "(regrouping)".into(),
        (Presence::NoAnswer, None) => "(no answer)".into(),
        (Presence::NotAsked, None) => "(not asked in time)".into(),
        (Presence::Exited, None) => "(has exited)".into(),
        (Presence::Left, None) => "(has left)".into(),
    };
    if let Some(call) = call {
        let awaited =
            BTreeSet::from_iter(calls.clone().flat_map(|call| call.waits_for.iter().copied()));
        row[1] = call.group.as_deref().map_or("all".into(), runs);
        row[3] = call.label.as_ref().map_or(String::new(), |label| format!("{label:.40}"));
        row[4] = format!("{:.0} s", calls.map(|call| call.seconds.floor()).fold(0.0, f64::max));
        row[5] = runs(&Vec::from_iter(awaited));
    }
    if first.state == Presence::Running {
        let mean = |of: fn(&Rank) -> f64| {
            lines.iter().map(|line| of(line.0)).sum::<f64>() / lines.len() as f64
        };
        row[6] = format!("{:.1}", mean(|rank| rank.calls_per_second));
        row[7] = bytes(mean(|rank| rank.bytes_per_second));
        row[8] = format!("{:.0}%", 100.0 * mean(|rank| rank.waiting));
    }
    row[9] = location(first, call).unwrap_or_default().to_owned();
    row.map(|cell| plain(&cell))
}

/// Columns that only the heading has are left out.
fn align(rows: &[[String; 10]]) -> Vec<String> {
    let columns = (0..HEADING.len()).filter(|&at| rows[1..].iter().any(|row| !row[at].is_empty()));
    let width = |at: usize| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0);
    let columns = Vec::from_iter(columns.map(|at| (at, width(at))));
    let line = |row: &[String; 10]| {
        let cells = columns.iter().map(|&(at, width)| format!("{:width$}  ", row[at]));
        String::from_iter(cells).trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}
