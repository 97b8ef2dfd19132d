//! Rounds in which every member posts once and reads what all the others posted.
#![allow(unsafe_code)]

use super::{
    arrivals,
    segment::{APART, Mapping},
};
use std::sync::{
    Arc,
    atomic::{
        AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

/// A slot opens with the round's number and the call's head. A short payload follows in the same
/// cache line. Then come two areas: one for longer posts, and one for parts or loans.
const INLINE_AT: usize = 40;
const LINE: usize = 64;
const WHOLE_AT: usize = LINE;
const PARTS_AT: usize = WHOLE_AT + ShmSlots::CAPACITY;
/// Among many members each part is a small share of this. Pages that no part reaches cost nothing.
const PARTS: usize = 1 << 20;
/// The nodes of the tree of [`arrivals`] that start with this member.
const NODES_AT: usize = PARTS_AT + PARTS;
/// The odd size keeps the members' slots out of each other's cache sets.
pub(super) const SLOT: usize = ShmSlots::CAPACITY + PARTS + 4096 + 256;

/// One member's side of a host's slots.
///
/// Each member has two slots, for odd and even rounds. It drafts round r + 1 only after it has seen
/// everyone's round r, and nobody posts r before it has finished reading r - 1, whose slot the
/// draft reuses. The borrows of [`open`](Self::open) enforce the second half.
///
/// So a draft may use any member's slot of that parity. Members trade places every other time, and
/// each writes where it last read. Those lines are in its cache already, which halves the traffic
/// between caches. Who may write a byte depends on the round alone, and never on the kind or length
/// of a draft. So drafts do not overlap even when members are in different calls.
///
/// Two members can instead [`lend`](Self::lend) their posts, and answer each other in place.
#[derive(Debug)]
pub struct ShmSlots {
    mapping: Arc<Mapping>,
    others: Box<[usize]>,
    present: Box<[usize]>,
    /// This member's place in `present`.
    me: usize,
    /// The last round that this member posted.
    round: u64,
    /// How many of `others` are known to have posted it.
    seen: usize,
    /// Whether this member learns of the round's end from the tree of [`arrivals`].
    heeds_tree: bool,
    /// How far apart the parts of a slot lie.
    stride: usize,
}

impl ShmSlots {
    /// The most bytes in one post or loan.
    pub const CAPACITY: usize = 512 << 10;

    /// The most bytes in one part, among so many `members`.
    pub fn part_capacity(members: usize) -> usize {
        // An odd number of lines keeps the parts out of each other's cache sets.
        let lines = PARTS / LINE / members;
        lines.saturating_sub(1 - lines % 2) * LINE
    }

    pub(super) fn new(mapping: Arc<Mapping>, present: &[usize]) -> Self {
        let others: Box<[usize]> = present.iter().copied().filter(|&m| m != mapping.me).collect();
        let me = present.iter().take_while(|&&member| member != mapping.me).count();
        let (seen, stride) = (others.len(), Self::part_capacity(present.len()));
        let present = present.into();
        Self { seen, others, present, me, mapping, round: 0, heeds_tree: false, stride }
    }

    /// The next post, `length` bytes to fill in, and the posts of the round that has just ended.
    ///
    /// # Panics
    /// If that round is not complete, or `length` is over the capacity.
    #[inline]
    pub fn open(&mut self, length: usize) -> (&mut [u8], Posts<'_>) {
        self.open_at(self.payload(self.mapping.me, self.round + 1, length), length)
    }

    /// The posts of the round that has just ended.
    ///
    /// # Panics
    /// If that round is not complete.
    #[inline]
    pub fn posts(&self) -> Posts<'_> {
        assert!(self.seen == self.others.len());
        Posts(self)
    }

    /// Like [`open`](Self::open), for a post that has a part for each of three or more members.
    /// It gives the part for `reader`. The poster's own part is for all to read.
    #[inline]
    pub fn open_part(&mut self, reader: usize, length: usize) -> (&mut [u8], Posts<'_>) {
        self.open_at(self.part(self.me, reader, self.round + 1, length), length)
    }

    /// Like [`open`](Self::open), for a post that the one other member will [`borrow`](Self::borrow).
    /// It holds that member's answer to the post before last, if that was lent.
    #[inline]
    pub fn lend(&mut self, length: usize) -> &mut [u8] {
        self.open_at(self.loan(self.mapping.me, self.round + 1, length), length).0
    }

    /// What the other member lent in the round that has just ended, to be overwritten with an answer.
    #[inline]
    pub fn borrow(&mut self, length: usize) -> &mut [u8] {
        assert!(self.seen == 1);
        let at = self.loan(self.others[0], self.round, length);
        // SAFETY: the lender has posted, and leaves this loan alone until our next `post`, which
        // needs this borrow to have ended. Two members have no parts, so `Posts` cannot reach it.
        unsafe { self.mapping.bytes_mut(at, length) }
    }

    #[inline]
    fn open_at(&mut self, at: usize, length: usize) -> (&mut [u8], Posts<'_>) {
        assert!(self.seen == self.others.len());
        // SAFETY: everyone has posted the current round, so nobody still reads the one before it,
        // and nobody reads the next before `post`, which needs this borrow to have ended. In one
        // round `payload`, `part` and `loan` give no byte to two writers.
        (unsafe { self.mapping.bytes_mut(at, length) }, Posts(self))
    }

    #[inline]
    fn payload(&self, member: usize, round: u64, length: usize) -> usize {
        assert!(length <= Self::CAPACITY);
        if length <= LINE - INLINE_AT {
            return self.mapping.geometry.slot(member, round) + INLINE_AT;
        }
        let member = match *self.present {
            [first, second] if trades(round) => first + second - member,
            _ => member,
        };
        self.mapping.geometry.slot(member, round) + WHOLE_AT
    }

    #[inline]
    fn part(&self, writer: usize, reader: usize, round: u64, length: usize) -> usize {
        let members = self.present.len();
        assert!(members > 2 && writer.max(reader) < members && length <= self.stride);
        let (slot, place) = match trades(round) {
            false => (writer, reader),
            true if writer == reader => ((writer + 1) % members, (writer + 1) % members),
            true => (reader, writer),
        };
        self.mapping.geometry.slot(self.present[slot], round) + PARTS_AT + place * self.stride
    }

    #[inline]
    fn loan(&self, lender: usize, round: u64, length: usize) -> usize {
        assert!(self.present.len() == 2 && length <= Self::CAPACITY);
        self.mapping.geometry.slot(lender, round) + PARTS_AT
    }

    /// Publishes the draft, which starts a round. All its posts must have the same `head`.
    #[inline]
    pub fn post(&mut self, head: &[u64; 4]) {
        assert!(self.seen == self.others.len());
        self.round += 1;
        self.seen = 0;
        let [stamp, words @ ..] = self.header(self.mapping.me);
        for (word, &value) in words.iter().zip(head) {
            word.store(value, Relaxed);
        }
        stamp.store(self.round, Release);
        if self.present.len() > arrivals::FEW {
            self.arrive(head);
        }
        self.mapping.wake(self.others.iter().copied());
    }

    #[inline(never)]
    fn arrive(&mut self, head: &[u64; 4]) {
        let agrees = |place: usize| {
            let [_, words @ ..] = self.header(self.present[place]);
            words.each_ref().map(|word| word.load(Relaxed)) == *head
        };
        let node = |first, level| self.node(first, level);
        arrivals::arrive((self.me, self.present.len()), self.round, node, agrees);
        self.heeds_tree = true;
    }

    #[inline]
    fn node(&self, first: usize, level: usize) -> &AtomicU64 {
        let slot = self.mapping.geometry.slot(self.present[first], self.round);
        &self.mapping.words::<1>(slot + NODES_AT + level * APART)[0]
    }

    #[inline]
    fn header(&self, member: usize) -> &[AtomicU64; 5] {
        self.mapping.words(self.mapping.geometry.slot(member, self.round))
    }

    /// Whether the round is complete. An error gives a member whose head differs, and that head.
    #[inline(always)]
    pub fn complete(&mut self, head: &[u64; 4]) -> Result<bool, (usize, [u64; 4])> {
        if self.heeds_tree {
            match arrivals::outcome(self.node(0, 0), self.round) {
                None => return Ok(false),
                Some(true) => self.seen = self.others.len(),
                Some(false) => {}
            }
            self.heeds_tree = false;
        }
        while let Some(&member) = self.others.get(self.seen) {
            let [stamp, words @ ..] = self.header(member);
            if stamp.load(Acquire) != self.round {
                return Ok(false);
            }
            let theirs = words.each_ref().map(|word| word.load(Relaxed));
            if theirs.iter().zip(head).fold(0, |bits, (a, b)| bits | (a ^ b)) != 0 {
                return Err((self.place(member), theirs));
            }
            self.seen += 1;
        }
        Ok(true)
    }

    /// Asks the member that [`complete`](Self::complete) stopped at for a wake-up when it posts.
    pub fn announce(&mut self, waker: &super::ShmWaker) {
        self.heeds_tree = false;
        waker.announce(self.others.get(self.seen).copied());
    }

    /// Whether that member has still not posted.
    pub fn is_stuck(&self) -> bool {
        self.others
            .get(self.seen)
            .is_some_and(|&member| self.header(member)[0].load(Acquire) != self.round)
    }

    /// The members that have yet to post this round.
    pub fn missing(&self) -> impl Iterator<Item = usize> {
        let late = |&&member: &&usize| self.header(member)[0].load(Acquire) != self.round;
        self.others[self.seen..].iter().filter(late).map(|&member| self.place(member))
    }

    fn place(&self, member: usize) -> usize {
        self.present.iter().take_while(|&&other| other != member).count()
    }
}

#[inline]
fn trades(round: u64) -> bool {
    round & 2 != 0
}

/// The posts of a complete round.
#[derive(Debug, Clone, Copy)]
pub struct Posts<'a>(&'a ShmSlots);

impl<'a> Posts<'a> {
    /// What `member` posted, given the length that it drafted.
    #[inline]
    pub fn of(self, member: usize, length: usize) -> &'a [u8] {
        self.at(self.0.payload(self.0.present[member], self.0.round, length), length)
    }

    /// The part that `writer` drafted for `reader`.
    #[inline]
    pub fn part(self, writer: usize, reader: usize, length: usize) -> &'a [u8] {
        self.at(self.0.part(writer, reader, self.0.round, length), length)
    }

    #[inline]
    fn at(self, at: usize, length: usize) -> &'a [u8] {
        // SAFETY: a member reuses this slot only after our next `post`, which
        // needs this borrow to have ended.
        unsafe { self.0.mapping.bytes(at, length) }
    }
}
