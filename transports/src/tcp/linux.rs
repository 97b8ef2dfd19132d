//! What Linux tells of a socket's queues.
#![allow(unsafe_code)]

use socket2::SockRef;
use std::{io, net::TcpStream, os::fd::AsRawFd, time::Duration};

fn length(socket: &TcpStream, request: libc::Ioctl) -> libc::c_int {
    let mut bytes: libc::c_int = 0;
    // SAFETY: both requests write one int, and the descriptor is open.
    unsafe { libc::ioctl(socket.as_raw_fd(), request, &raw mut bytes) };
    bytes
}

pub fn unsent(socket: &TcpStream) -> libc::c_int {
    length(socket, libc::SIOCOUTQNSD as libc::Ioctl)
}

pub fn unacknowledged(socket: &TcpStream) -> libc::c_int {
    length(socket, libc::TIOCOUTQ)
}

/// Lets a reader of `socket` sleep until `bytes` have come, or the stream ends. Since Linux 5.10
/// a full buffer wakes it too.
pub fn readable_only_with(socket: &impl AsRawFd, bytes: usize) {
    let (bytes, length) = (bytes as libc::c_int, size_of::<libc::c_int>() as libc::socklen_t);
    let (level, value) = (libc::SOL_SOCKET, (&raw const bytes).cast());
    // SAFETY: the option reads one int, and the descriptor is open.
    unsafe { libc::setsockopt(socket.as_raw_fd(), level, libc::SO_RCVLOWAT, value, length) };
}

fn info(socket: &TcpStream) -> libc::tcp_info {
    let mut length = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: `tcp_info` holds only integers, and the kernel writes at most `length` bytes of it.
    unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let (level, into) = (libc::IPPROTO_TCP, (&raw mut info).cast());
        libc::getsockopt(socket.as_raw_fd(), level, libc::TCP_INFO, into, &raw mut length);
        info
    }
}

/// Zero before Linux 5.4, which does not say.
pub fn window_left(socket: &TcpStream) -> usize {
    let in_flight = unacknowledged(socket);
    info(socket).tcpi_snd_wnd.saturating_sub(in_flight as u32) as usize
}

pub fn round_trip(socket: &TcpStream) -> Duration {
    let least = info(socket).tcpi_min_rtt;
    Duration::from_micros(if least == u32::MAX { 0 } else { least.into() })
}

pub fn unanswered_for(socket: &TcpStream) -> Option<Duration> {
    const ESTABLISHED: u8 = 1;
    let info = info(socket);
    (info.tcpi_state == ESTABLISHED && (info.tcpi_retransmits > 0 || info.tcpi_probes > 0))
        .then(|| Duration::from_millis(info.tcpi_last_ack_recv.into()))
}

pub fn writable_only_when_empty(socket: &TcpStream, on: bool) -> io::Result<()> {
    // Zero restores the system's default.
    SockRef::from(socket).set_tcp_notsent_lowat(on.into())
}
