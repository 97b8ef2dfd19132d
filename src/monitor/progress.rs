//! What the data path publishes, and the flags that it reads back. No lock is on a call's path
//! until it parks.

use super::{
    machine::{Activity, Probe},
    notes::Status,
};
use crate::types::signature::Signature;
use allhands_transports::tcp::Gauge;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use std::{
    sync::atomic::{
        AtomicBool, AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
        fence,
    },
    time::Duration,
};

const HISTORY: u64 = 16;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Mode {
    #[default]
    Idle,
    /// In a collective call.
    Call,
    /// Sending or receiving a tagged message.
    Message,
    /// Agreeing on the next group, which has a deadline of its own.
    Regrouping,
}

/// The group's owner is the only writer of the first four fields.
#[derive(Debug)]
pub(crate) struct Progress {
    /// The serial number, above two bits of mode.
    activity: AtomicU64,
    entered: AtomicU64,
    timeout_ms: AtomicU64,
    /// Call k is at k % HISTORY, and is complete before `entered` passes k.
    history: [[AtomicU64; 4]; HISTORY as usize],
    pub(super) failed: AtomicBool,
    pub(super) departed: Box<[AtomicBool]>,
    /// The activity that last parked, and for whom.
    awaited: Mutex<(u64, Vec<usize>)>,
    pub gauges: Mutex<Vec<(usize, Gauge)>>,
}

impl Progress {
    pub(super) fn new(size: usize) -> Self {
        let (activity, entered, timeout_ms, history, failed, gauges) = Default::default();
        let departed = (0..size).map(|_| AtomicBool::new(false)).collect();
        let awaited = Mutex::new((0, Vec::with_capacity(size)));
        Self { activity, entered, timeout_ms, history, failed, departed, awaited, gauges }
    }

    #[inline]
    pub fn enter(&self, serial: u64, call: Signature, timeout_ms: u64) {
        // A reader that sees any of these words also sees the count of the call before.
        fence(Release);
        for (word, value) in self.history[(call.number() % HISTORY) as usize].iter().zip(call.0) {
            word.store(value, Relaxed);
        }
        self.entered.store(call.number() + 1, Release);
        self.begin(serial, Mode::Call, timeout_ms);
    }

    #[inline]
    pub fn begin(&self, serial: u64, mode: Mode, timeout_ms: u64) {
        self.timeout_ms.store(timeout_ms, Relaxed);
        self.activity.store(serial << 2 | mode as u64, Release);
    }

    #[inline]
    pub fn end(&self) {
        self.activity.store(Mode::Idle as u64, Release);
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.activity.load(Relaxed) == Mode::Idle as u64
    }

    /// The list of whom the current call is about to park for, for the owner to update.
    pub fn awaited(&self) -> MappedMutexGuard<'_, Vec<usize>> {
        MutexGuard::map(self.awaited.lock(), |(activity, ranks)| {
            *activity = self.activity.load(Relaxed);
            ranks
        })
    }

    /// Whether there is a verdict.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failed.load(Acquire)
    }

    /// Whether `rank` has exited or left. If so, all that it wrote to shared memory is visible.
    pub fn has_departed(&self, rank: usize) -> bool {
        self.departed[rank].load(Acquire)
    }
}

impl Probe for Progress {
    fn activity(&self) -> Activity {
        // The count is read first: a late count with an early mode would place the rank in a call
        // that it has left.
        let entered = self.entered.load(Acquire);
        let word = self.activity.load(Acquire);
        // To the detector, a rank that is regrouping is in no call.
        let mode = [Mode::Idle, Mode::Call, Mode::Message, Mode::Idle][word as usize & 3];
        Activity {
            serial: word >> 2,
            mode,
            entered,
            parked: self.awaited.lock().0 == word,
            timeout: Duration::from_millis(self.timeout_ms.load(Relaxed)),
        }
    }

    fn calls(&self) -> Vec<Signature> {
        let entered = self.entered.load(Acquire);
        let read = |number| {
            (
                number,
                self.history[(number % HISTORY) as usize].each_ref().map(|word| word.load(Relaxed)),
            )
        };
        let calls: Vec<_> = (entered.saturating_sub(HISTORY)..entered).map(read).collect();
        fence(Acquire);
        // The owner may have overwritten the oldest meanwhile, and may be writing one more.
        let oldest = (self.entered.load(Relaxed) + 1).saturating_sub(HISTORY);
        calls
            .into_iter()
            .filter(|&(number, _)| number >= oldest)
            .map(|(_, words)| Signature(words))
            .collect()
    }

    fn status(&self) -> Status {
        let backlog = self
            .gauges
            .lock()
            .iter()
            .filter(|(_, gauge)| gauge.has_backlog())
            .map(|&(peer, _)| peer)
            .collect();
        let (activity, mut awaited) = self.awaited.lock().clone();
        if activity != self.activity.load(Acquire) {
            awaited.clear();
        }
        Status {
            mode: self.activity().mode,
            calls: self.calls(),
            awaited,
            backlog,
            quiet: Vec::new(),
        }
    }
}
