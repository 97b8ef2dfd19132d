//! Counts presses of Ctrl-C, for the threads that cannot ask Python.
//!
//! DDP waits for its futures in C++, where Python's handlers get no turn. So the call that it waits for
//! has to notice by itself. This handler goes in front of Python's with the same flags: those of the
//! usual crates restart system calls, after which Ctrl-C would no longer end a `read`.
#![allow(unsafe_code)]

use pyo3::prelude::*;
use std::{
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

/// Counts from now until the program sets a handler of its own.
#[pyfunction]
pub fn count_ctrl_c() {
    let ours = count as Handler as usize;
    // SAFETY: zeroes are a valid action, and each call gets a pointer to a live one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGINT, std::ptr::null(), &raw mut action);
        let is_plain = action.sa_flags & libc::SA_SIGINFO == 0
            && ![libc::SIG_DFL, libc::SIG_IGN, ours].contains(&action.sa_sigaction);
        // Any other handler than the first may itself lead here, which would make a loop.
        let first = || PYTHONS_HANDLER.compare_exchange(0, action.sa_sigaction, SeqCst, SeqCst);
        if is_plain && first().err().is_none_or(|known| known == action.sa_sigaction) {
            action.sa_sigaction = ours;
            libc::sigaction(libc::SIGINT, &raw const action, std::ptr::null_mut());
        }
    }
}
