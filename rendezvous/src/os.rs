//! What the standard library does not offer.

use std::fs::File;
use std::io;

#[cfg(all(unix, any(feature = "http", feature = "hdfs")))]
pub(crate) use allhands_transports::host::spawn_quiet;

/// Starts a thread. There are no signals to block here.
#[cfg(all(not(unix), any(feature = "http", feature = "hdfs")))]
pub(crate) fn spawn_quiet<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<std::thread::JoinHandle<T>> {
    std::thread::Builder::new().name(name.to_owned()).spawn(work)
}

/// Unlike a drop, this reports the error of a file system that uploads on closing.
#[cfg(unix)]
#[allow(unsafe_code)]
pub(crate) fn close(file: File) -> io::Result<()> {
    // SAFETY: the file gives up its descriptor, so nothing else uses or closes it.
    match unsafe { libc::close(std::os::fd::IntoRawFd::into_raw_fd(file)) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(not(unix))]
pub(crate) fn close(_: File) -> io::Result<()> {
    Ok(())
}
