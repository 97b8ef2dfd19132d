//! What has come from one sender.

use super::UNASKED;
use crate::{
    progress::{Fault, Flow},
    reduce::TypeTag,
};
use allhands_transports::{Interest, Link, Waiter, shared::Pipe};
use bytemuck::{Pod, Zeroable, bytes_of_mut};
use std::{collections::VecDeque, io, ops::Range};

/// A short read fetches this much, so that an envelope and a short message take one system call.
const READ_AHEAD: usize = 512;
/// Unasked bytes are read this many at a time.
const CHUNK: usize = 64 << 10;
/// A sender may have this many envelopes here even when the limit is reached, so that a message
/// which is asked for gets past other senders' that are not.
const ENVELOPES: usize = 16;

#[derive(Debug, Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Envelope {
    pub tag: u32,
    pub element: TypeTag,
    pub bytes: u64,
}

pub(crate) struct Letter {
    pub envelope: Envelope,
    /// As much as has come.
    pub bytes: Vec<u8>,
}

impl Letter {
    pub const OVERHEAD: usize = 64;

    pub fn weight(&self) -> usize {
        Self::OVERHEAD + self.bytes.len()
    }

    fn missing(&self) -> u64 {
        self.envelope.bytes - self.bytes.len() as u64
    }
}

#[derive(Default)]
pub(super) struct Inbox {
    stream: Stream,
    /// Only the last can be incomplete.
    letters: VecDeque<Letter>,
    /// The next envelope, and how much of it has come.
    next: (Envelope, usize),
    /// How many bytes are still to come of a letter that a receiver has taken.
    taken: u64,
    pub dialling: bool,
}

/// The links to one peer, of which it sends on one.
#[derive(Default)]
struct Stream {
    /// Each with whether it has ended.
    links: Vec<(Link, bool)>,
    ahead: Vec<u8>,
    unread: Range<usize>,
}

impl Stream {
    /// An ended link gives no bytes and no error, because it matters only if more was expected.
    #[inline]
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        for (link, ended) in self.links.iter_mut().filter(|(_, ended)| !ended) {
            if !self.unread.is_empty() {
                break;
            }
            let direct = target.len() >= READ_AHEAD;
            match link.recv(&mut [], if direct { target } else { &mut self.ahead }) {
                Ok(0) => {}
                Ok(moved) if direct => return Ok(moved),
                Ok(moved) => self.unread = 0..moved,
                Err(error) if link.is_shared() => return Err(error),
                Err(_) => *ended = true,
            }
        }
        let moved = self.unread.len().min(target.len());
        target[..moved].copy_from_slice(&self.ahead[self.unread.start..][..moved]);
        self.unread.start += moved;
        Ok(moved)
    }
}

impl Inbox {
    pub fn add_link(&mut self, link: Link) {
        self.stream.ahead.resize(READ_AHEAD, 0);
        self.stream.links.push((link, false));
    }

    #[inline]
    pub fn outlet(&mut self) -> Option<&mut Link> {
        self.stream.links.first_mut().map(|(link, _)| link)
    }

    /// The link in shared memory, if all that has come is still in it.
    #[inline]
    pub fn untouched_pipe(&mut self) -> Option<&mut Pipe> {
        let untouched =
            self.letters.is_empty() && self.next.1 == 0 && self.stream.unread.is_empty();
        match self.outlet() {
            Some(Link::Shared(pipe)) if untouched => Some(pipe),
            _ => None,
        }
    }

    #[inline]
    pub fn take(&mut self, peer: usize, tag: u32, held: &mut usize) -> Flow<Option<Letter>> {
        let find = |letters: &VecDeque<Letter>, from| {
            letters.range(from..).position(|it: &Letter| it.envelope.tag == tag).map(|at| from + at)
        };
        let (mut found, looked) = (find(&self.letters, 0), self.letters.len());
        if found.is_none()
            && self.collect(Some(tag), held).map_err(|error| Fault::link(peer, &error))?
        {
            found = find(&self.letters, looked);
        }
        let Some(letter) = found.and_then(|at| self.letters.remove(at)) else { return Ok(None) };
        *held -= letter.weight();
        self.taken = letter.missing();
        Ok(Some(letter))
    }

    #[inline]
    pub fn read_taken(&mut self, rest: &mut [u8]) -> io::Result<usize> {
        self.stream.read(rest).inspect(|&moved| self.taken -= moved as u64)
    }

    pub fn put_back(&mut self, letter: Letter) {
        self.taken = 0;
        self.letters.push_back(letter);
    }

    fn has_room(&self, held: usize) -> bool {
        held < UNASKED + Letter::OVERHEAD
            || (self.letters.len() < ENVELOPES
                && self.letters.back().is_none_or(|last| last.missing() == 0))
    }

    /// Reads into letters until nothing more has come, the limit is reached, or an envelope has the
    /// `wanted` tag. Returns whether it read anything.
    #[inline]
    pub fn collect(&mut self, wanted: Option<u32>, held: &mut usize) -> io::Result<bool> {
        let mut any = false;
        while self.taken == 0 && self.has_room(*held) {
            let moved = match self.letters.back_mut().filter(|last| last.missing() > 0) {
                Some(last) => {
                    let (had, room) =
                        (last.bytes.len(), CHUNK.min(UNASKED + Letter::OVERHEAD - *held));
                    last.bytes.resize(had + last.missing().min(room as u64) as usize, 0);
                    let moved = self.stream.read(&mut last.bytes[had..]);
                    last.bytes.truncate(had + moved.as_ref().unwrap_or(&0));
                    *held += last.bytes.len() - had;
                    moved?
                }
                None => {
                    let (envelope, filled) = &mut self.next;
                    let moved = self.stream.read(&mut bytes_of_mut(envelope)[*filled..])?;
                    *filled = (*filled + moved) % size_of::<Envelope>();
                    if moved > 0 && *filled == 0 {
                        self.letters.push_back(Letter { envelope: *envelope, bytes: Vec::new() });
                        *held += Letter::OVERHEAD;
                        if wanted == Some(envelope.tag) {
                            return Ok(true);
                        }
                    }
                    moved
                }
            };
            if moved == 0 {
                break;
            }
            any = true;
        }
        Ok(any)
    }

    pub fn is_exhausted(&self, departed: bool) -> bool {
        match &self.stream.links[..] {
            [] => departed && !self.dialling,
            [(link, _)] if link.is_shared() => departed,
            links => !self.dialling && links.iter().all(|(_, ended)| *ended),
        }
    }

    pub fn subscribe(&self, waiter: &mut Waiter, held: usize) {
        for (link, ended) in &self.stream.links {
            if !ended && (self.taken > 0 || self.has_room(held)) {
                link.subscribe(waiter, Interest::Read);
            }
        }
    }
}

/// Reads arbitrary bytes as a sender's stream, which must not panic or hold more than has come.
pub fn fuzz(bytes: &[u8]) {
    let stream = Stream { links: Vec::new(), ahead: bytes.to_vec(), unread: 0..bytes.len() };
    let (mut inbox, mut held) = (Inbox { stream, ..Inbox::default() }, 0);
    for tag in 0..4 {
        if let Ok(Some(letter)) = inbox.take(0, tag, &mut held)
            && letter.missing() > 0
        {
            held += letter.weight();
            inbox.put_back(letter);
        }
    }
    assert!(inbox.collect(None, &mut held).is_ok());
    assert_eq!(held, inbox.letters.iter().map(Letter::weight).sum::<usize>());
    assert!(held <= bytes.len() * Letter::OVERHEAD / size_of::<Envelope>());
}
