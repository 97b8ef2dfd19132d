//! The transfers that are queued on one link.
//!
//! Both ends queue the same transfers in the same order, so the stream needs no framing. A call's
//! signature goes in front of its first bytes in each direction, even if there are none.

use super::{Buffer, Fault, Flow};
use crate::signature::{Head, Signature};
use allhands_transports::Link;
use bytemuck::{bytes_of, bytes_of_mut};
use std::{collections::VecDeque, ops::Range};

const HEAD: usize = size_of::<Head>();

pub(super) struct Transfer {
    pub buffer: Buffer,
    /// What has yet to move.
    pub range: Range<usize>,
    pub ticket: usize,
}

pub(super) struct Queue {
    pub transfers: VecDeque<Transfer>,
    /// The number of the last call that used this direction.
    call: u64,
    /// How much of that call's signature has moved.
    head: usize,
}

impl Queue {
    fn new() -> Self {
        Self { transfers: VecDeque::new(), call: u64::MAX, head: HEAD }
    }

    #[inline]
    pub fn push(&mut self, call: u64, transfer: Transfer) {
        if self.call != call {
            (self.call, self.head) = (call, 0);
        } else if transfer.range.is_empty() {
            return;
        }
        // How far a queue backs up depends on timing, so it grows well past what has been seen.
        if self.transfers.len() == self.transfers.capacity() {
            self.transfers.reserve(32 + 3 * self.transfers.len());
        }
        self.transfers.push_back(transfer);
    }

    /// What is left of the first transfer, once the call's signature has been seen to agree.
    pub fn promised(&self) -> usize {
        self.transfers.front().filter(|_| self.head == HEAD).map_or(0, |first| first.range.len())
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
        let head = moved.min(HEAD - self.head);
        self.head += head;
        let range = &mut self.transfers[0].range;
        range.start += moved - head;
        if range.start == range.end && self.head == HEAD {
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
    theirs: Head,
}

/// The memory that transfers refer to.
pub(super) struct Memory<'a> {
    pub input: Option<&'a [u8]>,
    pub output: &'a mut [u8],
    pub scratch: &'a mut [u8],
}

impl Lane {
    pub fn new(link: Link) -> Self {
        Self {
            link,
            sends: Queue::new(),
            recvs: Queue::new(),
            listed: false,
            theirs: Head::default(),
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
    pub fn send(&mut self, peer: usize, mine: &Head, memory: &Memory<'_>) -> Flow<usize> {
        let Some(Transfer { buffer, range, .. }) = self.sends.transfers.front() else {
            return Ok(0);
        };
        let source = match buffer {
            Buffer::Input => memory.input.unwrap_or(memory.output),
            Buffer::Output => memory.output,
            Buffer::Scratch => memory.scratch,
        };
        let head = &bytes_of(&mine.0)[self.sends.head..];
        let moved = self
            .link
            .send(head, &source[range.clone()])
            .map_err(|error| Fault::link(peer, &error))?;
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
        let Some(Transfer { buffer, range, .. }) = self.recvs.transfers.front() else {
            return Ok(0);
        };
        let target =
            if *buffer == Buffer::Scratch { &mut *memory.scratch } else { &mut *memory.output };
        let head = &mut bytes_of_mut(&mut self.theirs.0)[self.recvs.head..];
        let missing = head.len();
        let moved = self
            .link
            .recv(head, &mut target[range.clone()])
            .map_err(|error| Fault::link(peer, &error))?;
        if 0 < missing && missing <= moved && self.theirs != *mine {
            return Err(Fault::disagreement(peer, self.theirs, *signature));
        }
        self.recvs.advance(moved);
        Ok(moved)
    }
}
