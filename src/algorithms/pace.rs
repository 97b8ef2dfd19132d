//! How many bytes may be on their way to or from a host, so that they overflow no queue.

use super::{Flow, Steps};
use std::time::{Duration, Instant};

/// The least time over which the rate of arrivals is taken.
const SAMPLE: Duration = Duration::from_millis(1);

/// Two would do for one flow. Several that are each paced at their share of the link take longer.
const ROUND_TRIPS: u32 = 4;

#[derive(Default)]
pub(super) struct Pace {
    least: usize,
    /// What arrives in [`ROUND_TRIPS`]. If the pace is what limits the arrivals, this grows until
    /// the path is.
    pub capacity: usize,
    round_trip: Duration,
    /// When the current sample began, and the bytes since.
    sample: Option<(Instant, usize)>,
}

impl Pace {
    /// Begins a call, and keeps what earlier ones have shown of the path.
    pub fn open(&mut self, least: usize, round_trip: Duration) {
        (self.least, self.round_trip, self.sample) = (least, round_trip, None);
    }

    pub fn bytes(&self) -> usize {
        self.least.max(self.capacity)
    }

    /// How many times its least it has become, rounded up.
    pub fn growth(&self) -> usize {
        self.bytes().div_ceil(self.least)
    }

    /// Counts `bytes` that were awaited, now that they have come.
    pub fn arrived(&mut self, bytes: usize) {
        if bytes == 0 || self.round_trip.is_zero() {
            return;
        }
        let (now, loop_time) = (Instant::now(), ROUND_TRIPS * self.round_trip);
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

/// Keeps the pieces that a call swaps with one peer after another to a [`Pace`].
pub(super) struct Turns {
    pace: Pace,
    /// The ticket of the oldest piece on its way.
    oldest: usize,
}

impl Turns {
    pub fn new(steps: &Steps<'_>) -> Self {
        Self { pace: Pace::default(), oldest: steps.ticket + 1 }
    }

    /// Waits until another `piece` may be on its way. The transfers that are queued next are its own.
    pub async fn begin(
        &mut self,
        steps: &mut Steps<'_>,
        peer: usize,
        (piece, least): (usize, usize),
    ) -> Flow {
        let topology = steps.topology;
        let is_far = topology.multi_host && topology.positions[peer].0 != topology.home();
        // Until a link has been made, it has no round trip.
        if self.pace.round_trip.is_zero() {
            self.pace.open(least, if is_far { steps.round_trip(peer) } else { Duration::ZERO });
        }
        steps.ticket += 1;
        while (steps.ticket + 1 - self.oldest) * piece > self.pace.bytes() {
            steps.wait(self.oldest).await?;
            self.pace.arrived(if is_far { piece } else { 0 });
            self.oldest += 1;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_rises_to_what_arrives_in_a_few_round_trips_and_no_further() {
        let mut pace = Pace::default();
        pace.open(4096, Duration::from_secs(1));
        assert_eq!(pace.bytes(), 4096);
        pace.sample = Some((Instant::now() - Duration::from_secs(8), 0));
        pace.arrived(64 << 10);
        assert!((8 << 10..=32 << 10).contains(&pace.bytes()));
    }
}
