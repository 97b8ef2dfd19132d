//! What a group's data path publishes for the monitor. No lock is on a call's path until it parks.

use super::group::{Activity, Limit};
use crate::{
    stragglers::Waits,
    types::{Label, signature::Signature},
};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use std::{
    collections::BTreeMap,
    sync::atomic::{
        AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
        fence,
    },
    time::Instant,
};

const HISTORY: u64 = 16;
const IDLE: u64 = 0;
/// The owner holds the group for something other than a collective call.
const BUSY: u64 = u64::MAX;
/// Set in the serial numbers of messages.
const MESSAGE: u64 = 1 << 63;

/// What a call that has parked waits for.
#[derive(Debug, Clone, Default)]
pub(crate) struct Parked {
    pub label: Option<Label>,
    /// In the group's numbering.
    pub awaited: Vec<usize>,
    /// When it first parked, and when last.
    pub times: Option<[Instant; 2]>,
}

/// A send or receive that somebody waits for.
#[derive(Debug, Clone)]
pub(crate) struct MessageWait {
    pub operation: &'static str,
    pub tag: Option<u32>,
    /// The one rank that it receives from.
    pub sender: Option<usize>,
    /// Whether any rank could end it, in which case it holds up nobody in particular.
    pub is_open: bool,
    pub limit: Limit,
    pub parked: Parked,
}

/// The group's owner is the only writer of the atomics.
#[derive(Debug, Default)]
pub(crate) struct Activities {
    /// One more than the number of the collective call in progress.
    current: AtomicU64,
    entered: AtomicU64,
    limit: AtomicU64,
    /// The bytes of the owner's calls, and how many of those were messages.
    bytes: AtomicU64,
    held: AtomicU64,
    /// Call k is at k % HISTORY, and is complete before `entered` passes k.
    history: [[AtomicU64; 4]; HISTORY as usize],
    /// With the value of `current` that it belongs to.
    parked: Mutex<(u64, Parked)>,
    messages: Mutex<BTreeMap<u64, MessageWait>>,
    /// The messages of mailboxes, which have many writers, and their bytes.
    mailed: [AtomicU64; 2],
    pub waits: Waits,
}

impl Activities {
    pub(super) fn new(waits: Waits) -> Self {
        Self { waits, ..Self::default() }
    }

    /// Counts the bytes of one of the owner's calls.
    #[inline]
    pub fn count(&self, bytes: usize) {
        self.bytes.store(self.bytes.load(Relaxed).wrapping_add(bytes as u64), Relaxed);
    }

    /// Counts a message of a mailbox, from any thread.
    pub fn count_mail(&self, bytes: usize) {
        self.mailed[0].fetch_add(1, Relaxed);
        self.mailed[1].fetch_add(bytes as u64, Relaxed);
    }

    pub(super) fn entered(&self) -> u64 {
        self.entered.load(Relaxed)
    }

    /// The calls and messages so far, and their bytes.
    pub(super) fn totals(&self) -> (u64, u64) {
        let [mail, bytes] = self.mailed.each_ref().map(|count| count.load(Relaxed));
        let calls = self.entered().saturating_sub(1) + self.held.load(Relaxed);
        (calls + mail, self.bytes.load(Relaxed).wrapping_add(bytes))
    }

    #[inline]
    pub fn enter(&self, call: Signature, limit: Limit) {
        // A reader that sees any of these words also sees the count of the call before.
        fence(Release);
        for (word, value) in self.history[(call.number() % HISTORY) as usize].iter().zip(call.0) {
            word.store(value, Relaxed);
        }
        self.limit.store(limit.0, Relaxed);
        self.entered.store(call.number() + 1, Release);
        self.current.store(call.number() + 1, Release);
    }

    /// Marks the group as in use, with no collective call to time.
    #[inline]
    pub fn hold(&self) {
        self.held.store(self.held.load(Relaxed) + 1, Relaxed);
        self.current.store(BUSY, Release);
    }

    #[inline]
    pub fn end(&self) {
        self.current.store(IDLE, Release);
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.current.load(Relaxed) == IDLE
    }

    pub fn limit(&self) -> Limit {
        Limit(self.limit.load(Relaxed))
    }

    /// What the current collective call is about to park for, for the owner to update.
    pub fn parked(&self) -> MappedMutexGuard<'_, Parked> {
        MutexGuard::map(self.parked.lock(), |(call, parked)| {
            *call = self.current.load(Relaxed);
            parked
        })
    }

    /// Shows, or stops showing, the wait for the message with this `id`.
    pub fn set_message(&self, id: u64, wait: Option<MessageWait>) {
        match wait {
            Some(wait) => drop(self.messages.lock().insert(id | MESSAGE, wait)),
            None => {
                let ended = self.messages.lock().remove(&(id | MESSAGE));
                let Some(MessageWait { sender, parked, is_open: false, .. }) = ended else {
                    return;
                };
                let waited = parked.times.map(|[first, _]| first.elapsed());
                self.waits.add_message(sender, waited.unwrap_or_default());
            }
        }
    }

    pub(super) fn list(&self) -> Vec<Activity> {
        let serial = self.current.load(Acquire);
        let call = (serial != IDLE && serial != BUSY).then(|| Activity {
            serial,
            number: Some(serial - 1),
            parked: self.parked.lock().0 == serial,
            limit: self.limit(),
        });
        // The limit may belong to a later call.
        let call = call.filter(|_| self.current.load(Acquire) == serial);
        let messages = self.messages.lock();
        let message = |(&serial, wait): (&u64, &MessageWait)| Activity {
            serial,
            number: None,
            parked: true,
            limit: wait.limit,
        };
        call.into_iter().chain(messages.iter().map(message)).collect()
    }

    pub(super) fn message(&self, serial: u64) -> Option<MessageWait> {
        self.messages.lock().get(&serial).cloned()
    }

    pub(super) fn parked_in(&self, serial: u64) -> Parked {
        let call = Some(self.parked.lock().clone()).filter(|(call, _)| *call == serial);
        let message = || self.message(serial).map(|wait| wait.parked);
        call.map(|(_, parked)| parked).or_else(message).unwrap_or_default()
    }

    /// The last few collective calls, oldest first.
    pub(super) fn calls(&self) -> Vec<Signature> {
        let entered = self.entered.load(Acquire);
        let read = |number| {
            let words = self.history[(number % HISTORY) as usize].each_ref();
            (number, Signature(words.map(|word| word.load(Relaxed))))
        };
        let calls: Vec<_> = (entered.saturating_sub(HISTORY)..entered).map(read).collect();
        fence(Acquire);
        // The owner may have overwritten the oldest meanwhile, and may be writing one more.
        let oldest = (self.entered.load(Relaxed) + 1).saturating_sub(HISTORY);
        calls.into_iter().filter(|&(number, _)| number >= oldest).map(|(_, call)| call).collect()
    }
}
