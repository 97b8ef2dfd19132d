//! The steps that algorithms are made of: queue transfers, wait for some, fold what came.

use super::{
    Engine, Flow, Topology,
    lane::{Lane, Transfer},
};
use crate::reduce::Kernel;
use allhands_transports::{copy, stream};
use std::ops::Range;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Buffer {
    /// The same as the output, when a call works in place.
    Input,
    Output,
    Scratch,
}

/// One phase of a call, over one pair of buffers. Ranges are in bytes.
pub(crate) struct Steps<'a> {
    pub engine: &'a mut Engine,
    pub topology: &'a Topology,
    /// `None` when the call works in place.
    pub input: Option<&'a [u8]>,
    pub output: &'a mut [u8],
    /// Stamped on the receives that are queued from now on. It must not decrease.
    pub ticket: usize,
    /// Whether the output is too long for the caches, and what lands there is not read again.
    pub spills: bool,
}

impl<'a> Steps<'a> {
    #[inline]
    pub fn new(
        engine: &'a mut Engine,
        topology: &'a Topology,
        input: Option<&'a [u8]>,
        output: &'a mut [u8],
    ) -> Self {
        Self { engine, topology, input, output, ticket: 0, spills: false }
    }

    /// The same links over other buffers.
    #[inline]
    pub fn over<'b>(&'b mut self, input: Option<&'b [u8]>, output: &'b mut [u8]) -> Steps<'b> {
        Steps::new(self.engine, self.topology, input, output)
    }

    #[inline]
    fn lane(&mut self, peer: usize) -> &mut Lane {
        let lane =
            self.engine.lanes[peer].as_mut().expect("a formed group has a link to every peer");
        if !std::mem::replace(&mut lane.listed, true) {
            self.engine.active.push(peer);
        }
        lane
    }

    /// Queues a send. The range must stay as it is until the peer has it.
    #[inline]
    pub fn send(&mut self, to: usize, buffer: Buffer, range: Range<usize>) {
        let call = self.engine.signature.number();
        self.lane(to).sends.push(call, Transfer { buffer, range, ticket: 0 });
    }

    /// Queues a receive.
    #[inline]
    pub fn recv(&mut self, from: usize, buffer: Buffer, range: Range<usize>) {
        let (call, ticket) = (self.engine.signature.number(), self.ticket);
        self.lane(from).recvs.push(call, Transfer { buffer, range, ticket });
    }

    /// Sends a range of the input, at once if it is short and otherwise through the queue.
    #[inline(always)]
    pub fn send_eagerly(&mut self, to: usize, range: Range<usize>) {
        let Engine { lanes, signature, head, .. } = &mut *self.engine;
        let body = &self.input.unwrap_or(self.output)[range.clone()];
        if !lanes[to].as_mut().is_some_and(|lane| lane.send_line(signature.number(), head, body)) {
            self.send(to, Buffer::Input, range);
        }
    }

    /// Like [`recv`](Self::recv), but the range may be written before this returns.
    #[inline(always)]
    pub fn recv_eagerly(&mut self, from: usize, buffer: Buffer, range: Range<usize>) {
        let Engine { lanes, signature, head, scratch, .. } = &mut *self.engine;
        let target = if buffer == Buffer::Scratch { scratch.bytes() } else { &mut *self.output };
        let body = &mut target[range.clone()];
        if !lanes[from].as_mut().is_some_and(|lane| lane.recv_line(signature.number(), head, body))
        {
            self.recv(from, buffer, range);
        }
    }

    /// Whether [`finish`](Self::finish) has anything to do.
    #[inline]
    pub fn is_unfinished(&mut self) -> bool {
        !self.engine.active.is_empty() || self.engine.idler.tired(0)
    }

    /// Copies a range of the input to `to` in the output, unless the call works in place.
    #[inline]
    pub fn copy(&mut self, from: Range<usize>, to: usize) {
        if let Some(input) = self.input {
            place(self.spills, &mut self.output[to..to + from.len()], &input[from]);
        }
    }

    /// Like [`copy`](Self::copy), a `piece` at a time whenever no link can move.
    pub async fn copy_in_gaps(&mut self, from: Range<usize>, to: usize, piece: usize) -> Flow {
        let mut done = 0;
        while done < from.len() {
            let mut moved = self.advance(None)?.0;
            if moved == 0 {
                moved = piece.min(from.len() - done);
                self.copy(from.start + done..from.start + done + moved, to + done);
                done += moved;
            }
            if self.engine.idler.tired(moved) {
                self.engine.idler.rest().await?;
            }
        }
        Ok(())
    }

    /// Folds `count` operands into `target` of the output. The one at position `own.0` is at offset
    /// `own.2` of buffer `own.1`, and each other at `slot(position)` of the scratch.
    #[inline]
    pub fn fold(
        &mut self,
        kernel: &dyn Kernel,
        target: Range<usize>,
        count: usize,
        own: (usize, Buffer, usize),
        slot: impl Fn(usize) -> usize,
        ranks: usize,
    ) {
        let (scratch, length) = (&*self.engine.scratch.bytes(), target.len());
        let input = self
            .input
            .filter(|_| own.1 == Buffer::Input)
            .map(|input| &input[own.2..own.2 + length]);
        let operand = |position| {
            if position == own.0 { input } else { Some(&scratch[slot(position)..][..length]) }
        };
        if length > 0 {
            kernel.fold(&mut self.output[target], count, &operand, ranks);
        }
    }
}

/// Copies into an output, which [`spills`](Steps::spills) or not.
#[inline]
pub(crate) fn place(spills: bool, to: &mut [u8], from: &[u8]) {
    if spills { stream(to, from) } else { copy(to, from) }
}
