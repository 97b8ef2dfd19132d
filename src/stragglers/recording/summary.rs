//! One straggler report from the files of all of a job's groups.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::time::Duration;

use super::groups::Members;
use super::reader::{Call, Entry, Reader, Track};
use crate::stragglers::tally::Charge;
use crate::stragglers::{Report, Tally};

/// A group's ranks, and the numbers that they go by in the report.
type Numbers = BTreeMap<usize, usize>;

/// Gives each process one number for the whole job, whatever its rank in each group.
#[derive(Default)]
struct Numbering<'a> {
    known: HashMap<(&'a str, u32), usize>,
    unused: usize,
}

impl<'a> Numbering<'a> {
    /// `None` for a split whose ranks cannot be traced back, because they are threads.
    fn of(&mut self, group: &'a Members) -> Option<Numbers> {
        let rank = |track: &Track| track.header.rank;
        let processes = HashSet::<_>::from_iter(group.0.iter().map(Track::process));
        let distinct = processes.len() == group.0.len();
        let strangers = processes.iter().filter(|id| !self.known.contains_key(*id)).count();
        if !group.is_root() && (strangers > 0 || !distinct) {
            return None;
        }
        if strangers == processes.len() || !distinct {
            let own = group.0.iter().map(|track| (track.process(), rank(track)));
            self.known.extend(own.filter(|_| distinct));
            self.unused = self.unused.max(group.size());
            return Some(group.0.iter().map(|track| (rank(track), rank(track))).collect());
        }
        let numbers = group.0.iter().map(|track| {
            let number = self.known.entry(track.process()).or_insert_with(|| {
                self.unused = self.unused.saturating_add(1);
                self.unused - 1
            });
            (rank(track), *number)
        });
        Some(numbers.collect())
    }
}

pub(super) fn report(groups: &[Members]) -> io::Result<Report> {
    let (mut tally, mut numbering) = (Tally::default(), Numbering::default());
    // Root groups follow one another, while splits and duplicates run beside them.
    let (mut in_roots, mut longest, mut root_size) = (0_u64, 0, 0);
    for group in groups {
        let Some(numbers) = numbering.of(group) else { continue };
        if group.is_root() {
            root_size = group.size();
        }
        // A share of the calls means something only among the ranks that made them.
        let ranks = Vec::from_iter(numbers.values().map(usize::to_string));
        let suffix = match group.size() < root_size {
            true => format!(" among ranks {}", ranks.join(", ")),
            false => String::new(),
        };
        add_durations(&mut tally, group, &numbers, &suffix)?;
        let span = add_arrivals(&mut tally, group, &numbers, &suffix)?;
        in_roots = in_roots.saturating_add(if group.is_root() { span } else { 0 });
        longest = longest.max(span);
    }
    Ok(tally.report(Duration::from_nanos(in_roots.max(longest))))
}

fn add_durations(
    tally: &mut Tally,
    group: &Members,
    numbers: &Numbers,
    suffix: &str,
) -> io::Result<()> {
    let mut reader = group.0[0].read()?;
    while let Some(entry) = reader.entry()? {
        if let Entry::Spread(label, mut charge) = entry
            && let Some(number) = numbers.get(&charge.rank)
        {
            charge.rank = *number;
            tally.durations.of(&[&label, suffix].concat()).charge(charge);
        }
    }
    Ok(())
}

/// Gives the nanoseconds from the end of the group's first call to the end of its last.
fn add_arrivals(
    tally: &mut Tally,
    group: &Members,
    numbers: &Numbers,
    suffix: &str,
) -> io::Result<u64> {
    // A rank without a file may have been the last at every call.
    if group.0.len() != group.size() {
        return Ok(0);
    }
    let mut readers = group.0.iter().map(Track::read).collect::<io::Result<Vec<_>>>()?;
    let (mut labels, mut span) = (HashMap::new(), None);
    while let Some(calls) = next_of_all(&mut readers)? {
        let Call { end, facts, .. } = &calls[0];
        span.get_or_insert((*end, *end)).1 = *end;
        let Some(label) = labels.get(&facts.label).map(String::as_str) else {
            // The first call of a label is left out, in each group.
            labels.insert(facts.label.clone(), [&facts.label, suffix].concat());
            continue;
        };
        let arrivals = calls.iter().map(|call| u64::MAX - (call.end - call.start));
        let mut times = Vec::from_iter(arrivals.zip(numbers.values().copied()));
        if let Some(charge) = Charge::of(&mut times) {
            tally.arrivals.of(label).charge(charge);
        }
    }
    Ok(span.map_or(0, |(first, last)| last - first))
}

/// Every rank's record of the next synchronising call, while all have one.
fn next_of_all(readers: &mut [Reader]) -> io::Result<Option<Vec<Call>>> {
    readers.iter_mut().map(Reader::meeting).collect()
}
