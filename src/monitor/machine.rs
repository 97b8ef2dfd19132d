//! One rank's whole control logic, as a state machine with no I/O and no clock.

use super::{
    Mode, Time,
    agreement::{Agreement, Attempt},
    detector::{self, Detector},
    gossip::{Action, Gossip},
    notes::{Body, Departure, Message, Plan, Status, Verdict},
};
use crate::{Error, ErrorKind, Result, types::signature::Signature};
use std::time::Duration;

/// The longest sleep between looks at the data path.
const TICK: Duration = Duration::from_millis(250);

/// What the application's side of the rank is doing.
#[derive(Debug, Clone, Copy)]
pub(super) struct Activity {
    /// Differs from one call or message to the next.
    pub serial: u64,
    pub mode: Mode,
    /// How many collective calls it has entered, counting the one that connects.
    pub entered: u64,
    /// Whether it has parked, and so said whom it waits for.
    pub parked: bool,
    pub timeout: Duration,
}

/// The machine's view of the data path.
pub(super) trait Probe {
    fn activity(&self) -> Activity;
    /// The last few collective calls, oldest first.
    fn calls(&self) -> Vec<Signature>;
    fn status(&self) -> Status;
}

/// What the application's side can report.
#[derive(Debug)]
pub(crate) enum Evidence {
    /// The link to this rank broke, or the rank has gone and is still needed.
    Lost(usize),
    /// This rank sent a message of another call.
    Disagrees(usize, Signature),
    /// This rank is in the same call, but its earlier ones were not all the same as ours.
    Diverged(usize),
    /// These ranks are at fault, with nothing more to find out.
    Proof(ErrorKind, Vec<usize>, String),
}

#[derive(Debug)]
pub(super) struct Machine {
    pub gossip: Gossip,
    detector: Detector,
    agreement: Agreement,
    /// The machine's own time. It stands still while the process does, so that a rank which was
    /// stopped or starved does not take its own absence for the others' silence.
    now: Time,
    last_seen: Time,
}

impl Machine {
    pub fn new(me: usize, size: usize, liveness: Duration) -> Self {
        let (detector, agreement, now, last_seen) = Default::default();
        Self { gossip: Gossip::new(me, size, liveness), detector, agreement, now, last_seen }
    }

    fn tick(&self) -> Duration {
        (self.gossip.liveness / 8).clamp(Duration::from_millis(5), TICK)
    }

    /// Call before each input.
    pub fn advance(&mut self, clock: Time) {
        let gap = clock.saturating_sub(std::mem::replace(&mut self.last_seen, clock));
        self.now += gap.min(2 * self.tick());
        if gap > self.gossip.liveness / 2 {
            // The heartbeats that are read next may be stale.
            self.gossip.doubt(self.now + 2 * self.tick());
        }
    }

    pub fn linked(&mut self, peer: usize) {
        self.gossip.linked(peer, self.now);
    }

    pub fn receive(&mut self, from: usize, message: Message) {
        self.gossip.receive(from, message, self.now);
    }

    pub fn report(&mut self, evidence: Evidence) {
        match evidence {
            Evidence::Lost(peer) => self.detector.lose(peer, self.now),
            Evidence::Disagrees(peer, call) => detector::claim(&mut self.gossip, peer, call),
            Evidence::Diverged(peer) => self.detector.diverge(peer),
            Evidence::Proof(kind, ranks, deed) => self.declare(Verdict::new(kind, ranks, deed)),
        }
    }

    pub fn declare(&mut self, verdict: Verdict) {
        detector::declare(&mut self.gossip, verdict);
    }

    /// Keeps a related group's verdict, to be given if a rank of this one then goes missing.
    pub fn relate(&mut self, verdict: Verdict) {
        self.gossip.post(0, 0, Body::Related(verdict));
    }

    pub fn leave(&mut self, calls: Vec<Signature>, reason: Option<String>) {
        self.gossip.post(self.gossip.me, 0, Body::Gone(Departure::Left { calls, reason }));
    }

    /// Starts an attempt to regroup, or gives it up.
    pub fn regroup(&mut self, attempt: Option<Attempt>) {
        self.agreement.begin(attempt, self.now);
    }

    /// Call after each input. Returns how long until the next call, if no input comes first.
    pub fn poll(&mut self, probe: &dyn Probe) -> Duration {
        let next_dial = self.gossip.poll(self.now);
        // Once the next group is decided, this one's links close without any fault.
        let busy =
            self.decision().is_none() && self.detector.poll(&mut self.gossip, probe, self.now);
        self.agreement.poll(&mut self.gossip, self.now);
        if self.is_evicted() && self.verdict().is_none() {
            self.declare(Verdict::new(
                ErrorKind::Evicted,
                vec![self.gossip.me],
                "was given up by the others",
            ));
        }
        let sleep = if busy { detector::WAITING.min(self.tick()) } else { self.tick() };
        next_dial.map_or(sleep, |at| sleep.min(at - self.now))
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.gossip.actions)
    }

    pub fn verdict(&self) -> Option<&Verdict> {
        detector::verdict(&self.gossip)
    }

    pub fn decision(&self) -> Option<&Plan> {
        super::agreement::decision(&self.gossip)
    }

    fn is_evicted(&self) -> bool {
        let me = self.gossip.me;
        self.gossip.is_given_up(me) || self.decision().is_some_and(|plan| !plan.kept.contains(&me))
    }

    /// How the attempt to regroup ended, if it has.
    pub fn outcome(&self) -> Option<Result<Plan>> {
        if self.is_evicted() {
            let text =
                format!("the other ranks gave up rank {} and go on without it", self.gossip.me);
            return Some(Err(Error::new(ErrorKind::Evicted, text).blaming(vec![self.gossip.me])));
        }
        self.decision().cloned().map(Ok).or_else(|| self.agreement.failure().map(Err))
    }
}

/// Feeds a machine whatever messages the bytes spell, which must not make it panic.
pub fn fuzz(mut bytes: &[u8]) {
    let progress = super::progress::Progress::new(5);
    progress.enter(1, Signature([0; 4]), 1000);
    let (mut machine, mut clock) = (Machine::new(1, 5, Duration::from_secs(1)), Time::ZERO);
    machine.regroup(Some(Attempt {
        window: Duration::from_secs(2),
        min_size: 1,
        newcomers: Vec::new(),
    }));
    while let Ok(((step, message), rest)) = postcard::take_from_bytes::<(u8, Message)>(bytes) {
        bytes = rest;
        clock += Duration::from_millis(step.into());
        machine.advance(clock);
        let from = [0, 2, 3, 4][usize::from(step % 4)];
        machine.linked(from);
        machine.receive(from, message);
        machine.poll(&progress);
        machine.take_actions();
    }
}
