//! The transfers in flight, and what a new one must wait for.
//!
//! The pipeline is written as if each unit of work ended before the next began. Here they overlap
//! instead: a unit waits only for older ones that touch its bytes, and units end in the order in
//! which they began. All ranks begin theirs in one order and wait only for older ones, so there can
//! be no deadlock, however little a link holds.

use super::Buffer;
use std::{
    collections::VecDeque,
    ops::Range,
    time::{Duration, Instant},
};

/// The most units in flight.
const UNITS: usize = 64;
/// The least time over which the rate of arrivals is taken.
const SAMPLE: Duration = Duration::from_millis(1);

/// Some bytes of one of a call's buffers.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Area(pub Buffer, pub Range<usize>);

impl Area {
    pub const NONE: Self = Self(Buffer::Scratch, 0..0);

    fn overlaps(&self, other: &Self) -> bool {
        self.0 == other.0 && self.1.start.max(other.1.start) < self.1.end.min(other.1.end)
    }
}

/// What a unit does to the bytes that it writes, once its transfers are done.
#[derive(Debug, Clone)]
pub(super) enum Task {
    /// Nothing: a transfer or the caller writes them, at any time.
    None,
    /// Sets them to this rank's elements at this part of the input, combined with those of the other
    /// ranks of its host, which are in the cell.
    Load(Range<usize>),
    /// Adds the partial results at the start of the cell. A mean then divides by so many ranks.
    /// Their sender may want a receipt.
    Add { ranks: usize, receipt_for: Option<usize> },
}

#[derive(Debug, Clone)]
pub(super) struct Unit {
    /// Part of the scratch that is the unit's own while it is in flight.
    pub cell: Area,
    pub reads: Area,
    pub writes: Area,
    pub task: Task,
    /// The bytes that it awaits from another host.
    pub awaited: usize,
}

impl Unit {
    pub const IDLE: Self = Self {
        cell: Area::NONE,
        reads: Area::NONE,
        writes: Area::NONE,
        task: Task::None,
        awaited: 0,
    };

    fn waits_for(&self, older: &Self) -> bool {
        let writes_early = matches!(self.task, Task::None);
        self.cell.overlaps(&older.cell)
            || self.reads.overlaps(&older.writes)
            || writes_early
                && [&older.reads, &older.writes].iter().any(|it| self.writes.overlaps(it))
    }
}

#[derive(Default)]
pub(super) struct Window {
    units: VecDeque<Unit>,
    /// The ticket of the oldest.
    first: usize,
    /// Where cells lie in the scratch, and where the next one starts.
    cells: Range<usize>,
    next: usize,
    /// The most bytes that may be awaited from other hosts before more is sent.
    pace: usize,
    /// What arrives in two round trips, which takes the place of a lower pace. If the pace is what
    /// limits the arrivals, this doubles until the path is. It carries over from call to call.
    capacity: usize,
    round_trip: Duration,
    /// When the current sample began, and the bytes since.
    sample: Option<(Instant, usize)>,
}

impl Window {
    pub fn open(&mut self, cells: Range<usize>, pace: usize, round_trip: Duration, ticket: usize) {
        (self.round_trip, self.sample) = (round_trip, None);
        self.units.clear();
        self.units.reserve(UNITS);
        (self.first, self.next, self.cells, self.pace) = (ticket, cells.start, cells, pace);
    }

    pub fn cell(&mut self, bytes: usize) -> Area {
        let start = if self.next + bytes > self.cells.end { self.cells.start } else { self.next };
        self.next = (start + bytes).next_multiple_of(64);
        Area(Buffer::Scratch, start..start + bytes)
    }

    pub fn pace(&self) -> usize {
        self.pace.max(self.capacity)
    }

    pub fn len(&self) -> usize {
        self.units.len()
    }

    /// How many of the oldest units must end before `unit` can begin.
    pub fn blockers(&self, unit: &Unit) -> usize {
        let mut awaited = unit.awaited;
        let last = self.units.iter().rposition(|older| {
            awaited += older.awaited;
            unit.waits_for(older) || unit.awaited > 0 && awaited > self.pace()
        });
        last.map_or(0, |last| last + 1).max((self.units.len() + 1).saturating_sub(UNITS))
    }

    /// Gives the unit's ticket.
    pub fn push(&mut self, unit: Unit) -> usize {
        self.units.push_back(unit);
        self.first + self.units.len() - 1
    }

    /// Counts the `bytes` that a unit has awaited, now that they have come.
    pub fn arrived(&mut self, bytes: usize) {
        if bytes == 0 || self.round_trip.is_zero() {
            return;
        }
        let (now, loop_time) = (Instant::now(), 2 * self.round_trip);
        self.sample = Some(match self.sample {
            Some((since, sum)) if now - since < SAMPLE.max(loop_time) => (since, sum + bytes),
            Some((since, sum)) => {
                let capacity = (sum + bytes) as f64 * loop_time.div_duration_f64(now - since);
                self.capacity = (capacity as usize).max(self.capacity / 2);
                (now, 0)
            }
            None => (now, 0),
        });
    }

    pub fn pop(&mut self) -> Option<(usize, Unit)> {
        let oldest = (self.first, self.units.pop_front()?);
        self.first += 1;
        Some(oldest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many pieces of 1 KiB it lets be awaited at once.
    fn depth(window: &mut Window) -> usize {
        let piece = Unit { awaited: 1024, ..Unit::IDLE };
        while window.blockers(&piece) == 0 {
            window.push(piece.clone());
        }
        std::mem::take(&mut window.units).len()
    }

    #[test]
    fn the_pace_rises_to_what_arrives_in_two_round_trips_and_no_further() {
        let mut window = Window::default();
        window.open(0..0, 4096, Duration::from_secs(1), 0);
        assert_eq!(depth(&mut window), 4);
        window.sample = Some((Instant::now() - Duration::from_secs(4), 0));
        window.arrived(64 << 10);
        assert!((8..=32).contains(&depth(&mut window)));
    }
}
