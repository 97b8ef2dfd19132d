//! A wake-up for a parked thread or task.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

/// Ends a park. A wake-up that comes before the park ends it too. On Linux it can be passed to
/// another process.
#[derive(Debug)]
pub struct Waker {
    descriptor: OwnedFd,
    #[cfg(not(target_os = "linux"))]
    writer: OwnedFd,
}

impl Waker {
    /// Makes one that has not been woken.
    pub fn new() -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        {
            use rustix::event::{EventfdFlags, eventfd};
            Ok(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?.into())
        }
        #[cfg(not(target_os = "linux"))]
        {
            let (reader, writer) = io::pipe()?;
            rustix::io::ioctl_fionbio(&reader, true)?;
            rustix::io::ioctl_fionbio(&writer, true)?;
            Ok(Self { descriptor: reader.into(), writer: writer.into() })
        }
    }

    /// Ends the current park, or the next.
    pub fn wake(&self) {
        #[cfg(target_os = "linux")]
        let writer = &self.descriptor;
        #[cfg(not(target_os = "linux"))]
        let writer = &self.writer;
        // One that is too full to write to is awake already.
        let _ = rustix::io::write(writer, &1u64.to_ne_bytes());
    }

    pub(crate) fn reset(&self) {
        let _ = rustix::io::read(&self.descriptor, &mut [0; 256]);
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

#[cfg(target_os = "linux")]
impl From<OwnedFd> for Waker {
    fn from(descriptor: OwnedFd) -> Self {
        Self { descriptor }
    }
}
