//! Tagged messages, on links of their own.
//!
//! A message is a 16-byte envelope and its bytes. One that nobody has asked for yet waits in the
//! sender's inbox here, whole or in part. TCP links are dialled on first use. If both ends dial at
//! once, each sends on the link that it had first, so order is kept.

mod inbox;

pub use inbox::fuzz;
pub(crate) use inbox::{Envelope, Letter};

use crate::{
    monitor::{Evidence, Watch},
    progress::{Fault, Flow},
    runtime::Service,
};
use allhands_transports::{Interest, Link, Waiter, tcp};
use inbox::Inbox;
use parking_lot::Mutex;
use std::sync::{Arc, Weak};
use tokio::{io::AsyncReadExt, net::TcpStream};

/// How much of what nobody has asked for a rank holds, over all senders.
pub(crate) const UNASKED: usize = 64 << 20;

pub(crate) struct Post {
    inboxes: Vec<Inbox>,
    /// The peers that have a link, or have had a message.
    known: Vec<usize>,
    /// Counts against [`UNASKED`].
    held: usize,
    /// Where the next search of all senders starts, so that none is starved.
    turn: usize,
    /// A sender waits on a full pipe that the limit kept from being emptied.
    pressed: bool,
}

impl Post {
    pub fn start(watch: &Arc<Watch>) -> Arc<Mutex<Self>> {
        let inboxes = watch.roster.members.iter().map(|_| Inbox::default()).collect();
        let post = Arc::new(Mutex::new(Self {
            inboxes,
            known: vec![watch.rank],
            held: 0,
            turn: 0,
            pressed: false,
        }));
        let (mut visitors, weak, watching) = (
            watch.endpoint.open(watch.door(Service::Messages)),
            Arc::downgrade(&post),
            watch.clone(),
        );
        watch.spawn(async move {
            loop {
                let (peer, stream) = visitors.next().await;
                if peer < watching.roster.members.len() && peer != watching.rank {
                    deliver(&weak, &watching, peer, stream, true);
                }
            }
        });
        post
    }

    pub fn add_link(&mut self, peer: usize, link: Link) {
        if !self.known.contains(&peer) {
            self.known.push(peer);
        }
        self.inboxes[peer].add_link(link);
    }

    /// The link to send on. If there is none yet, it is dialled, and the bell rings when it is there.
    #[inline]
    pub fn outlet(
        &mut self,
        peer: usize,
        post: &Arc<Mutex<Self>>,
        watch: &Arc<Watch>,
    ) -> Option<&mut Link> {
        let inbox = &mut self.inboxes[peer];
        if inbox.outlet().is_none() && !std::mem::replace(&mut inbox.dialling, true) {
            watch.spawn(dial(Arc::downgrade(post), watch.clone(), peer));
        }
        inbox.outlet()
    }

    /// Queues a message from this rank to itself, if there is room.
    pub fn keep(&mut self, me: usize, letter: Letter) -> bool {
        let fits = self.held + letter.weight() <= UNASKED + Letter::OVERHEAD;
        if fits {
            self.put_back(me, letter);
        }
        fits
    }

    /// Takes the first message with `tag` from `from` or from anyone. If it is incomplete, the
    /// caller must [`read`](Self::read) the rest or [put it back](Self::put_back).
    #[inline]
    pub fn take(&mut self, from: Option<usize>, tag: u32) -> Flow<Option<(usize, Letter)>> {
        let Self { inboxes, known, held, turn, .. } = self;
        if let Some(peer) = from {
            return Ok(inboxes[peer].take(peer, tag, held)?.map(|letter| (peer, letter)));
        }
        for _ in 0..known.len() {
            *turn = (*turn + 1) % known.len();
            if let Some(letter) = inboxes[known[*turn]].take(known[*turn], tag, held)? {
                return Ok(Some((known[*turn], letter)));
            }
        }
        Ok(None)
    }

    /// Looks `spins` times for exactly this message, next in shared memory and in one cache line.
    #[inline]
    pub fn recv_line(
        &mut self,
        peer: usize,
        envelope: &Envelope,
        body: &mut [u8],
        spins: u32,
    ) -> bool {
        let Some(pipe) = self.inboxes[peer].untouched_pipe() else { return false };
        let mut look = |_| {
            let came = pipe.recv_line(bytemuck::bytes_of(envelope), body);
            if !came {
                std::hint::spin_loop();
            }
            came
        };
        (0..spins).any(&mut look)
    }

    /// Reads more of the message that was taken incomplete.
    #[inline]
    pub fn read(&mut self, peer: usize, rest: &mut [u8]) -> Flow<usize> {
        self.inboxes[peer].read_taken(rest).map_err(|error| Fault::link(peer, &error))
    }

    pub fn put_back(&mut self, peer: usize, letter: Letter) {
        self.held += letter.weight();
        self.inboxes[peer].put_back(letter);
    }

    /// Reads whatever has come, within the limit, so that its senders need not wait. Returns
    /// whether anything had.
    pub fn collect_unasked(&mut self) -> bool {
        self.collect(true)
    }

    /// The same for an idle rank, which looks at every pipe of its host only if one is full.
    pub fn relieve_senders(&mut self) -> bool {
        let pressed = self.known.iter().find_map(|&peer| match self.inboxes[peer].outlet() {
            Some(Link::Shared(pipe)) => Some(pipe.take_pressure()),
            _ => None,
        });
        let pressed = self.pressed || pressed == Some(true);
        let moved = self.collect(pressed);
        self.pressed = pressed && self.held >= UNASKED;
        moved
    }

    fn collect(&mut self, pipes_too: bool) -> bool {
        let mut moved = false;
        for &peer in &self.known {
            let inbox = &mut self.inboxes[peer];
            if pipes_too || inbox.outlet().is_some_and(|link| !link.is_shared()) {
                // A broken link is reported to whoever next asks for that sender.
                moved |= inbox.collect(None, &mut self.held).unwrap_or(false);
            }
        }
        moved
    }

    /// Whether nothing more can come from `peer`. `departed` must have been read before the last look.
    pub fn is_exhausted(&self, peer: usize, departed: bool) -> bool {
        self.inboxes[peer].is_exhausted(departed)
    }

    pub fn subscribe(&mut self, waiter: &mut Waiter, sending_to: Option<usize>) {
        for &peer in &self.known {
            if let Some(link) = self.inboxes[peer].outlet().filter(|_| sending_to == Some(peer)) {
                link.subscribe(waiter, Interest::Write);
            }
            self.inboxes[peer].subscribe(waiter, self.held);
        }
    }
}

async fn dial(post: Weak<Mutex<Post>>, watch: Arc<Watch>, peer: usize) {
    if let Ok(mut stream) = watch.dial(peer, Service::Messages).await
        && stream.read_u8().await.is_ok()
    {
        return deliver(&post, &watch, peer, stream, false);
    }
    // If the peer dialled too, it may have finished on its own link and left.
    let needed = post.upgrade().is_some_and(|post| {
        let inbox = &mut post.lock().inboxes[peer];
        inbox.dialling = inbox.outlet().is_none();
        inbox.dialling
    });
    if needed { watch.report(Evidence::Lost(peer)) } else { watch.bell.ring() }
}

/// The dialler waits for a receipt. So a rank that sends and exits has never used a link that the
/// receiver does not know of.
fn deliver(
    post: &Weak<Mutex<Post>>,
    watch: &Arc<Watch>,
    peer: usize,
    stream: TcpStream,
    receipt: bool,
) {
    let Some(post) = post.upgrade() else { return };
    let mut post = post.lock();
    if receipt {
        let _ = tcp::send_now(&stream, &[0]);
    } else {
        post.inboxes[peer].dialling = false;
    }
    if let Ok(stream) = tcp::Stream::new(stream) {
        watch.progress.gauges.lock().push((peer, stream.gauge()));
        post.add_link(peer, Link::Tcp(stream));
    }
    watch.bell.ring();
}
