//! A wake-up between the threads of one process.

use crate::tcp;
use std::{
    io,
    os::{
        fd::{AsRawFd, RawFd},
        unix::net::UnixStream,
    },
};

/// Ends a park from another thread. A ring that comes before the park ends it too.
#[derive(Debug)]
pub struct Bell {
    ringer: UnixStream,
    listener: UnixStream,
}

impl Bell {
    /// Makes a silent bell.
    pub fn new() -> io::Result<Self> {
        let (ringer, listener) = UnixStream::pair()?;
        ringer.set_nonblocking(true)?;
        listener.set_nonblocking(true)?;
        Ok(Self { ringer, listener })
    }

    /// Wakes the waiter.
    pub fn ring(&self) {
        // A full socket is already ringing.
        let _ = tcp::send_now(&self.ringer, &[1]);
    }

    pub(crate) fn descriptor(&self) -> RawFd {
        self.listener.as_raw_fd()
    }

    pub(crate) fn silence(&self) {
        let _ = rustix::io::read(&self.listener, &mut [0; 256]);
    }
}
