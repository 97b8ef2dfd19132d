//! The loop that moves what an algorithm has queued, and waits when nothing can move.

use super::{
    Engine, Fault, Flow, Stage, Steps, Topology,
    lane::{Lane, Memory},
};
use crate::{
    monitor::Evidence,
    types::signature::{Head, Signature},
};
use allhands_transports::Interest;

/// A call with more bytes than this is bound by bandwidth, and not by latency.
const STREAMING: usize = 4 << 20;

impl Steps<'_> {
    /// Moves everything that is queued, until all of it is done and would outlive this process.
    pub fn finish(&mut self) -> impl Future<Output = Flow> {
        self.drive(None)
    }

    /// Moves everything that is queued, until the receives stamped up to `ticket` are done.
    pub fn wait(&mut self, ticket: usize) -> impl Future<Output = Flow> {
        self.drive(Some(ticket))
    }

    async fn drive(&mut self, ticket: Option<usize>) -> Flow {
        let mut stage = Stage::default();
        loop {
            let (moved, done) = self.advance(ticket)?;
            if moved > 0 {
                stage = Stage::default();
            }
            if (moved > 0 || done) && self.engine.idler.tired(moved) {
                self.engine.idler.rest().await?;
            }
            if done {
                return Ok(());
            }
            // A network's buffers keep a long transfer going, so there a spin gains nothing.
            if self.topology.multi_host && self.output.len() > STREAMING {
                stage.skip_to_park();
            }
            if moved == 0
                && !self.engine.idler.pause(&mut stage, |waiter| waiter.announce(None))
                && self.subscribe(ticket)?
            {
                self.engine.idler.park().await?;
            }
        }
    }

    /// Tries each lane once. Returns the bytes moved, and whether the wait is over.
    #[inline]
    pub(super) fn advance(&mut self, ticket: Option<usize>) -> Flow<(usize, bool)> {
        let Engine { lanes, active, signature, head, scratch, .. } = &mut *self.engine;
        let mut memory = Memory {
            input: &self.input,
            output: &mut self.output,
            scratch: scratch.bytes(),
            spills: self.spills,
        };
        let (mut moved, mut done, mut kept) = (0, true, 0);
        // All sends go first, since the peers are waiting for them.
        for &peer in active.iter() {
            let Some(lane) = &mut lanes[peer] else { continue };
            moved += lane.send(peer, head, &memory)?;
        }
        for index in 0..active.len() {
            let peer = active[index];
            let Some(lane) = &mut lanes[peer] else { continue };
            moved += lane.recv(peer, (signature, head), &mut memory)?;
            let next = lane.recvs.transfers.front();
            if ticket.is_none() && next.is_none() && lane.sends.transfers.is_empty() {
                lane.listed = !lane.link.settle().map_err(|error| Fault::link(peer, &error))?;
            }
            done &= ticket
                .map_or(!lane.listed, |ticket| next.is_none_or(|(_, next)| next.ticket > ticket));
            active[kept] = peer;
            kept += usize::from(lane.listed);
        }
        active.truncate(kept);
        Ok((moved, done))
    }

    /// Prepares a park. Returns false if there is work after all.
    #[cold]
    fn subscribe(&mut self, ticket: Option<usize>) -> Flow<bool> {
        let Engine { lanes, active, idler, .. } = &*self.engine;
        let orphaned = |&&peer: &&usize| {
            let busy =
                |lane: &Lane| !(lane.sends.transfers.is_empty() && lane.recvs.transfers.is_empty());
            lanes[peer].as_ref().is_some_and(|lane| lane.link.is_shared() && busy(lane))
                && idler.watch.progress.has_departed(peer)
        };
        if let Some(&peer) = active.iter().find(orphaned) {
            // It may have written the rest just before it went.
            return if self.advance(ticket)?.0 > 0 {
                Ok(false)
            } else {
                Err(Evidence::Lost(peer).into())
            };
        }
        let Engine { lanes, active, idler, .. } = &mut *self.engine;
        let mut awaited = idler.watch.progress.awaited();
        awaited.clear();
        for &peer in active.iter() {
            let Some(lane) = &mut lanes[peer] else { continue };
            let reads = !lane.recvs.transfers.is_empty();
            if reads {
                lane.link.expect(lane.recvs.promised());
            }
            let writes = !lane.sends.transfers.is_empty() || (ticket.is_none() && !reads);
            for (wanted, interest) in [(reads, Interest::Read), (writes, Interest::Write)] {
                if wanted {
                    lane.link.subscribe(&mut idler.waiter, interest);
                }
            }
            awaited.extend((reads || writes).then_some(peer));
        }
        Ok(true)
    }

    /// Posts the draft in this rank's slot, and says whether [`meet`](Self::meet) is still needed.
    /// It spins here, outside any future, because that is all that a fast round takes.
    #[inline]
    pub fn post(&mut self, bytes: usize) -> Flow<bool> {
        let Engine { slots: Some(slots), signature, head, idler, .. } = &mut *self.engine else {
            return Ok(false);
        };
        slots.post(&head.0);
        for _ in 0..idler.waiter.brief_spins() {
            if complete(slots, (signature, head), self.topology)? {
                return Ok(idler.tired(bytes));
            }
            std::hint::spin_loop();
        }
        idler.tired(bytes);
        Ok(true)
    }

    /// Waits until every rank of the host has posted.
    pub async fn meet(&mut self) -> Flow {
        let Engine { slots: Some(slots), signature, head, idler, .. } = &mut *self.engine else {
            return Ok(());
        };
        let mut stage = Stage::default();
        while !complete(slots, (signature, head), self.topology)? {
            if idler.pause(&mut stage, |waiter| slots.announce(waiter)) {
                continue;
            }
            let ranks = &self.topology.host.ranks;
            // The second look allows for a post that came just before the departure.
            let departed =
                slots.missing().find(|&member| idler.watch.progress.has_departed(ranks[member]));
            if let Some(member) =
                departed.filter(|&member| slots.missing().any(|other| other == member))
            {
                return Err(Evidence::Lost(ranks[member]).into());
            }
            {
                let mut awaited = idler.watch.progress.awaited();
                awaited.clear();
                awaited.extend(slots.missing().map(|member| ranks[member]));
            }
            // The member that was asked to ring may have posted, with another still missing.
            slots.announce(&mut idler.waiter);
            if slots.is_stuck() {
                idler.park().await?;
            }
        }
        if idler.tired(0) { idler.rest().await } else { Ok(()) }
    }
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
