//! The calls between two ranks.

use super::{Group, call::check, gathering::room_for};
use crate::{
    Data, ErrorKind, Result,
    monitor::Evidence,
    progress::mailbox::{Envelope, Letter, Post},
    progress::{Fault, Flow, Idler, Stage},
    reduce::{Received, Staging, TypeTag},
    types::signature::{Operation, Signature},
};
use allhands_transports::Link;
use bytemuck::{bytes_of, cast_slice};
use parking_lot::Mutex;
use std::sync::Arc;

/// No message longer than this fits one cache line of shared memory.
const LINE: usize = 64;

#[inline]
fn envelope<T: Data>(data: &[T], tag: u32) -> Envelope {
    Envelope { tag, element: TypeTag::of::<T>(), bytes: size_of_val(data) as u64 }
}

/// A message on its way out.
struct Outgoing<'a> {
    to: usize,
    envelope: Envelope,
    bytes: &'a [u8],
    /// Counts the envelope too.
    sent: usize,
}

impl<'a> Outgoing<'a> {
    fn new<T: Data>(data: &'a [T], to: usize, tag: u32) -> Self {
        Self { to, envelope: envelope(data, tag), bytes: cast_slice(data), sent: 0 }
    }

    /// Sends once. Returns the bytes moved, and whether the message is safely away.
    #[inline]
    fn advance(&mut self, link: &mut Link) -> std::io::Result<(usize, bool)> {
        let head = bytes_of(&self.envelope);
        let (total, of_head) = (head.len() + self.bytes.len(), self.sent.min(head.len()));
        let moved = if self.sent < total {
            link.send(&head[of_head..], &self.bytes[self.sent - of_head..])?
        } else {
            0
        };
        self.sent += moved;
        Ok((moved, self.sent == total && link.settle()?))
    }
}

/// A message that is asked for. If this is dropped with the message half read, it goes back.
struct Incoming<'a, T: Data> {
    post: &'a Mutex<Post>,
    from: Option<usize>,
    tag: u32,
    /// The user's buffer, or else `owned` is made to measure.
    buffer: Option<&'a mut [T]>,
    owned: Vec<T>,
    staging: Staging,
    /// Once it is found: its envelope, and how many bytes are in place.
    found: Option<(Envelope, usize)>,
}

impl<T: Data> Incoming<'_, T> {
    /// Receives once. Returns the bytes moved, and whether the message is complete.
    #[inline]
    fn advance(&mut self, post: &mut Post, me: usize) -> Flow<(usize, bool)> {
        let mut moved = 0;
        if self.found.is_none() {
            let Some((peer, Letter { envelope, bytes })) = post.take(self.from, self.tag)? else {
                return Ok((0, false));
            };
            let count = envelope.bytes / size_of::<T>().max(1) as u64;
            let expected = self.buffer.as_ref().map_or(count, |buffer| buffer.len() as u64);
            if envelope.element != TypeTag::of::<T>()
                || envelope.bytes != expected * size_of::<T>() as u64
            {
                return Err(self.mismatch(peer, me, envelope));
            }
            if self.buffer.is_none() {
                self.owned = room_for(count, me)?;
            }
            self.target(0..bytes.len()).copy_from_slice(&bytes);
            (self.from, self.found, moved) = (Some(peer), Some((envelope, bytes.len())), 1);
        }
        let (Some(peer), Some((envelope, mut filled))) = (self.from, self.found) else {
            return Ok((0, false));
        };
        let length = envelope.bytes as usize;
        if filled < length {
            let read = post.read(peer, self.target(filled..length))?;
            (moved, filled) = (moved + read, filled + read);
            self.found = Some((envelope, filled));
        }
        Ok((moved, filled == length))
    }

    #[inline]
    fn target(&mut self, range: std::ops::Range<usize>) -> &mut [u8] {
        &mut self.staging.bytes(self.buffer.as_deref_mut().unwrap_or(&mut self.owned))[range]
    }

    #[cold]
    fn mismatch(&self, peer: usize, me: usize, envelope: Envelope) -> Fault {
        let (element, tag) = (TypeTag::of::<T>(), self.tag);
        let (sent, wanted) = match &self.buffer {
            Some(buffer) if envelope.element == element => {
                let count = envelope.bytes / size_of::<T>().max(1) as u64;
                (count.to_string(), format!("{} of {}", buffer.len(), element.name()))
            }
            _ => (format!("{} bytes", envelope.bytes), element.name()),
        };
        let deed = format!(
            "disagree on a message with tag {tag}: rank {peer} sent {sent} of {}, and rank {me} asked for {wanted}",
            envelope.element.name(),
        );
        Fault::proof(ErrorKind::Mismatch, vec![me, peer], deed)
    }
}

impl<T: Data> Drop for Incoming<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if let (Some(peer), Some((envelope, filled))) = (self.from, self.found) {
            let bytes = self.target(0..filled).to_vec();
            self.post.lock().put_back(peer, Letter { envelope, bytes });
        }
    }
}

/// Which message to receive, and where to put it.
struct Wanted<'a, T> {
    from: Option<usize>,
    tag: u32,
    buffer: Option<&'a mut [T]>,
}

impl Group {
    /// Sends `data` to the rank `to`, which may be this one. Messages from one rank with one tag
    /// arrive in order.
    ///
    /// It returns once the data is on its way, whether or not the receiver has asked for it. A rank
    /// holds up to 64 MiB of messages that it has not asked for, and past that `send` waits.
    pub async fn send<T: Data>(&mut self, data: &[T], to: usize, tag: u32) -> Result<()> {
        self.correspond::<T>(Operation::Send, Some(Outgoing::new(data, to, tag)), None)
            .await
            .map(drop)
    }

    /// Receives the next message with `tag` from the rank `from`, whatever its length.
    ///
    /// # Cancel safety
    /// It is safe to drop, as in `select!`: the group stays usable, and the message is not lost.
    pub async fn recv<T: Data>(&mut self, from: usize, tag: u32) -> Result<Vec<T>> {
        let wanted = Wanted { from: Some(from), tag, buffer: None };
        Ok(self.correspond(Operation::Recv, None, Some(wanted)).await?.1)
    }

    /// Like [`recv`](Self::recv), and as safe to drop, into a buffer of exactly the message's length.
    pub async fn recv_into<T: Data>(
        &mut self,
        buffer: &mut [T],
        from: usize,
        tag: u32,
    ) -> Result<()> {
        let wanted = Wanted { from: Some(from), tag, buffer: Some(buffer) };
        self.correspond(Operation::Recv, None, Some(wanted)).await.map(drop)
    }

    /// Like [`recv`](Self::recv), and as safe to drop, from any rank. It also gives the sender.
    ///
    /// Another rank's exit fails it only when no sender is left, or at the timeout.
    pub async fn recv_any<T: Data>(&mut self, tag: u32) -> Result<(usize, Vec<T>)> {
        self.correspond(Operation::Recv, None, Some(Wanted { from: None, tag, buffer: None })).await
    }

    /// Sends to one rank and receives from another at the same time, so that a ring of any size of
    /// message cannot deadlock.
    pub async fn send_recv<T: Data>(
        &mut self,
        data: &[T],
        to: usize,
        from: usize,
        tag: u32,
    ) -> Result<Vec<T>> {
        let wanted = Wanted { from: Some(from), tag, buffer: None };
        Ok(self
            .correspond(Operation::SendRecv, Some(Outgoing::new(data, to, tag)), Some(wanted))
            .await?
            .1)
    }

    async fn correspond<T: Data>(
        &mut self,
        operation: Operation,
        mut outgoing: Option<Outgoing<'_>>,
        mut wanted: Option<Wanted<'_, T>>,
    ) -> Result<(usize, Vec<T>)> {
        let balance = i64::from(outgoing.is_some()) - i64::from(wanted.is_some());
        let (me, bytes) = (self.rank(), outgoing.as_ref().map_or(0, |it| it.bytes.len()));
        check(size_of::<T>() > 0, operation, || "a message cannot hold a type of no size".into())?;
        self.check_rank(operation, "receiver", outgoing.as_ref().map_or(me, |it| it.to))?;
        self.check_rank(operation, "sender", wanted.as_ref().and_then(|it| it.from).unwrap_or(me))?;
        if let Some(Outgoing { envelope, bytes, .. }) = outgoing.take_if(|it| it.to == me) {
            let kept = self.post.lock().keep(me, Letter { envelope, bytes: bytes.to_vec() });
            check(kept, operation, || {
                "a rank holds at most 64 MiB of messages that it has not received".into()
            })?;
        }
        let options = self.claim_options();
        let mut call = self.begin(options, Signature::new(operation), operation, bytes)?;
        call.committed = outgoing.is_some();
        let Self { post, engine, .. } = &mut *call.group;
        if pass_line(post, &mut engine.idler, outgoing.as_ref(), wanted.as_mut()) {
            call.group.unreceived += balance;
            let none = (me, Vec::new());
            return if call.finish_now() { Ok(none) } else { call.finish(Ok(none)).await };
        }
        let mut incoming = wanted.map(|Wanted { from, tag, buffer }| Incoming {
            post,
            from,
            tag,
            buffer,
            owned: Vec::new(),
            staging: Staging::default(),
            found: None,
        });
        let flow = transfer(post, &mut engine.idler, outgoing, incoming.as_mut()).await;
        let received = incoming.map_or((me, Vec::new()), |mut it| {
            it.staging.commit(it.buffer.as_deref_mut().unwrap_or(&mut it.owned));
            it.found = None;
            (it.from.unwrap_or(me), std::mem::take(&mut it.owned))
        });
        call.group.unreceived += balance;
        if flow.is_ok() && call.finish_now() {
            Ok(received)
        } else {
            call.finish(flow.map(|()| received)).await
        }
    }
}

/// Does a whole `send` or `recv_into` if it takes one line of shared memory, and else nothing.
#[inline]
fn pass_line<T: Data>(
    post: &Arc<Mutex<Post>>,
    idler: &mut Idler,
    outgoing: Option<&Outgoing<'_>>,
    wanted: Option<&mut Wanted<'_, T>>,
) -> bool {
    match (outgoing, wanted) {
        _ if idler.tired(0) => false,
        (Some(Outgoing { to, envelope, bytes, .. }), None) => {
            match post.lock().outlet(*to, post, &idler.watch) {
                Some(Link::Shared(pipe)) => pipe.send_line(bytes_of(envelope), bytes),
                _ => false,
            }
        }
        (None, Some(Wanted { from: Some(from), tag, buffer: Some(buffer) }))
            if size_of_val(*buffer) < LINE =>
        {
            let (envelope, spins) = (envelope(buffer, *tag), idler.waiter.brief_spins());
            post.lock().recv_line(*from, &envelope, Received::new(buffer).bytes(), spins)
        }
        _ => false,
    }
}

async fn transfer<T: Data>(
    shared: &Arc<Mutex<Post>>,
    idler: &mut Idler,
    mut outgoing: Option<Outgoing<'_>>,
    mut incoming: Option<&mut Incoming<'_, T>>,
) -> Flow {
    let (me, mut stage) = (idler.watch.rank, Stage::default());
    // The ranks that were known to have gone before the last look, once it is time to park.
    let mut departed: Option<Vec<bool>> = None;
    if idler.tired(0) {
        idler.rest().await?;
    }
    loop {
        let moved = {
            let (mut post, mut moved) = (shared.lock(), 0);
            if let Some(it) = &mut outgoing
                && let Some(link) = post.outlet(it.to, shared, &idler.watch)
            {
                let (sent, done) = it.advance(link).map_err(|error| Fault::link(it.to, &error))?;
                (moved, outgoing) = (sent, outgoing.filter(|_| !done));
            }
            if let Some(it) = &mut incoming {
                let (read, done) = it.advance(&mut post, me)?;
                (moved, incoming) = (moved + read, incoming.filter(|_| !done));
            }
            if outgoing.is_none() && incoming.is_none() {
                return Ok(());
            }
            if let Some(departed) = departed.take().filter(|_| moved == 0) {
                moved += usize::from(post.collect_unasked());
                if moved == 0 {
                    let (to, from) =
                        (outgoing.as_ref().map(|it| it.to), incoming.as_ref().map(|it| it.from));
                    prepare_park(&mut post, idler, &departed, to, from)?;
                    moved = usize::MAX;
                }
            }
            moved
        };
        if moved == usize::MAX {
            idler.park().await?;
        } else if moved > 0 {
            stage = Stage::default();
            // Nothing is awaited after the last byte, so a message that is complete is also returned.
            if idler.tired(moved) {
                idler.rest().await?;
            }
        } else if !idler.pause(&mut stage, |waiter| waiter.announce(None)) {
            let size = idler.watch.roster.members.len();
            departed =
                Some((0..size).map(|rank| idler.watch.progress.has_departed(rank)).collect());
        }
    }
}

/// Fails if the message can no longer go or come, and otherwise says what the park is for.
#[cold]
fn prepare_park(
    post: &mut Post,
    idler: &mut Idler,
    departed: &[bool],
    to: Option<usize>,
    from: Option<Option<usize>>,
) -> Flow {
    let me = idler.watch.rank;
    let senders: Vec<usize> = match from {
        Some(None) => (0..departed.len()).filter(|&rank| rank != me).collect(),
        from => from.flatten().into_iter().collect(),
    };
    if from.is_some() && senders.iter().all(|&rank| rank == me) {
        return Err(Fault::proof(
            ErrorKind::Stalled,
            vec![me],
            "waits for a message from itself that it has not sent".into(),
        ));
    }
    let exhausted = |&rank: &usize| post.is_exhausted(rank, departed[rank]);
    let no_sender = senders.first().copied().filter(|_| senders.iter().all(exhausted));
    if let Some(lost) = to.filter(|&to| departed[to]).or(no_sender) {
        return Err(Evidence::Lost(lost).into());
    }
    let mut awaited = idler.watch.progress.awaited();
    awaited.clear();
    awaited.extend(to.into_iter().chain(senders));
    awaited.sort_by_key(|&rank| !departed[rank]);
    post.subscribe(&mut idler.waiter, to);
    Ok(())
}
