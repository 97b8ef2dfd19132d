//! What Linux tells of a socket's queues. A sandbox such as gVisor refuses some of these queries,
//! and leaves fields of `TCP_INFO` zero.
#![allow(unsafe_code)]

use socket2::SockRef;
use std::{io, net::TcpStream, os::fd::AsRawFd, time::Duration};

// The states of a connection, from `netinet/tcp.h`.
const ESTABLISHED: u8 = 1;
const FIN_WAIT2: u8 = 5;
const TIME_WAIT: u8 = 6;
const CLOSE: u8 = 7;

fn length(socket: &TcpStream, request: libc::Ioctl) -> io::Result<usize> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: both requests write one int, and the descriptor is open.
    match unsafe { libc::ioctl(socket.as_raw_fd(), request, &raw mut bytes) } {
        0 => Ok(bytes as usize),
        _ => Err(io::Error::last_os_error()),
    }
}

pub fn is_all_sent(socket: &TcpStream) -> io::Result<bool> {
    Ok(length(socket, libc::SIOCOUTQNSD as libc::Ioctl)? == 0)
}

pub fn unacknowledged(socket: &TcpStream) -> io::Result<usize> {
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

fn info(socket: &TcpStream) -> io::Result<libc::tcp_info> {
    let mut length = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: `tcp_info` holds only integers, and the kernel writes at most `length` bytes of it.
    unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let (level, into) = (libc::IPPROTO_TCP, (&raw mut info).cast());
        match libc::getsockopt(socket.as_raw_fd(), level, libc::TCP_INFO, into, &raw mut length) {
            0 => Ok(info),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// Whether the peer's host has acknowledged the FIN of a socket that was shut down for writing.
pub fn is_end_acknowledged(socket: &TcpStream) -> io::Result<bool> {
    Ok(matches!(info(socket)?.tcpi_state, FIN_WAIT2 | TIME_WAIT | CLOSE))
}

/// How many more bytes are sure to fit the peer's window. That is none before Linux 5.4, which does
/// not report the window.
pub fn window_left(socket: &TcpStream) -> io::Result<usize> {
    let in_flight = unacknowledged(socket)?;
    Ok((info(socket)?.tcpi_snd_wnd as usize).saturating_sub(in_flight))
}

pub fn round_trip(socket: &TcpStream) -> Option<Duration> {
    match info(socket).ok()?.tcpi_min_rtt {
        // The kernel lacks the field, or has no sample yet.
        0 | u32::MAX => None,
        least => Some(Duration::from_micros(least.into())),
    }
}

pub fn unanswered_for(socket: &TcpStream) -> Option<Duration> {
    let info = info(socket).ok()?;
    (info.tcpi_state == ESTABLISHED && (info.tcpi_retransmits > 0 || info.tcpi_probes > 0))
        .then(|| Duration::from_millis(info.tcpi_last_ack_recv.into()))
}

pub fn writable_only_when_empty(socket: &TcpStream, on: bool) -> io::Result<()> {
    // Zero restores the system's default.
    SockRef::from(socket).set_tcp_notsent_lowat(on.into())
}
