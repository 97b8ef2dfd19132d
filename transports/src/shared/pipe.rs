//! A byte stream between two members.
//!
//! A ring has a queue of cache lines, each a stamp, a length and room for a short write, so that a
//! small message costs one transfer between cores. A longer write goes into the ring's payload, and
//! its line only announces it.
#![allow(unsafe_code)]

use super::{
    adaptive_copy::AdaptiveCopy,
    segment::{APART, Mapping},
};
use crate::link::{join, spread};
use std::{
    io::{self, ErrorKind::InvalidData},
    sync::{
        Arc,
        atomic::Ordering::{Acquire, Release},
    },
};

const LINE: usize = 64;
const LINES: u64 = 128;
/// How many lines ahead the writer asks for the next.
const AHEAD: u64 = 4;
const INLINE: usize = LINE - 8;
/// The reader's position, then the lines.
pub(super) const CONTROL: usize = APART + LINES as usize * LINE;
/// The reader can start on a piece of this size while the writer copies the next.
const PIECE: usize = 32 << 10;

/// How far one end has got, in lines and in payload bytes.
#[derive(Debug, Default, Clone, Copy)]
struct Position {
    lines: u64,
    bytes: u64,
}

impl Position {
    fn line(self, ring: usize) -> usize {
        ring + APART + (self.lines % LINES) as usize * LINE
    }

    /// Differs from the stamp that the same line had a lap ago, and from fresh memory.
    fn stamp(self) -> u32 {
        (self.lines + 1) as u32
    }

    /// Where a write of `length` bytes at this position keeps them.
    fn contents(self, ring: usize, capacity: usize, length: usize) -> usize {
        if length <= INLINE { self.line(ring) + 8 } else { ring + CONTROL + self.within(capacity) }
    }

    fn within(self, capacity: usize) -> usize {
        self.bytes as usize & (capacity - 1)
    }

    fn advance(&mut self, length: usize) {
        self.lines += 1;
        if length > INLINE {
            self.bytes += length.next_multiple_of(LINE) as u64;
        }
    }
}

/// This member's end of the two rings that it shares with one peer.
///
/// What lies between the reader's published position and the last stamped line belongs to the
/// reader, and the rest to the writer.
#[derive(Debug)]
pub struct Pipe {
    mapping: Arc<Mapping>,
    peer: usize,
    outgoing: usize,
    incoming: usize,
    written: Position,
    /// The peer's position when last seen. It is read again only when the ring looks full.
    freed: Position,
    read: Position,
    /// The bytes already taken from the write at `read`.
    taken: usize,
    copier: AdaptiveCopy,
}

impl Pipe {
    pub(super) fn new(mapping: Arc<Mapping>, peer: usize) -> Self {
        let outgoing = mapping.geometry.ring(mapping.me, peer);
        let incoming = mapping.geometry.ring(peer, mapping.me);
        let start = Position::default();
        Self {
            mapping,
            peer,
            outgoing,
            incoming,
            written: start,
            freed: start,
            read: start,
            taken: 0,
            copier: AdaptiveCopy::default(),
        }
    }

    /// How much of `wanted` the next write can hold.
    #[inline]
    fn room(&self, wanted: usize) -> usize {
        let capacity = self.mapping.geometry.ring;
        if self.written.lines - self.freed.lines == LINES {
            0
        } else if wanted <= INLINE {
            wanted
        } else {
            let free = capacity - (self.written.bytes - self.freed.bytes) as usize;
            wanted.min(free).min(capacity - self.written.within(capacity))
        }
    }

    /// Looks at how far the reader has got.
    fn refresh(&mut self) -> io::Result<()> {
        let [lines, bytes] = self.mapping.words(self.outgoing).each_ref().map(|w| w.load(Acquire));
        let bytes_fit = (self.freed.bytes..=self.written.bytes).contains(&bytes);
        if !bytes_fit || !(self.freed.lines..=self.written.lines).contains(&lines) {
            return Err(InvalidData.into());
        }
        self.freed = Position { lines, bytes };
        Ok(())
    }

    #[inline]
    pub(crate) fn send(&mut self, head: &[u8], body: &[u8]) -> io::Result<usize> {
        let wanted = (head.len() + body.len()).min(PIECE);
        if self.room(wanted) < wanted {
            self.refresh()?;
        }
        let length = self.room(wanted);
        if length > 0 {
            self.write(head, body, length);
        }
        Ok(length)
    }

    /// Asks the peer to wake this member when it next writes or reads. Look once more before parking.
    pub fn ask_to_be_woken(&self) {
        self.mapping.ask_to_be_woken(Some(Some(self.peer)));
    }

    pub(crate) fn is_writable(&mut self) -> bool {
        self.refresh().is_err() || self.room(PIECE) > 0
    }

    /// Sends all of `head` and `body` in one cache line, or else nothing.
    #[inline(always)]
    pub fn send_line(&mut self, head: &[u8], body: &[u8]) -> bool {
        let length = head.len() + body.len();
        let fits = (1..=INLINE).contains(&length)
            && (self.room(length) > 0 || self.refresh().is_ok() && self.room(length) > 0);
        if fits {
            self.write(head, body, length);
        }
        fits
    }

    /// `length` must be within `room`.
    #[inline(always)]
    fn write(&mut self, head: &[u8], body: &[u8], length: usize) {
        let at = self.written.contents(self.outgoing, self.mapping.geometry.ring, length);
        // SAFETY: `room` keeps to what the reader has freed, and it reads none of that before the
        // stamp below.
        let bytes = unsafe { self.mapping.bytes_mut(at, length) };
        join(bytes, head, body, |to, from| self.copier.fill(to, from));
        let [word] = self.mapping.words(self.written.line(self.outgoing));
        word.store(u64::from(self.written.stamp()) << 32 | length as u64, Release);
        self.written.advance(length);
        // The fence in `wake` waits for the line, which is quick only if it is here already.
        let ahead = Position { lines: self.written.lines + AHEAD, ..self.written };
        if ahead.lines - self.freed.lines < LINES {
            self.mapping.prefetch_to_write(ahead.line(self.outgoing));
        }
        self.mapping.wake([self.peer].into_iter());
    }

    /// The length of the next write, if it has come.
    #[inline(always)]
    fn announced(&self) -> Option<usize> {
        let [word] = self.mapping.words(self.read.line(self.incoming));
        let word = word.load(Acquire);
        ((word >> 32) as u32 == self.read.stamp()).then_some(word as u32 as usize)
    }

    #[inline]
    pub(crate) fn recv(
        &mut self,
        head: &mut [u8],
        body: &mut [u8],
        fill: impl FnOnce(&mut [u8], &[u8]),
    ) -> io::Result<usize> {
        let capacity = self.mapping.geometry.ring;
        let Some(length) = self.announced() else { return Ok(0) };
        if length <= self.taken || length > capacity - self.read.within(capacity) {
            return Err(InvalidData.into());
        }
        let at = self.read.contents(self.incoming, capacity, length);
        // SAFETY: the write is stamped, and the writer leaves it alone until it is freed below.
        let bytes = unsafe { self.mapping.bytes(at, length) };
        let moved = spread(&bytes[self.taken..], head, body, fill);
        self.taken += moved;
        if self.taken == length {
            self.free(length);
        }
        Ok(moved)
    }

    /// Fills `body`, if the next write is one cache line with exactly `head` and such a body.
    #[inline(always)]
    pub fn recv_line(&mut self, head: &[u8], body: &mut [u8]) -> bool {
        let length = head.len() + body.len();
        if length > INLINE || self.taken > 0 || self.announced() != Some(length) {
            return false;
        }
        // SAFETY: as in `recv`.
        let line = unsafe { self.mapping.bytes(self.read.line(self.incoming) + 8, length) };
        let Some(payload) = line.strip_prefix(head) else { return false };
        body.copy_from_slice(payload);
        self.free(length);
        true
    }

    #[inline(always)]
    fn free(&mut self, length: usize) {
        self.taken = 0;
        self.read.advance(length);
        // Freeing costs a fence, so short writes are freed a quarter of the queue at a time.
        if length > INLINE || self.read.lines.is_multiple_of(LINES / 4) {
            let [lines, bytes] = self.mapping.words(self.incoming);
            lines.store(self.read.lines, Release);
            bytes.store(self.read.bytes, Release);
            self.mapping.wake([self.peer].into_iter());
        }
    }

    #[cfg(test)]
    pub(super) fn scribble(&self, random: &mut fastrand::Rng) {
        let [line] = self.mapping.words(self.read.line(self.incoming));
        line.store(
            u64::from(self.read.stamp()) << 32 | u64::from(random.u32(..) >> random.u32(..32)),
            Release,
        );
        for word in self.mapping.words::<2>(self.outgoing) {
            word.store(random.u64(..) >> random.u32(..64), Release);
        }
    }
}
