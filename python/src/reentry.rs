//! The way from our code into code written in Python, which closes before the interpreter ends.
//!
//! An older CPython then ends each other thread that asks for the GIL by unwinding its stack, and that
//! aborts the process if Rust frames are on it. PyO3 guards its own requests, but Python code makes one
//! every few milliseconds.

use pyo3::prelude::*;
use std::{
    cell::Cell,
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread::{self, ThreadId},
    time::{Duration, Instant},
};

/// How long an exit waits for such code to return. It may be blocked for good.
const PATIENCE: Duration = Duration::from_secs(1);

// The GIL orders all changes to these.
static CLOSED_BY: OnceLock<ThreadId> = OnceLock::new();
static VISITS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static OWN_VISITS: Cell<usize> = const { Cell::new(0) };
}

struct Visit;

impl Visit {
    /// A thread that is inside already may go deeper, so that it can finish.
    fn begin(_: Python<'_>) -> Option<Self> {
        let depth = OWN_VISITS.get();
        if depth == 0 && CLOSED_BY.get().is_some_and(|&it| it != thread::current().id()) {
            return None;
        }
        OWN_VISITS.set(depth + 1);
        VISITS.fetch_add(1, Relaxed);
        Some(Self)
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        OWN_VISITS.set(OWN_VISITS.get() - 1);
        VISITS.fetch_sub(1, Relaxed);
    }
}

/// Runs `code` on a thread of Python's. Once the way is closed, the thread sleeps for good instead.
pub fn run<T>(py: Python<'_>, code: impl FnOnce() -> T) -> T {
    loop {
        if let Some(_visit) = Visit::begin(py) {
            return code();
        }
        py.detach(thread::park);
    }
}

/// Takes the GIL and runs `code`, unless the way is closed.
pub fn attach<T>(code: impl FnOnce(Python<'_>) -> T) -> Option<T> {
    Python::try_attach(|py| Visit::begin(py).map(|_visit| code(py))).flatten()
}

/// Closes the way to all other threads, and waits for those that are inside.
#[pyfunction]
pub fn close_reentry(py: Python<'_>) {
    CLOSED_BY.get_or_init(|| thread::current().id());
    let deadline = Instant::now() + PATIENCE;
    while VISITS.load(Relaxed) > OWN_VISITS.get() && Instant::now() < deadline {
        py.detach(|| thread::sleep(Duration::from_millis(1)));
    }
}
