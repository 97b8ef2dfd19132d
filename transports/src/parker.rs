//! Asking the kernel which links are ready, and sleeping until one is.

use crate::{Link, Waker};
use mio::unix::SourceFd;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::{
    future::poll_fn,
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
    task::Poll,
    time::Duration,
};
use tokio::{io::unix::AsyncFd, runtime::Handle};

/// What a link is waited on for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Interest {
    /// Bytes to receive.
    pub read: bool,
    /// Room to send.
    pub write: bool,
}

impl Interest {
    /// Both directions.
    pub const BOTH: Self = Self { read: true, write: true };

    fn flags(self) -> PollFlags {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, self.read);
        flags.set(PollFlags::OUT, self.write);
        flags
    }
}

/// A list of sockets to look at or sleep on. It holds no descriptor until a task parks.
///
/// A link that is subscribed must outlive the [`poll`](Self::poll) or [`park`](Self::park) that
/// follows. Otherwise that watches whatever has the descriptor's number by then.
#[derive(Debug)]
pub struct Parker {
    blocking: bool,
    reactor: Handle,
    subscribed: Vec<(RawFd, Interest)>,
    /// Whether one of those has taken bytes from its socket that are wanted. The kernel cannot tell.
    has_read_ahead: bool,
    polled: Vec<PollFd<'static>>,
    /// A poll set that holds sockets only during a park, so that no packet wakes a reactor while
    /// the caller spins.
    parking: Option<AsyncFd<mio::Poll>>,
}

impl Parker {
    /// A `blocking` one parks the thread. Any other parks the task, which `reactor` wakes, so the
    /// caller's executor can be of any kind.
    pub fn new(blocking: bool, reactor: Handle) -> Self {
        let (subscribed, polled) = Default::default();
        Self { blocking, reactor, subscribed, has_read_ahead: false, polled, parking: None }
    }

    /// Whether a park blocks the thread.
    #[inline]
    pub fn is_blocking(&self) -> bool {
        self.blocking
    }

    /// Makes ready to park on `links` links with no allocation and no new descriptor.
    pub fn reserve(&mut self, links: usize) -> io::Result<()> {
        self.subscribed.reserve((links + 2).saturating_sub(self.subscribed.len()));
        self.polled.reserve((links + 2).saturating_sub(self.polled.len()));
        if self.parking.is_none() && !self.blocking {
            let _inside = self.reactor.enter();
            let (set, readable) = (mio::Poll::new()?, tokio::io::Interest::READABLE);
            // SAFETY: the poll set owns its descriptor, and is never replaced.
            #[allow(unsafe_code)]
            let parking = unsafe { AsyncFd::register_with_interest(set, readable) }?;
            self.parking = Some(parking);
        }
        Ok(())
    }

    /// Adds `link` to the next poll or park. A pipe is left out, since its peer uses a [`Waker`].
    pub fn subscribe(&mut self, link: &Link, interest: Interest) {
        if let Link::Tcp(stream) = link
            && interest != Interest::default()
        {
            self.subscribed.push((stream.socket().as_raw_fd(), interest));
            self.has_read_ahead |= interest.read && stream.has_read_ahead();
        }
    }

    /// Looks at the subscribed links with one system call, and gives the answers.
    pub fn poll(&mut self) -> io::Result<Readiness<'_>> {
        let outcome = self.ask(Some(&Timespec::default()));
        self.subscribed.clear();
        self.has_read_ahead = false;
        outcome.map(|()| Readiness(&self.polled))
    }

    #[allow(unsafe_code)]
    fn ask(&mut self, limit: Option<&Timespec>) -> io::Result<()> {
        self.polled.clear();
        self.polled.extend(self.subscribed.iter().map(|&(descriptor, interest)| {
            // SAFETY: the number came from an open descriptor, and is only ever passed to poll(2),
            // which changes nothing and reports one that has been closed.
            let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
            PollFd::from_borrowed_fd(descriptor, interest.flags())
        }));
        match poll(&mut self.polled, limit) {
            Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Sleeps until a subscribed link is ready or one of `wakers` is woken, or for `limit`. It may also
    /// wake for no reason.
    pub async fn park(
        &mut self,
        wakers: [Option<&Waker>; 2],
        limit: Option<Duration>,
    ) -> io::Result<()> {
        let links = self.subscribed.len();
        let readable = Interest { read: true, write: false };
        let descriptors = wakers.iter().flatten().map(|waker| waker.as_fd().as_raw_fd());
        self.subscribed.extend(descriptors.map(|descriptor| (descriptor, readable)));
        let parked = Parked(self);
        if parked.0.has_read_ahead {
            parked.0.ask(Some(&Timespec::default()))?;
        } else if parked.0.blocking {
            parked.0.ask(limit.and_then(|limit| limit.try_into().ok()).as_ref())?;
        } else {
            parked.0.park_task(limit).await?;
            parked.0.ask(Some(&Timespec::default()))?;
        }
        let woken = wakers.iter().flatten().zip(&parked.0.polled[links..]);
        woken.filter(|(_, entry)| !entry.revents().is_empty()).for_each(|(waker, _)| waker.reset());
        Ok(())
    }

    async fn park_task(&mut self, limit: Option<Duration>) -> io::Result<()> {
        self.reserve(0)?;
        let Some(parking) = &self.parking else { return Ok(()) };
        for (descriptor, interest) in &self.subscribed {
            let interest = match (interest.read, interest.write) {
                (true, true) => mio::Interest::READABLE | mio::Interest::WRITABLE,
                (true, false) => mio::Interest::READABLE,
                (false, _) => mio::Interest::WRITABLE,
            };
            let registry = parking.get_ref().registry();
            registry.register(&mut SourceFd(descriptor), mio::Token(0), interest)?;
        }
        let mut timer = std::pin::pin!(limit.map(|limit| {
            let _inside = self.reactor.enter();
            tokio::time::sleep(limit)
        }));
        poll_fn(|context| {
            if timer.as_mut().as_pin_mut().is_some_and(|timer| timer.poll(context).is_ready()) {
                return Poll::Ready(Ok(()));
            }
            let mut ready = std::task::ready!(parking.poll_read_ready(context))?;
            ready.clear_ready();
            Poll::Ready(Ok(()))
        })
        .await
    }

    /// For a forked child, where a drop would take the poll set out of the parent's reactor.
    pub fn abandon(&mut self) {
        std::mem::forget(self.parking.take());
    }
}

/// Tidies up after a park, even one whose future is dropped.
struct Parked<'a>(&'a mut Parker);

impl Drop for Parked<'_> {
    fn drop(&mut self) {
        let Parker { subscribed, parking, has_read_ahead, .. } = &mut *self.0;
        *has_read_ahead = false;
        for (descriptor, _) in subscribed.drain(..) {
            if let Some(parking) = parking {
                let _ = parking.get_ref().registry().deregister(&mut SourceFd(&descriptor));
            }
        }
    }
}

/// The answers of a [`Parker::poll`], or by default of none.
#[derive(Debug, Clone, Copy, Default)]
pub struct Readiness<'a>(&'a [PollFd<'static>]);

impl Readiness<'_> {
    /// What is worth trying on `link`. Links must be asked about in the order of their
    /// subscriptions, and one that had none is worth trying both ways.
    #[inline]
    pub fn of(&mut self, link: &Link) -> Interest {
        match (self.0.split_first(), link) {
            (Some((entry, rest)), Link::Tcp(stream))
                if entry.as_fd().as_raw_fd() == stream.socket().as_raw_fd() =>
            {
                self.0 = rest;
                let ready =
                    |flag| entry.revents().intersects(flag | PollFlags::ERR | PollFlags::HUP);
                Interest {
                    read: ready(PollFlags::IN) || stream.has_read_ahead(),
                    write: ready(PollFlags::OUT),
                }
            }
            _ => Interest::BOTH,
        }
    }
}
