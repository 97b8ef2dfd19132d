//! The transfers that are queued on one link.
//!
//! Both ends queue the same transfers in the same order, so the stream needs no framing. A call's
//! signature goes in front of its first bytes in each direction, even if there are none.
//!
//! On TCP the signature is padded to a cache line, and long pieces repeat it. A write often starts a
//! page in the kernel, so with a shorter head or none the kernel's copies from and to a `Vec` would
//! have the slow distance that `allhands_transports::copy` avoids.

use super::{Buffer, Fault, Flow};
use crate::types::signature::{Head, Signature};
use allhands_transports::{Link, tcp};
use bytemuck::{bytes_of, bytes_of_mut};
use std::{collections::VecDeque, ops::Range};

/// A head and its padding.
type Line = [[u64; 4]; 2];

/// The least piece that repeats the head.
const LONG: usize = 16 << 10;

pub(super) struct Transfer {
    pub buffer: Buffer,
    /// What has yet to move.
    pub range: Range<usize>,
    pub ticket: usize,
}

pub(super) struct Queue {
    /// Each with the bytes of head that have yet to move before it.
    pub transfers: VecDeque<(usize, Transfer)>,
    /// The number of the last call that used this direction.
    call: u64,
    /// The length of a head on this link.
    head: usize,
}

impl Queue {
    fn new(link: &Link) -> Self {
        let head = if link.is_shared() { size_of::<Head>() } else { size_of::<Line>() };
        Self { transfers: VecDeque::new(), call: u64::MAX, head }
    }

    #[inline]
    pub fn push(&mut self, call: u64, transfer: Transfer, is_piece: bool) {
        let repeats = is_piece && self.head == size_of::<Line>() && transfer.range.len() >= LONG;
        let headed = std::mem::replace(&mut self.call, call) != call || repeats;
        if !headed && transfer.range.is_empty() {
            return;
        }
        // How far a queue backs up depends on timing, so it grows well past what has been seen.
        if self.transfers.len() == self.transfers.capacity() {
            self.transfers.reserve(32 + 3 * self.transfers.len());
        }
        self.transfers.push_back((if headed { self.head } else { 0 }, transfer));
    }

    /// What is left of the first transfer, once the call's signature has been seen to agree.
    pub fn promised(&self) -> usize {
        self.transfers
            .front()
            .filter(|(head, _)| *head == 0)
            .map_or(0, |(_, first)| first.range.len())
    }

    /// Runs `transfer` in place of the call's first one, unless others are queued ahead of it.
    #[inline(always)]
    fn bypass(&mut self, call: u64, transfer: impl FnOnce() -> bool) -> bool {
        let done = self.call != call && self.transfers.is_empty() && transfer();
        if done {
            self.call = call;
        }
        done
    }

    /// Books `moved` bytes to the signature and then to the first transfer.
    #[inline]
    fn advance(&mut self, moved: usize) {
        let (head, Transfer { range, .. }) = &mut self.transfers[0];
        range.start += moved.saturating_sub(*head);
        *head = head.saturating_sub(moved);
        if range.start == range.end && *head == 0 {
            self.transfers.pop_front();
        }
    }
}

pub(super) struct Lane {
    pub link: Link,
    pub sends: Queue,
    pub recvs: Queue,
    /// Whether it is on the engine's list of active lanes.
    pub listed: bool,
    theirs: Line,
}

/// The memory that transfers refer to.
pub(super) struct Memory<'a> {
    pub input: Option<&'a [u8]>,
    pub output: &'a mut [u8],
    pub scratch: &'a mut [u8],
    pub spills: bool,
}

impl Lane {
    pub fn new(link: Link) -> Self {
        Self {
            sends: Queue::new(&link),
            recvs: Queue::new(&link),
            link,
            listed: false,
            theirs: Line::default(),
        }
    }

    /// Sends a call's first message without queueing it, if one line of shared memory takes it.
    #[inline(always)]
    pub fn send_line(&mut self, call: u64, mine: &Head, body: &[u8]) -> bool {
        let Link::Shared(pipe) = &mut self.link else { return false };
        self.sends.bypass(call, || pipe.send_line(bytes_of(&mine.0), body))
    }

    /// Receives such a message, if it has come and agrees.
    #[inline(always)]
    pub fn recv_line(&mut self, call: u64, mine: &Head, body: &mut [u8]) -> bool {
        let Link::Shared(pipe) = &mut self.link else { return false };
        self.recvs.bypass(call, || pipe.recv_line(bytes_of(&mine.0), body))
    }

    /// Sends once, and returns the bytes moved.
    #[inline]
    pub fn send(
        &mut self,
        peer: usize,
        mine: &Head,
        memory: &Memory<'_>,
        cold: bool,
    ) -> Flow<usize> {
        let Some((left, Transfer { buffer, range, .. })) = self.sends.transfers.front() else {
            return Ok(0);
        };
        let source = match buffer {
            Buffer::Input => memory.input.unwrap_or(memory.output),
            Buffer::Output => memory.output,
            Buffer::Scratch => memory.scratch,
        };
        let line = [mine.0, [0; 4]];
        let head = &bytes_of(&line)[self.sends.head - left..self.sends.head];
        let body = &source[range.clone()];
        let body = if cold && !self.link.is_shared() { tcp::warmed(body) } else { body };
        let moved = self.link.send(head, body).map_err(|error| Fault::link(peer, &error))?;
        self.sends.advance(moved);
        Ok(moved)
    }

    /// Receives once, and returns the bytes moved.
    #[inline]
    pub fn recv(
        &mut self,
        peer: usize,
        (signature, mine): (&Signature, &Head),
        memory: &mut Memory<'_>,
    ) -> Flow<usize> {
        let Some((left, Transfer { buffer, range, .. })) = self.recvs.transfers.front() else {
            return Ok(0);
        };
        let target =
            if *buffer == Buffer::Scratch { &mut *memory.scratch } else { &mut *memory.output };
        let head = &mut bytes_of_mut(&mut self.theirs)[self.recvs.head - left..self.recvs.head];
        let body = &mut target[range.clone()];
        let moved = if memory.spills {
            self.link.recv_past_caches(head, body)
        } else {
            self.link.recv(head, body)
        };
        let moved = moved.map_err(|error| Fault::link(peer, &error))?;
        if (1..=moved).contains(left) && self.theirs[0] != mine.0 {
            return Err(Fault::disagreement(peer, Head(self.theirs[0]), *signature));
        }
        self.recvs.advance(moved);
        Ok(moved)
    }
}
