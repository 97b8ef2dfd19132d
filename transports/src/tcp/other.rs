//! What other systems tell of a socket's queues. Only Apple's tell enough to settle.
#![allow(unsafe_code)]

use rustix::event::PollFlags;
use std::{io, net::TcpStream, os::fd::AsRawFd, time::Duration};

/// One if anything is unsent. There is no count, only readiness below a mark, and the lowest mark
/// overlooks a single byte.
pub fn unsent(socket: &TcpStream) -> libc::c_int {
    if unacknowledged(socket) == 0 || writable_only_when_empty(socket, true).is_err() {
        return 0;
    }
    let is_empty = super::is_ready(socket, PollFlags::OUT);
    let _ = writable_only_when_empty(socket, !is_empty);
    (!is_empty).into()
}

#[cfg(target_vendor = "apple")]
pub fn unacknowledged(socket: &TcpStream) -> libc::c_int {
    let (mut bytes, mut length) = (0 as libc::c_int, size_of::<libc::c_int>() as libc::socklen_t);
    let (level, into) = (libc::SOL_SOCKET, (&raw mut bytes).cast());
    // SAFETY: the option writes one int, and the descriptor is open.
    unsafe { libc::getsockopt(socket.as_raw_fd(), level, libc::SO_NWRITE, into, &raw mut length) };
    bytes
}

#[cfg(target_vendor = "apple")]
pub fn writable_only_when_empty(socket: &TcpStream, on: bool) -> io::Result<()> {
    /// From `netinet/tcp.h`. Zero turns it off.
    const TCP_NOTSENT_LOWAT: libc::c_int = 0x201;
    let (mark, length) = (libc::c_int::from(on), size_of::<libc::c_int>() as libc::socklen_t);
    let (level, value) = (libc::IPPROTO_TCP, (&raw const mark).cast());
    // SAFETY: the option reads one int, and the descriptor is open.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), level, TCP_NOTSENT_LOWAT, value, length) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(not(target_vendor = "apple"))]
pub fn unacknowledged(_: &TcpStream) -> libc::c_int {
    0
}

#[cfg(not(target_vendor = "apple"))]
pub fn writable_only_when_empty(_: &TcpStream, _: bool) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Does nothing on this system.
pub fn readable_only_with(_: &impl AsRawFd, _: usize) {}

pub fn round_trip(_: &TcpStream) -> Duration {
    Duration::ZERO
}

pub fn unanswered_for(_: &TcpStream) -> Option<Duration> {
    None
}

pub fn window_left(_: &TcpStream) -> usize {
    0
}
