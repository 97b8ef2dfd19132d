//! Puts all ranks' times on one clock.
//!
//! Ranks leave a synchronising call almost together, so each such call measures the offset between
//! two ranks' clocks. The median of each second's measurements ignores ranks that were woken late,
//! and the line through those medians follows drift. A process that is in two groups ties them
//! together. Wall clocks are trusted only where nothing else is known.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io;

use super::groups::Members;
use super::reader::Track;

const WINDOW: u64 = 1_000_000_000;
const FEWEST_SAMPLES: usize = 9;
const MOST_SAMPLES: usize = 255;

/// A time on a rank's clock, and what must be added to it.
type Offset = (u64, i128);

/// Turns one rank's times into nanoseconds on the common clock.
#[derive(Default)]
pub(super) struct Clock {
    /// By ascending time. A finished clock has at least one.
    anchors: Vec<Offset>,
    samples: Vec<Offset>,
}

impl Clock {
    pub fn align(&self, time: u64) -> i128 {
        let next = self.anchors.partition_point(|anchor| anchor.0 <= time);
        let (start, offset) = self.anchors[next.saturating_sub(1)];
        let drift = match self.anchors.get(next).filter(|_| next > 0) {
            Some((end, later)) => {
                (later - offset) as f64 * ((time - start) as f64 / (end - start) as f64)
            }
            None => 0.0,
        };
        i128::from(time) + offset + drift as i128
    }

    fn observe(&mut self, time: u64, common: i128) {
        if self.samples.len() >= FEWEST_SAMPLES && time - self.samples[0].0 >= WINDOW {
            self.anchor();
        }
        if self.samples.len() < MOST_SAMPLES {
            self.samples.push((time, common - i128::from(time)));
        }
    }

    fn anchor(&mut self) {
        self.samples.sort_by_key(|sample| sample.1);
        self.anchors.extend(self.samples.get(self.samples.len() / 2));
        self.samples.clear();
    }

    fn finish(&mut self, fallback: i128) {
        if self.anchors.is_empty() || self.samples.len() >= FEWEST_SAMPLES {
            self.anchor();
        }
        if self.anchors.is_empty() {
            self.anchors.push((0, fallback));
        }
    }
}

/// By process: what must be added to its wall clock.
type Corrections<'a> = HashMap<(&'a str, u32), i128>;

/// A clock for each file of each group.
pub(super) fn align(groups: &[Members]) -> io::Result<Vec<Vec<Clock>>> {
    let mut corrections = Corrections::new();
    groups.iter().map(|group| align_group(&group.0, &mut corrections)).collect()
}

fn align_group<'a>(tracks: &'a [Track], known: &mut Corrections<'a>) -> io::Result<Vec<Clock>> {
    let correction = |track: &Track| known.get(&track.process()).copied();
    let zero = |track: &Track| i128::from(track.header.epoch) + correction(track).unwrap_or(0);
    // The longest file shares most calls with the others.
    let merit =
        |index: &usize| Reverse((correction(&tracks[*index]).is_some(), tracks[*index].length));
    let reference = (0..tracks.len()).min_by_key(merit).unwrap_or(0);
    let reference_zero = zero(&tracks[reference]);

    let mut clocks = Vec::from_iter(tracks.iter().map(|_| Clock::default()));
    let mut readers = tracks.iter().map(Track::read).collect::<io::Result<Vec<_>>>()?;
    let mut leader = tracks[reference].read()?;
    while let Some(call) = leader.meeting()? {
        for (reader, clock) in readers.iter_mut().zip(&mut clocks) {
            if let Some(own) = reader.meeting()? {
                clock.observe(own.end, reference_zero + i128::from(call.end));
            }
        }
    }
    tracks.iter().zip(&mut clocks).for_each(|(track, clock)| clock.finish(zero(track)));
    for (track, clock) in tracks.iter().zip(&clocks) {
        let (_, latest) = clock.anchors[clock.anchors.len() - 1];
        known.insert(track.process(), latest - i128::from(track.header.epoch));
    }
    Ok(clocks)
}
