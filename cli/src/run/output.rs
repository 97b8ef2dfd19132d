//! Passes a rank's output on in whole lines, so that no two ranks share one.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use tokio::sync::oneshot;

/// A longer line is broken, to bound memory. One read of this size also empties any pipe.
const LONGEST_LINE: usize = 1 << 20;
const LOOK_UP_EVERY: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };

/// A thread that copies one stream. It blocks while the reader of our own output is slow, which
/// holds the rank back and leaves the launcher free.
pub struct Relay {
    cut_off: Arc<AtomicBool>,
    done: Option<oneshot::Receiver<()>>,
}

impl Relay {
    /// Returns the relay, and the end that the rank writes to.
    pub fn start(
        prefix: &str,
        sink: impl Write + Send + 'static,
    ) -> io::Result<(Self, PipeWriter)> {
        let (source, writer) = io::pipe()?;
        let (cut_off, (finished, done)) = (Arc::new(AtomicBool::new(false)), oneshot::channel());
        let lines = Lines { prefix: prefix.to_owned(), unfinished: Vec::new(), sink };
        let flag = Arc::clone(&cut_off);
        thread::Builder::new().name("relay".to_owned()).spawn(move || {
            // If our output is closed, so is the rank's now, as in any pipeline.
            let _ = copy(source, lines, &flag);
            let _ = finished.send(());
        })?;
        Ok((Self { cut_off, done: Some(done) }, writer))
    }

    /// Ends the copy after what is in the pipe now, even if some process still holds it open.
    pub fn cut_off(&self) {
        self.cut_off.store(true, Ordering::Release);
    }

    /// Waits until everything has been passed on. Cancel safe.
    pub async fn drained(&mut self) {
        if let Some(done) = &mut self.done {
            let _ = done.await;
            self.done = None;
        }
    }
}

fn copy(
    mut source: PipeReader,
    mut lines: Lines<impl Write>,
    cut_off: &AtomicBool,
) -> io::Result<()> {
    let (mut buffer, mut last) = (vec![0; LONGEST_LINE], false);
    while !last {
        last = cut_off.load(Ordering::Acquire);
        let mut watched = [PollFd::new(&source, PollFlags::IN)];
        if rustix::io::retry_on_intr(|| poll(&mut watched, Some(&LOOK_UP_EVERY)))? > 0 {
            match source.read(&mut buffer)? {
                0 => break,
                length => lines.push(&buffer[..length])?,
            }
        }
    }
    if lines.unfinished.is_empty() { Ok(()) } else { lines.push(b"\n") }
}

struct Lines<W> {
    prefix: String,
    unfinished: Vec<u8>,
    sink: W,
}

impl<W: Write> Lines<W> {
    fn push(&mut self, bytes: &[u8]) -> io::Result<()> {
        let mut ready = Vec::new();
        for &byte in bytes {
            // A progress bar ends each of its states with a bare carriage return.
            if byte != b'\n' && self.unfinished.last() == Some(&b'\r') {
                self.finish_line(&mut ready);
            } else if byte != b'\n' && self.unfinished.len() >= LONGEST_LINE {
                self.unfinished.push(b'\n');
                self.finish_line(&mut ready);
            }
            self.unfinished.push(byte);
            if byte == b'\n' {
                self.finish_line(&mut ready);
            }
        }
        // Both streams may lead to one pipe, which interleaves long writes.
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock();
        self.sink.write_all(&ready)?;
        self.sink.flush()
    }

    fn finish_line(&mut self, ready: &mut Vec<u8>) {
        ready.extend_from_slice(self.prefix.as_bytes());
        ready.append(&mut self.unfinished);
    }
}
