//! The executor under every wait. It gives Python's signal handlers their turn.

use crate::{
    ctrl_c,
    error::{Failure, Result},
};
use allhands::AbortHandle;
use pyo3::prelude::*;
use std::{
    cell::Cell,
    fmt::Display,
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

/// How long a signal may go unnoticed.
const SIGNALS_EVERY: Duration = Duration::from_millis(25);

/// How a signal ends the waits of one group.
pub struct Abort {
    pub handle: AbortHandle,
    /// Whether signal handlers wait for the end of the call, as they do under Gloo, so that they can
    /// use the group. Ctrl-C still ends the call.
    pub defers_handlers: bool,
}

impl Abort {
    pub fn abort(&self, reason: &str) {
        self.handle.abort(reason);
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

thread_local! {
    static WAKER: Waker = Arc::new(Unpark(thread::current())).into();
    static TAKES_SIGNALS: Cell<bool> = const { Cell::new(true) };
    /// If Ctrl-C aborts the started call that this thread is in, the presses that came before its start.
    pub static PRESSES: Cell<Option<usize>> = const { Cell::new(None) };
}

/// From now on, this thread's waits never ask for the GIL.
pub fn ignore_signals() {
    TAKES_SIGNALS.set(false);
}

/// Runs `future` to its end. Call it without the GIL. If a signal handler raises, `group` is aborted
/// first, so that the peers learn the true cause.
#[inline]
pub fn finish<F: Future>(future: F, group: Option<&Abort>) -> Result<F::Output> {
    let mut future = pin!(future);
    loop {
        if let Some(output) = until(None, future.as_mut(), group)? {
            return Ok(output);
        }
    }
}

/// The same, but gives `None` at the `deadline`.
#[inline]
pub fn until<F: Future>(
    deadline: Option<Instant>,
    future: F,
    group: Option<&Abort>,
) -> Result<Option<F::Output>> {
    let (mut future, mut next_look) = (pin!(future), None);
    loop {
        let polled = WAKER.with(|waker| future.as_mut().poll(&mut Context::from_waker(waker)));
        if let Poll::Ready(output) = polled {
            return Ok(Some(output));
        }
        if !sleep(deadline, &mut next_look, group)? {
            return Ok(None);
        }
    }
}

/// Returns false once the `deadline` has passed.
#[cold]
fn sleep(
    deadline: Option<Instant>,
    next_look: &mut Option<Instant>,
    group: Option<&Abort>,
) -> Result<bool> {
    let now = Instant::now();
    if deadline.is_some_and(|deadline| deadline <= now) {
        return Ok(false);
    }
    if look_if_due(now, next_look, group)? {
        // A handler may have made a wait of its own, and used up a wake-up meant for this one.
        return Ok(true);
    }
    match deadline.into_iter().chain(*next_look).min() {
        Some(time) => thread::park_timeout(time - now),
        None => thread::park(),
    }
    Ok(true)
}

/// Looks for signals if the time has come, and otherwise sets that time.
pub fn look_if_due(
    now: Instant,
    next_look: &mut Option<Instant>,
    group: Option<&Abort>,
) -> Result<bool> {
    let abort =
        |name: &dyn Display| group.inspect(|it| it.abort(&format!("interrupted by {name}")));
    let (takes_signals, presses) = (TAKES_SIGNALS.get(), PRESSES.get());
    if next_look.take_if(|due| *due <= now).is_none() {
        if takes_signals || presses.is_some() {
            next_look.get_or_insert(now + SIGNALS_EVERY);
        }
        return Ok(false);
    }
    let defers_handlers = group.is_some_and(|it| it.defers_handlers);
    let is_due = takes_signals && (!defers_handlers || ctrl_c::is_newly_pressed());
    if is_due || takes_signals && !ctrl_c::is_counting() {
        let look = |py: Python<'_>| {
            // The program may have put Python's own handler back, and a press may have gone uncounted.
            if !is_due && !ctrl_c::start_counting(py)? {
                return Ok(());
            }
            py.check_signals().map_err(|error| {
                abort(&error.get_type(py).name().map_or("a signal".into(), |it| it.to_string()));
                Failure::Interrupted(Arc::new(error))
            })
        };
        Python::try_attach(look).transpose()?;
    }
    if presses.is_some_and(|before| before != ctrl_c::presses()) {
        abort(&"KeyboardInterrupt");
    }
    Ok(true)
}

pub fn deadline(timeout: Option<f64>) -> Result<Option<Instant>> {
    Ok(timeout.map(seconds).transpose()?.map(|limit| Instant::now() + limit))
}

pub fn seconds(seconds: f64) -> Result<Duration> {
    const CENTURY: f64 = 3.2e9;
    match seconds >= 0.0 {
        true => Ok(Duration::from_secs_f64(seconds.min(CENTURY))),
        false => Err(crate::error::argument(format!("{seconds} is not a length of time"))),
    }
}
