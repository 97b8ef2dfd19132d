//! The transfers that are queued on one link.
//!
//! Both ends queue the same transfers in the same order, so the stream needs no framing. A phase's
//! head goes in front of its first bytes in each direction, even if there are none.

use super::{Buffer, Fault, Flow};
use crate::types::{
    Source, Target,
    signature::{Head, Signature},
};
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
    /// Each with the bytes of head that have yet to move before it.
    pub transfers: VecDeque<(usize, Transfer)>,
    /// The last phase that used this direction.
    phase: u64,
}

impl Queue {
    fn new() -> Self {
        Self { transfers: VecDeque::new(), phase: u64::MAX }
    }

    #[inline]
    pub fn push(&mut self, phase: u64, transfer: Transfer) {
        let headed = std::mem::replace(&mut self.phase, phase) != phase;
        if !headed && transfer.range.is_empty() {
            return;
        }
        // How far a queue backs up depends on timing, so it grows well past what has been seen.
        if self.transfers.len() == self.transfers.capacity() {
            self.transfers.reserve(32 + 3 * self.transfers.len());
        }
        self.transfers.push_back((if headed { HEAD } else { 0 }, transfer));
    }

    /// What is left of the first transfer, once the call's signature has been seen to agree.
    pub fn promised(&self) -> usize {
        self.transfers
            .front()
            .filter(|(head, _)| *head == 0)
            .map_or(0, |(_, first)| first.range.len())
    }

    /// Runs `transfer` in place of the phase's first one, unless others are queued ahead of it.
    #[inline(always)]
    fn bypass(&mut self, phase: u64, transfer: impl FnOnce() -> bool) -> bool {
        let done = self.phase != phase && self.transfers.is_empty() && transfer();
        if done {
            self.phase = phase;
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
    theirs: Head,
}

/// The memory that transfers refer to.
pub(super) struct Memory<'a, 'b> {
    pub input: &'a Option<Source<'b>>,
    pub output: &'a mut Target<'b>,
    pub scratch: &'a mut [u8],
    pub spills: bool,
}

impl Lane {
    pub fn new(link: Link) -> Self {
        Self {
            sends: Queue::new(),
            recvs: Queue::new(),
            link,
            listed: false,
            theirs: Head::default(),
        }
    }

    /// Whether the transfers stamped up to `ticket` are done.
    #[inline]
    pub fn is_past(&self, ticket: usize) -> bool {
        let is_past = |queue: &Queue| queue.transfers.front().is_none_or(|it| it.1.ticket > ticket);
        is_past(&self.recvs) && is_past(&self.sends)
    }

    /// Sends a phase's first message without queueing it, if one line of shared memory takes it.
    #[inline(always)]
    pub fn send_line(&mut self, phase: u64, mine: &Head, body: &[u8]) -> bool {
        let Link::Shared(pipe) = &mut self.link else { return false };
        self.sends.bypass(phase, || pipe.send_line(bytes_of(&mine.0), body))
    }

    /// Receives such a message, if it has come and agrees.
    #[inline(always)]
    pub fn recv_line(&mut self, phase: u64, mine: &Head, body: &mut [u8]) -> bool {
        let Link::Shared(pipe) = &mut self.link else { return false };
        self.recvs.bypass(phase, || pipe.recv_line(bytes_of(&mine.0), body))
    }

    /// Sends once, and returns the bytes moved.
    #[inline]
    pub fn send(&mut self, peer: usize, mine: &Head, memory: &Memory<'_, '_>) -> Flow<usize> {
        let Some((left, Transfer { buffer, range, .. })) = self.sends.transfers.front() else {
            return Ok(0);
        };
        let body = match (buffer, memory.input) {
            (Buffer::Scratch, _) => &memory.scratch[range.clone()],
            (Buffer::Input, Some(input)) => input.front(range.clone()),
            _ => memory.output.front(range.clone()),
        };
        let head = &bytes_of(&mine.0)[HEAD - left..];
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
        memory: &mut Memory<'_, '_>,
    ) -> Flow<usize> {
        let Some((left, Transfer { buffer, range, .. })) = self.recvs.transfers.front() else {
            return Ok(0);
        };
        let head = &mut bytes_of_mut(&mut self.theirs.0)[HEAD - left..];
        let body = match buffer {
            Buffer::Scratch => &mut memory.scratch[range.clone()],
            _ => memory.output.front_mut(range.clone()),
        };
        let moved = if memory.spills {
            self.link.recv_past_caches(head, body)
        } else {
            self.link.recv(head, body)
        };
        let moved = moved.map_err(|error| Fault::link(peer, &error))?;
        if (1..=moved).contains(left) && self.theirs != *mine {
            return Err(Fault::disagreement(peer, self.theirs, *signature));
        }
        self.recvs.advance(moved);
        Ok(moved)
    }
}
