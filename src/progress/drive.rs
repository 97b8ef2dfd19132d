//! The loop that moves what an algorithm has queued, and waits when nothing can move.

use super::{
    Engine, Fault, Flow, Steps, Topology,
    lane::{Lane, Memory},
};
use crate::{
    monitor::Evidence,
    types::signature::{Head, Signature},
};
use allhands_transports::{Interest, Link, Readiness};

/// With more lanes than this at work, one system call that asks which are ready saves several.
const TRIED_BLINDLY: usize = 4;
/// A call with more bytes than this is bound by bandwidth, and not by latency.
const STREAMING: usize = 4 << 20;

impl Steps<'_> {
    /// Moves everything that is queued, until all of it is done and would outlive this process.
    pub fn finish(&mut self) -> impl Future<Output = Flow> {
        self.drive(None)
    }

    /// Moves everything that is queued, until the transfers stamped up to `ticket` are done.
    pub fn wait(&mut self, ticket: usize) -> impl Future<Output = Flow> {
        self.drive(Some(ticket))
    }

    async fn drive(&mut self, ticket: Option<usize>) -> Flow {
        self.engine.waiting.reset();
        loop {
            let (moved, done) = self.advance(ticket)?;
            let Engine { waiting, unlinked, .. } = &mut *self.engine;
            if moved > 0 {
                waiting.reset();
            }
            if (moved > 0 || done) && waiting.budget_spent(moved) {
                waiting.yield_now().await?;
            }
            if done {
                return Ok(());
            }
            // A network's buffers keep a long transfer going, so there a spin gains nothing. Nor does
            // it while the background thread makes a link.
            if *unlinked > 0 || self.topology.multi_host && self.output.len() > STREAMING {
                waiting.skip_to_park();
            }
            if moved == 0
                && !waiting.pause(|waker| waker.announce(None))
                && self.subscribe(ticket)?
            {
                self.engine.waiting.park().await?;
            }
        }
    }

    /// Tries each lane that may be ready once. Returns the bytes moved, and whether the wait is over.
    #[inline]
    pub(super) fn advance(&mut self, ticket: Option<usize>) -> Flow<(usize, bool)> {
        if self.engine.unlinked > 0 {
            self.engine.install_links();
        }
        let asks = self.engine.active.len() > TRIED_BLINDLY && !self.topology.is_one_host();
        if asks {
            self.engine.subscribe_lanes(ticket);
        }
        let Engine { lanes, active, signature, head, scratch, waiting, .. } = &mut *self.engine;
        let readiness = if asks { waiting.poll()? } else { Readiness::default() };
        let mut memory = Memory {
            input: &self.input,
            output: &mut self.output,
            scratch: scratch.bytes(),
            spills: self.spills,
        };
        let (mut moved, mut done, mut kept) = (0, true, 0);
        // All sends go first, since the peers are waiting for them.
        let mut ready = readiness;
        for &peer in active.iter() {
            let Some(lane) = &mut lanes[peer] else { continue };
            if ready.of(&lane.link).write {
                moved += lane.send(peer, head, &memory)?;
            }
        }
        ready = readiness;
        for index in 0..active.len() {
            let peer = active[index];
            let Some(lane) = &mut lanes[peer] else { continue };
            let Interest { read, write } = ready.of(&lane.link);
            if read {
                moved += lane.recv(peer, (signature, head), &mut memory)?;
            }
            let next = lane.recvs.transfers.front();
            if ticket.is_none()
                && next.is_none()
                && lane.sends.transfers.is_empty()
                && (read || write)
            {
                lane.listed = !lane.link.settle().map_err(|error| Fault::link(peer, &error))?;
            }
            done &= ticket.map_or(!lane.listed, |ticket| lane.is_past(ticket));
            active[kept] = peer;
            kept += usize::from(lane.listed);
        }
        active.truncate(kept);
        Ok((moved, done))
    }

    /// Prepares a park. Returns false if there is work after all.
    #[cold]
    fn subscribe(&mut self, ticket: Option<usize>) -> Flow<bool> {
        let Engine { lanes, active, waiting, linker, .. } = &*self.engine;
        // A socket tells by itself that its peer has gone.
        let orphaned = |&&peer: &&usize| match &lanes[peer] {
            Some(Lane { link: Link::Shared(_), sends, recvs, .. }) => {
                !(sends.transfers.is_empty() && recvs.transfers.is_empty())
                    && waiting.scope.has_departed(peer)
            }
            Some(Lane { link: Link::Pending, .. }) => linker.is_hopeless(peer),
            _ => false,
        };
        if let Some(&peer) = active.iter().find(orphaned) {
            // It may have written the rest just before it went.
            return if self.advance(ticket)?.0 > 0 {
                Ok(false)
            } else {
                Err(Evidence::Lost(peer).into())
            };
        }
        self.engine.subscribe_lanes(ticket);
        let Engine { lanes, active, waiting, .. } = &mut *self.engine;
        let is_awaited = |&peer: &usize| {
            lanes[peer].as_ref().is_some_and(|lane| interest(lane, ticket) != Interest::default())
        };
        waiting.publish(active.iter().copied().filter(is_awaited));
        Ok(true)
    }

    /// Posts the draft in this rank's slot, and says whether [`meet`](Self::meet) is still needed.
    /// It spins here, outside any future, because that is all that a fast round takes.
    #[inline]
    pub fn post(&mut self, bytes: usize) -> Flow<bool> {
        let Engine { slots: Some(slots), signature, head, waiting, .. } = &mut *self.engine else {
            return Ok(false);
        };
        slots.post(&head.0);
        for _ in 0..waiting.backoff.brief_spins() {
            if complete(slots, (signature, head), self.topology)? {
                return Ok(waiting.budget_spent(bytes));
            }
            std::hint::spin_loop();
        }
        waiting.budget_spent(bytes);
        Ok(true)
    }

    /// Waits until every rank of the host has posted.
    pub async fn meet(&mut self) -> Flow {
        let Engine { slots: Some(slots), signature, head, waiting, .. } = &mut *self.engine else {
            return Ok(());
        };
        waiting.reset();
        while !complete(slots, (signature, head), self.topology)? {
            if waiting.pause(|waker| slots.announce(waker)) {
                continue;
            }
            let ranks = &self.topology.host.ranks;
            // The second look allows for a post that came just before the departure.
            let departed =
                slots.missing().find(|&member| waiting.scope.has_departed(ranks[member]));
            if let Some(member) =
                departed.filter(|&member| slots.missing().any(|other| other == member))
            {
                return Err(Evidence::Lost(ranks[member]).into());
            }
            waiting.publish(slots.missing().map(|member| ranks[member]));
            // The member that was asked for a wake-up may have posted, with another still missing.
            waiting.shared.iter().for_each(|waker| slots.announce(waker));
            if slots.is_stuck() {
                waiting.park().await?;
            }
        }
        if waiting.budget_spent(0) { waiting.yield_now().await } else { Ok(()) }
    }
}

impl Engine {
    fn subscribe_lanes(&mut self, ticket: Option<usize>) {
        for &peer in &self.active {
            let Some(lane) = &mut self.lanes[peer] else { continue };
            let interest = interest(lane, ticket);
            if interest.read {
                lane.link.expect(lane.recvs.promised());
            }
            self.waiting.parker.subscribe(&lane.link, interest);
        }
    }
}

/// A lane with nothing queued is still listed only until what it sent has left the host.
fn interest(lane: &Lane, ticket: Option<usize>) -> Interest {
    let read = !lane.recvs.transfers.is_empty();
    Interest { read, write: !lane.sends.transfers.is_empty() || (ticket.is_none() && !read) }
}

#[inline]
fn complete(
    slots: &mut allhands_transports::shared::ShmSlots,
    (signature, mine): (&Signature, &Head),
    topology: &Topology,
) -> Flow<bool> {
    slots.complete(&mine.0).map_err(|(member, theirs)| {
        Fault::disagreement(topology.host.ranks[member], Head(theirs), *signature)
    })
}
