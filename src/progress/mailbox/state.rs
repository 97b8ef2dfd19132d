//! A mailbox's queues, and the matching of messages with receives.

use super::buffers::{Header, OwnedSink, Refusal, Sink, Source, zeroed};
use crate::{ErrorKind, progress::Fault};
use allhands_transports::Link;
use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    task::Waker,
};

/// How much a rank holds of messages that no receive has matched, over all senders.
pub(super) const UNEXPECTED_LIMIT: usize = (64 << 20) + OVERHEAD;
/// What each of them counts for besides its bytes.
pub(super) const OVERHEAD: usize = 64;

/// Which messages a receive takes. `None` is any.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Pattern {
    pub from: Option<usize>,
    pub tag: Option<u32>,
}

/// A message whose header has come.
pub(super) struct Message {
    pub header: Header,
    pub receive: Option<u64>,
    /// How many bytes have left the link.
    pub filled: usize,
    /// How many of those are in the receive's buffer, once that has accepted the message.
    pub placed: Option<usize>,
    /// Holds the others, at their own offsets. It is empty until it is needed.
    pub spill: Vec<u8>,
}

impl Message {
    pub fn is_whole(&self) -> bool {
        self.filled as u64 == self.header.bytes
    }

    fn weight(&self) -> usize {
        OVERHEAD + self.spill.len()
    }

    pub fn make_spill(&mut self) -> Result<(), Refusal> {
        if self.spill.is_empty() {
            let length = usize::try_from(self.header.bytes).ok();
            self.spill = length.and_then(zeroed).ok_or(Refusal::NoMemory)?;
        }
        Ok(())
    }

    /// Moves what has come into `sink`, and gives the room there for the rest.
    #[inline]
    pub fn place<'a>(&mut self, sink: &'a mut dyn Sink) -> Result<&'a mut [u8], Refusal> {
        if self.placed.is_none() {
            sink.accept(self.header)?;
        }
        let (placed, bytes) = (self.placed.replace(self.filled).unwrap_or(0), sink.bytes());
        if placed < self.filled {
            bytes[placed..self.filled].copy_from_slice(&self.spill[placed..self.filled]);
        }
        Ok(&mut bytes[self.filled..])
    }
}

pub(super) struct Peer {
    pub link: Link,
    /// Nothing more can be read.
    pub has_ended: bool,
    /// The next header, and how much of it has come.
    pub header: (Header, usize),
    /// The message whose bytes come next.
    pub arriving: Option<u64>,
    pub messages: BTreeMap<u64, Message>,
    /// Each message that no receive has matched, under its tag and again under none.
    pub unexpected: BTreeSet<(Option<u32>, u64)>,
    pub sends: VecDeque<u64>,
}

pub(super) struct Send {
    pub header: Header,
    /// Counts the header too.
    pub sent: usize,
    /// `None` if the caller has only lent its bytes, which then move only in its own calls.
    pub source: Option<Box<dyn Source>>,
    pub is_done: bool,
    /// Nobody will ask for it again.
    pub is_abandoned: bool,
}

pub(super) struct Receive {
    pub pattern: Pattern,
    /// The sender and the message.
    pub matched: Option<(usize, u64)>,
    /// `None` if the caller has only lent its buffer.
    pub sink: Option<Box<dyn OwnedSink>>,
    /// Its caller is at work on it, so others need not take its bytes off the link.
    pub is_attended: bool,
}

/// Requests and messages share one series of ids, so a lower one is older.
#[derive(Default)]
pub(super) struct State {
    pub me: usize,
    /// Each rank's number in the job.
    pub members: Arc<[usize]>,
    /// By rank. It is as long as it has to be.
    pub peers: Vec<Option<Box<Peer>>>,
    /// The ranks that have an entry there.
    pub known: Vec<usize>,
    pub sends: BTreeMap<u64, Send>,
    pub receives: BTreeMap<u64, Receive>,
    /// The receives that have matched nothing yet.
    posted: BTreeSet<(Pattern, u64)>,
    last_id: u64,
    /// Counts against [`UNEXPECTED_LIMIT`].
    pub held: usize,
    /// Whether the limit gives way when a receive could be waiting behind what it holds up.
    pub limit_gives_way: bool,
    /// The messages that this rank has sent, less those that it has received.
    pub balance: i64,
    /// By request and then by wait, who sleeps until that request changes.
    pub sleepers: BTreeMap<(u64, u64), Waker>,
    /// The waits whose requests have been done for them, and which the monitor must stop timing.
    pub ended: Vec<u64>,
    /// Those of them who wait for any unexpected message.
    pub probes: BTreeSet<u64>,
    /// To be woken, and to be reported, once the lock is free.
    pub woken: Vec<Waker>,
    pub faults: Vec<Fault>,
    /// The buffers of abandoned sends that have ended, to be dropped once the lock is free.
    pub spent: Vec<Box<dyn Source>>,
    /// The group has been dropped, so nothing moves any more.
    pub is_closed: bool,
    /// A caller has been at work since the background task last rested.
    pub is_attended: bool,
    /// The background task sleeps until a link is ready.
    pub is_parked: bool,
    /// It has left a link unread, perhaps for the limit.
    pub is_pressed: bool,
    /// Something has changed that it must see at once.
    pub kicks: bool,
}

impl State {
    pub fn new(me: usize, members: Arc<[usize]>) -> Self {
        Self { me, members, ..Self::default() }
    }

    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    #[inline]
    pub fn find(&mut self, rank: usize) -> Option<&mut Peer> {
        self.peers.get_mut(rank)?.as_deref_mut()
    }

    #[inline]
    pub fn peer(&mut self, rank: usize) -> &mut Peer {
        if self.peers.len() <= rank {
            self.peers.resize_with(rank + 1, || None);
        }
        self.peers[rank].get_or_insert_with(|| {
            self.known.push(rank);
            let (has_ended, header, arriving, messages, unexpected, sends) = Default::default();
            Box::new(Peer {
                link: Link::Pending,
                has_ended,
                header,
                arriving,
                messages,
                unexpected,
                sends,
            })
        })
    }

    pub fn message(&mut self, (rank, id): (usize, u64)) -> &mut Message {
        self.peer(rank).messages.get_mut(&id).expect("a message stays until it is received")
    }

    #[inline]
    pub fn wake(&mut self, id: u64) {
        if self.is_awaited(id) {
            let is_done = self.sends.get(&id).is_some_and(|send| send.is_done)
                || self
                    .receives
                    .get(&id)
                    .and_then(|it| it.matched)
                    .is_some_and(|it| self.message(it).is_whole());
            for ((_, wait), waker) in
                self.sleepers.extract_if((id, 0)..=(id, u64::MAX), |_, _| true)
            {
                self.woken.push(waker);
                self.ended.extend(is_done.then_some(wait));
            }
        }
    }

    /// Whether anyone sleeps on a request.
    #[inline]
    pub fn is_awaited(&self, id: u64) -> bool {
        self.sleepers.range((id, 0)..=(id, u64::MAX)).next().is_some()
    }

    pub fn wake_probes(&mut self) {
        std::mem::take(&mut self.probes).into_iter().for_each(|id| self.wake(id));
    }

    /// Whether the pipe from `rank` can be read with no regard for these queues.
    #[inline]
    pub fn is_clear(&mut self, rank: usize) -> bool {
        self.posted.is_empty()
            && self.find(rank).is_some_and(|peer| peer.messages.is_empty() && peer.header.1 == 0)
    }

    /// The oldest unexpected message that fits.
    pub fn first(&self, pattern: Pattern) -> Option<(usize, u64)> {
        self.first_if(pattern, |_, _, _| true)
    }

    /// The same among each sender's first, if that is `wanted`.
    pub fn first_if(
        &self,
        Pattern { from, tag }: Pattern,
        wanted: impl Fn(usize, &Peer, &Message) -> bool,
    ) -> Option<(usize, u64)> {
        let first_of = |rank: usize| {
            let peer = self.peers.get(rank)?.as_ref()?;
            let &(_, id) = peer.unexpected.range((tag, 0)..=(tag, u64::MAX)).next()?;
            peer.messages.get(&id).filter(|message| wanted(rank, peer, message)).map(|_| (rank, id))
        };
        match from {
            Some(rank) => first_of(rank),
            None => self.known.iter().filter_map(|&rank| first_of(rank)).min_by_key(|it| it.1),
        }
    }

    /// The oldest receive that would take a message.
    fn taker(&self, rank: usize, tag: u32) -> Option<(Pattern, u64)> {
        let patterns = [Some(rank), None]
            .into_iter()
            .flat_map(|from| [Some(tag), None].map(|tag| Pattern { from, tag }));
        let oldest =
            |pattern| self.posted.range((pattern, 0)..=(pattern, u64::MAX)).next().copied();
        patterns.filter_map(oldest).min_by_key(|it| it.1)
    }

    /// Files a message under the receive that waits for it, or else as unexpected.
    pub fn file(&mut self, rank: usize, id: u64, message: Message) {
        let (tag, weight) = (message.header.tag, message.weight());
        self.peer(rank).messages.insert(id, message);
        match self.taker(rank, tag) {
            Some(posted) => {
                self.posted.remove(&posted);
                self.pair(posted.1, (rank, id));
            }
            None => {
                self.peer(rank).unexpected.extend([(Some(tag), id), (None, id)]);
                self.held += weight;
                self.wake_probes();
            }
        }
    }

    pub fn post_receive(&mut self, pattern: Pattern, sink: Option<Box<dyn OwnedSink>>) -> u64 {
        let (id, is_attended) = (self.new_id(), sink.is_none());
        self.receives.insert(id, Receive { pattern, matched: None, sink, is_attended });
        match self.first(pattern) {
            Some((rank, found)) => {
                let message = self.message((rank, found));
                let (tag, weight) = (message.header.tag, message.weight());
                self.held -= weight;
                self.kicks |= std::mem::take(&mut self.is_pressed);
                for key in [Some(tag), None] {
                    self.peer(rank).unexpected.remove(&(key, found));
                }
                self.pair(id, (rank, found));
            }
            None => {
                self.posted.insert((pattern, id));
                self.kicks |= self.limit_gives_way && std::mem::take(&mut self.is_pressed);
            }
        }
        id
    }

    fn pair(&mut self, id: u64, found: (usize, u64)) {
        self.message(found).receive = Some(id);
        let receive = self.receives.get_mut(&id).expect("a receive stays while it is posted");
        receive.matched = Some(found);
        receive.is_attended = receive.sink.is_none();
        if let Some(mut sink) = receive.sink.take() {
            self.deliver(found, &mut *sink);
            self.receives.entry(id).and_modify(|receive| receive.sink = Some(sink));
        }
        self.wake(id);
    }

    /// Moves what has come of a message into `sink`.
    pub fn deliver(&mut self, found: (usize, u64), sink: &mut dyn Sink) {
        if let Err(refusal) = self.message(found).place(sink) {
            self.refuse(found, refusal);
        }
    }

    #[cold]
    pub fn refuse(&mut self, found @ (rank, _): (usize, u64), refusal: Refusal) {
        let Header { tag, bytes, .. } = self.message(found).header;
        self.peer(rank).has_ended = true;
        self.faults.push(match refusal {
            Refusal::Differs(sent, wanted) => {
                let (sender, me) = (self.members[rank], self.members[self.me]);
                let reason = format!("disagree on a message with tag {tag}: rank {sender} sent {sent}, and rank {me} asked for {wanted}");
                Fault::proof(ErrorKind::Mismatch, vec![self.me, rank], reason)
            }
            Refusal::NoMemory => {
                let reason = format!("has no memory for a message of {bytes} bytes");
                Fault::proof(ErrorKind::System, vec![self.me], reason)
            }
        });
    }

    /// The sender and header of a receive's message, once all of that is in its buffer.
    pub fn received(&mut self, id: u64) -> Option<(usize, Header)> {
        let found = self.receives.get(&id)?.matched?;
        let message = self.message(found);
        (message.is_whole() && message.placed == Some(message.filled))
            .then_some((found.0, message.header))
    }

    /// Forgets a receive that is complete, and gives back its buffer.
    pub fn finish_receive(&mut self, id: u64) -> Option<Box<dyn OwnedSink>> {
        let Receive { matched, sink, .. } = self.receives.remove(&id)?;
        let (rank, found) = matched?;
        self.peer(rank).messages.remove(&found);
        self.balance -= 1;
        sink
    }

    /// Withdraws a receive, and gives back its buffer. A message that it had matched is there for the
    /// next. The bytes come back out of the buffer, so its user must have had no chance to change them.
    pub fn cancel_receive(
        &mut self,
        id: u64,
        lent: Option<&mut dyn Sink>,
    ) -> Option<Box<dyn OwnedSink>> {
        let Receive { pattern, matched, mut sink, .. } = self.receives.remove(&id)?;
        self.posted.remove(&(pattern, id));
        let Some(found @ (rank, number)) = matched else { return sink };
        let message = self.message(found);
        if let Some(placed) = message.placed.take().filter(|&placed| placed > 0) {
            if let Err(refusal) = message.make_spill() {
                self.refuse(found, refusal);
                return sink;
            }
            let bytes = sink.as_mut().map(|sink| sink.bytes()).or(lent.map(Sink::bytes));
            let bytes = bytes.expect("a receive that has taken bytes has a buffer");
            message.spill[..placed].copy_from_slice(&bytes[..placed]);
        }
        message.receive = None;
        if let Some(message) = self.peer(rank).messages.remove(&number) {
            self.file(rank, number, message);
        }
        self.kicks = true;
        sink
    }

    pub fn post_send(&mut self, to: usize, header: Header, source: Option<Box<dyn Source>>) -> u64 {
        let id = self.new_id();
        self.sends
            .insert(id, Send { header, sent: 0, source, is_done: false, is_abandoned: false });
        self.peer(to).sends.push_back(id);
        self.balance += 1;
        id
    }

    /// Lets go of a send, and gives back its buffer unless that is still needed. One that has begun
    /// goes on, from a copy if its bytes were only `lent`.
    pub fn abandon_send(
        &mut self,
        id: u64,
        to: usize,
        lent: Option<&[u8]>,
    ) -> Option<Box<dyn Source>> {
        let send = self.sends.get_mut(&id)?;
        if send.is_done || self.is_closed {
            return self.sends.remove(&id)?.source;
        }
        let copy = lent.filter(|_| send.sent > 0).map(|lent| {
            zeroed(lent.len()).map(|mut copy: Vec<u8>| {
                copy.copy_from_slice(lent);
                Box::new(copy) as Box<dyn Source>
            })
        });
        match copy {
            Some(None) => self.faults.push(Fault::proof(
                ErrorKind::System,
                vec![self.me],
                "has no memory for the rest of a message".into(),
            )),
            Some(copy) => (send.source, send.is_abandoned, self.kicks) = (copy, true, true),
            None if send.source.is_some() => send.is_abandoned = true,
            None => {
                self.sends.remove(&id);
                self.peer(to).sends.retain(|&other| other != id);
                (self.balance, self.kicks) = (self.balance - 1, true);
            }
        }
        None
    }

    /// Takes a message from this rank to itself, if there is room or a receive for it.
    pub fn keep(&mut self, header: Header, bytes: &[u8]) -> bool {
        let fits = self.held + OVERHEAD + bytes.len() <= UNEXPECTED_LIMIT
            || self.taker(self.me, header.tag).is_some();
        let Some(mut spill) = fits.then(|| zeroed(bytes.len())).flatten() else { return false };
        spill.copy_from_slice(bytes);
        let id = self.new_id();
        self.file(
            self.me,
            id,
            Message { header, receive: None, filled: bytes.len(), placed: None, spill },
        );
        self.balance += 1;
        true
    }

    /// Whether the link from `rank` must be read beyond the limit, to get at a later message.
    pub fn must_read_on(&self, rank: usize) -> bool {
        let fits = |(pattern, _): &(Pattern, u64)| pattern.from.is_none_or(|from| from == rank);
        self.limit_gives_way && self.posted.iter().any(fits)
    }

    /// Gives an unexpected message room, if it has none and the limit allows, or if it is `forced`.
    pub fn make_room(&mut self, found: (usize, u64), forced: bool) -> bool {
        let room = UNEXPECTED_LIMIT.saturating_sub(self.held) as u64;
        let message = self.message(found);
        if message.spill.is_empty() && (forced || message.header.bytes <= room) {
            match message.make_spill().map(|()| message.spill.len()) {
                Ok(length) => self.held += length,
                Err(refusal) => self.refuse(found, refusal),
            }
        }
        !self.message(found).spill.is_empty()
    }

    /// Lets any caller read on from `rank`, past a message whose own caller has yet to take it.
    pub fn clear_the_way(&mut self, rank: usize) {
        let receive = self.find(rank).and_then(|peer| peer.messages.get(&peer.arriving?)?.receive);
        receive
            .and_then(|id| self.receives.get_mut(&id))
            .into_iter()
            .for_each(|it| it.is_attended = false);
    }

    /// The tags of a few unexpected messages from `ranks`.
    pub fn unexpected_tags(&self, ranks: &[usize]) -> Vec<u32> {
        let peers = ranks.iter().filter_map(|&rank| self.peers.get(rank)?.as_ref());
        let tags =
            peers.flat_map(|peer| peer.unexpected.iter().rev().map_while(|it| it.0).take(64));
        BTreeSet::from_iter(tags).into_iter().take(4).collect()
    }
}
