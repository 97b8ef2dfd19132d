//! How many bytes may be on their way to or from a host, so that they overflow no queue.

use std::time::{Duration, Instant};

/// The least time over which the rate of arrivals is taken.
const SAMPLE: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Pace {
    least: usize,
    /// What arrives in two round trips. If the pace is what limits the arrivals, this doubles until
    /// the path is.
    capacity: usize,
    round_trip: Duration,
    /// When the current sample began, and the bytes since.
    sample: Option<(Instant, usize)>,
}

impl Pace {
    /// Begins a call, and keeps what earlier ones have shown of the path.
    pub fn open(&mut self, least: usize, round_trip: Duration) {
        (self.least, self.round_trip, self.sample) = (least, round_trip, None);
    }

    pub fn knows_round_trip(&self) -> bool {
        !self.round_trip.is_zero()
    }

    pub fn bytes(&self) -> usize {
        self.least.max(self.capacity)
    }

    /// Counts `bytes` that were awaited, now that they have come.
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
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_rises_to_what_arrives_in_two_round_trips_and_no_further() {
        let mut pace = Pace::default();
        pace.open(4096, Duration::from_secs(1));
        assert_eq!(pace.bytes(), 4096);
        pace.sample = Some((Instant::now() - Duration::from_secs(4), 0));
        pace.arrived(64 << 10);
        assert!((8 << 10..=32 << 10).contains(&pace.bytes()));
    }
}
