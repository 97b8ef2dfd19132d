//! Counts presses of Ctrl-C, for the threads that cannot ask Python.
//!
//! DDP waits for its futures in C++, where Python's handlers get no turn. So the call that it waits for
//! has to notice by itself. This handler goes in front of Python's with the same flags: those of the
//! usual crates restart system calls, after which Ctrl-C would no longer end a `read`.
#![allow(unsafe_code)]

use pyo3::prelude::*;
use std::{
    cell::Cell,
    ffi::c_int,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

static PRESSES: AtomicUsize = AtomicUsize::new(0);
static PYTHONS_HANDLER: AtomicUsize = AtomicUsize::new(0);

type Handler = extern "C" fn(c_int);

extern "C" fn count(signal: c_int) {
    PRESSES.fetch_add(1, SeqCst);
    // SAFETY: it was stored before this handler was installed, and takes only the signal.
    let next = unsafe { std::mem::transmute::<usize, Handler>(PYTHONS_HANDLER.load(SeqCst)) };
    next(signal);
}

pub fn presses() -> usize {
    PRESSES.load(SeqCst)
}

/// Whether there has been a press since this thread last asked.
pub fn is_newly_pressed() -> bool {
    thread_local!(static SEEN: Cell<usize> = const { Cell::new(0) });
    let presses = presses();
    SEEN.replace(presses) != presses
}

fn current_action() -> libc::sigaction {
    // SAFETY: zeroes are a valid action, and the call gets a pointer to a live one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGINT, std::ptr::null(), &raw mut action);
        action
    }
}

/// Whether presses are being counted. Any `signal.signal` for `SIGINT` ends that.
pub fn is_counting() -> bool {
    current_action().sa_sigaction == count as Handler as usize
}

/// Counts presses from now on, unless the program has a handler of its own. Says whether it has
/// just begun to.
pub fn start_counting(py: Python<'_>) -> PyResult<bool> {
    // `signal.getsignal` is written in Python, and would run the handlers that are pending.
    let signal = py.import("_signal")?;
    let handler = signal.call_method1("getsignal", (libc::SIGINT,))?;
    if !handler.is(signal.getattr("default_int_handler")?) {
        return Ok(false);
    }
    let (ours, mut action) = (count as Handler as usize, current_action());
    let is_plain = action.sa_flags & libc::SA_SIGINFO == 0
        && ![libc::SIG_DFL, libc::SIG_IGN, ours].contains(&action.sa_sigaction);
    // Any other handler than the first may itself lead here, which would make a loop.
    let first = || PYTHONS_HANDLER.compare_exchange(0, action.sa_sigaction, SeqCst, SeqCst);
    let begins = is_plain && first().err().is_none_or(|known| known == action.sa_sigaction);
    if begins {
        action.sa_sigaction = ours;
        // SAFETY: the action is the current one with a handler of the same kind.
        unsafe { libc::sigaction(libc::SIGINT, &raw const action, std::ptr::null_mut()) };
    }
    Ok(begins)
}
