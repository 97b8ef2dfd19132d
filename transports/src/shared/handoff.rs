//! Passing a segment to the other ranks of the host.
//!
//! The memory is a sealed memfd and the socket has an abstract name, so a kill leaves nothing in
//! any file system, and the size of `/dev/shm` does not matter.

use super::{Segment, segment::Geometry};
use rustix::{
    event::{EventfdFlags, eventfd},
    fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, ftruncate, memfd_create},
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
    },
};
use std::{
    io::{self, ErrorKind, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, OwnedFd},
    time::Duration,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::{UnixListener, UnixStream},
};

/// Names an offer, with its first half, and proves the right to take it, with the second.
pub type Ticket = [u8; 32];

/// Linux passes at most 253 descriptors in one message.
const BATCH: usize = 128;
/// Guests are served in turn, so one that stalls must not hold up the rest for good.
const TURN: Duration = Duration::from_secs(10);

/// A new segment, which its first member holds out to the others.
#[derive(Debug)]
pub struct Offer {
    ticket: Ticket,
    listener: UnixListener,
    /// The memory, then each member's doorbell.
    descriptors: Vec<OwnedFd>,
}

impl Offer {
    /// Makes a segment for `members` ranks. `ticket` must be random.
    pub fn new(ticket: Ticket, members: usize) -> io::Result<Self> {
        let memory = memfd_create("allhands", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&memory, Geometry::new(members).length() as u64)?;
        fcntl_add_seals(&memory, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let mut descriptors = vec![memory];
        for _ in 0..members {
            descriptors.push(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        }
        Ok(Self { ticket, listener: UnixListener::bind(address(&ticket))?, descriptors })
    }

    /// The first member's view.
    pub fn segment(&self) -> io::Result<Segment> {
        open(self.descriptors.iter().map(OwnedFd::try_clone).collect::<io::Result<_>>()?, 0)
    }

    /// Serves guests until it is dropped, or can accept no more.
    pub async fn serve(&self) {
        while let Ok((guest, _)) = self.listener.accept().await {
            // A guest that is refused uses TCP.
            let _ = tokio::time::timeout(TURN, self.hand_over(guest)).await;
        }
    }

    async fn hand_over(&self, mut guest: UnixStream) -> io::Result<()> {
        same_user(&guest)?;
        let mut shown = Ticket::default();
        guest.read_exact(&mut shown).await?;
        if shown != self.ticket {
            return Err(ErrorKind::PermissionDenied.into());
        }
        for batch in self.descriptors.chunks(BATCH) {
            let batch: Vec<_> = batch.iter().map(AsFd::as_fd).collect();
            let send = || {
                let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(BATCH))];
                let mut rights = SendAncillaryBuffer::new(&mut space);
                rights.push(SendAncillaryMessage::ScmRights(&batch));
                Ok(sendmsg(&guest, &[IoSlice::new(&[0])], &mut rights, SendFlags::NOSIGNAL)?)
            };
            guest.async_io(Interest::WRITABLE, send).await?;
            // Descriptors in flight count against the user's limit, so wait for the receipt.
            guest.read_u8().await?;
        }
        Ok(())
    }
}

/// Takes up an offer as member `me` of `members`. Success is what "on the same host" means.
pub async fn fetch(ticket: Ticket, me: usize, members: usize) -> io::Result<Segment> {
    let mut host = UnixStream::connect(address(&ticket)).await?;
    same_user(&host)?;
    host.write_all(&ticket).await?;
    let mut descriptors = Vec::new();
    while descriptors.len() <= members {
        let expected = (descriptors.len() + BATCH).min(members + 1);
        let receive = || {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(BATCH))];
            let mut rights = RecvAncillaryBuffer::new(&mut space);
            recvmsg(&host, &mut [IoSliceMut::new(&mut [0])], &mut rights, RecvFlags::CMSG_CLOEXEC)?;
            for message in rights.drain() {
                if let RecvAncillaryMessage::ScmRights(batch) = message {
                    descriptors.extend(batch);
                }
            }
            Ok(())
        };
        host.async_io(Interest::READABLE, receive).await?;
        if descriptors.len() != expected {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        host.write_u8(0).await?;
    }
    open(descriptors, me)
}

fn open(mut descriptors: Vec<OwnedFd>, me: usize) -> io::Result<Segment> {
    let memory = descriptors.remove(0);
    let length = Geometry::new(descriptors.len()).length();
    // Touching a page past the file's end would raise SIGBUS.
    let sealed = fcntl_get_seals(&memory)?.contains(SealFlags::SHRINK);
    if !sealed || fstat(&memory)?.st_size as u64 != length as u64 {
        return Err(ErrorKind::InvalidData.into());
    }
    Segment::map(&memory, descriptors, me)
}

fn same_user(peer: &UnixStream) -> io::Result<()> {
    let same = peer.peer_cred()?.uid() == crate::host::user();
    same.then_some(()).ok_or(ErrorKind::PermissionDenied.into())
}

fn address(ticket: &Ticket) -> String {
    let name = ticket[..16].iter().fold(0, |name, &byte| name << 8 | u128::from(byte));
    format!("\0allhands-{name:032x}")
}
