//! The handles of calls and messages that have been started.

use super::worker::Queue;
use crate::{
    Error, ErrorKind, Result,
    progress::mailbox::{Caller, Found, Posted},
};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use std::{
    any::Any,
    fmt,
    pin::Pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll, Wake, Waker, ready},
    thread::{self, Thread},
    time::{Duration, Instant},
};

/// A call or a message in progress. Await it, or call [`wait`](Self::wait), for its outcome.
///
/// Dropping it cancels no call and no send, whose outcome is then thrown away. It withdraws a receive.
#[must_use = "the outcome comes back through this"]
pub struct Started<T>(Work<T>);

enum Work<T> {
    Call {
        outcome: Arc<Outcome<T>>,
        queue: Arc<Queue>,
        number: u64,
        attendance: Option<Attendance>,
    },
    Message {
        /// The wait in progress. The lock only makes the handle `Sync`.
        waiting: Mutex<Option<BoxFuture<'static, Result<Found>>>>,
        posted: Arc<Posted>,
        caller: Caller,
        convert: fn(Found, Box<dyn Any>) -> Option<T>,
    },
}

/// Where a job leaves its result, and who waits for that.
pub(super) struct Outcome<T>(Mutex<(Option<Result<T>>, Option<Waker>)>);

impl<T> Outcome<T> {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new((None, None))))
    }

    pub fn set(&self, result: Result<T>) {
        let (_, waker) = std::mem::replace(&mut *self.0.lock(), (Some(result), None));
        waker.into_iter().for_each(Waker::wake);
    }
}

/// Tells the monitor that the started calls hold this rank up.
pub(super) struct Attendance(Arc<Queue>, std::time::Instant);

impl Attendance {
    pub fn new(queue: Arc<Queue>) -> Self {
        queue.scope.attendants.iter().for_each(|count| _ = count.fetch_add(1, Relaxed));
        Self(queue, std::time::Instant::now())
    }
}

impl Drop for Attendance {
    fn drop(&mut self) {
        self.0.scope.attendants.iter().for_each(|count| _ = count.fetch_sub(1, Relaxed));
        self.0.scope.activities.waits.add_call(self.1.elapsed());
    }
}

impl<T> Started<T> {
    pub(super) fn call(outcome: Arc<Outcome<T>>, queue: Arc<Queue>, number: u64) -> Self {
        Self(Work::Call { outcome, queue, number, attendance: None })
    }

    pub(super) fn message(
        posted: Posted,
        caller: Caller,
        convert: fn(Found, Box<dyn Any>) -> Option<T>,
    ) -> Self {
        Self(Work::Message { waiting: Mutex::new(None), posted: Arc::new(posted), caller, convert })
    }

    /// Whether it has ended, well or not, so that a wait would return at once.
    pub fn is_done(&self) -> bool {
        match &self.0 {
            Work::Call { outcome, queue, .. } => {
                !queue.scope.is_ours() || outcome.0.lock().0.is_some()
            }
            Work::Message { posted, caller, .. } => {
                !matches!(posted.request().test(caller), Ok(None))
            }
        }
    }

    /// Gives the later waits for a message this timeout, in place of the group's, and returns the
    /// one that they had. It does nothing for a collective call.
    #[doc(hidden)]
    pub fn replace_timeout(&mut self, limit: Duration) -> Option<Duration> {
        let Work::Message { caller, .. } = &mut self.0 else { return None };
        caller.limit.replace(crate::monitor::Limit::within(limit)).map(|limit| limit.time())
    }

    /// Blocks until it has ended, and gives its outcome.
    pub fn wait(mut self) -> Result<T> {
        match &mut self.0 {
            Work::Call { queue, number, attendance, .. } if queue.scope.is_ours() => {
                attendance.get_or_insert_with(|| Attendance::new(queue.clone()));
                queue.help(*number);
            }
            Work::Call { .. } => {}
            Work::Message { caller, .. } => caller.blocking = true,
        }
        crate::blocking::run(self)
    }

    /// Blocks until it has ended or `limit` has passed, and says [whether it has](Self::is_done).
    /// Running out of time spoils nothing.
    pub fn wait_timeout(&mut self, limit: Duration) -> bool {
        struct Unpark(Thread);
        impl Wake for Unpark {
            fn wake(self: Arc<Self>) {
                self.0.unpark();
            }
        }
        if let Work::Message { caller, .. } = &mut self.0 {
            // So it comes back to look at the clock while bytes flow.
            caller.blocking = false;
        }
        let (began, waker) = (Instant::now(), Waker::from(Arc::new(Unpark(thread::current()))));
        let is_done = loop {
            let is_done = self.poll_end(&mut Context::from_waker(&waker)).is_ready();
            match limit.checked_sub(began.elapsed()) {
                Some(left) if !is_done => thread::park_timeout(left),
                _ => break is_done,
            }
        };
        match &mut self.0 {
            Work::Call { attendance, .. } => *attendance = None,
            Work::Message { waiting, .. } => *waiting.get_mut() = None,
        }
        is_done
    }

    /// Waits for the end, and leaves the result where it is. A message also gives what it found.
    fn poll_end(&mut self, context: &mut Context<'_>) -> Poll<Result<Found>> {
        match &mut self.0 {
            Work::Call { queue, .. } if !queue.scope.is_ours() => {
                Poll::Ready(Err(queue.scope.poisoned("a started call", Duration::ZERO)))
            }
            Work::Call { outcome, queue, attendance, .. } => {
                let (result, waker) = &mut *outcome.0.lock();
                if result.is_some() {
                    *attendance = None;
                    return Poll::Ready(Ok(Found::default()));
                }
                *waker = Some(context.waker().clone());
                attendance.get_or_insert_with(|| Attendance::new(queue.clone()));
                Poll::Pending
            }
            Work::Message { waiting, posted, caller, .. } => {
                let wait = waiting.get_mut().get_or_insert_with(|| {
                    let (posted, caller) = (posted.clone(), caller.clone());
                    Box::pin(async move { posted.request().wait(&caller).await })
                });
                let found = ready!(wait.as_mut().poll(context));
                *waiting.get_mut() = None;
                Poll::Ready(found)
            }
        }
    }
}

impl<T> Unpin for Started<T> {}

impl<T> Future for Started<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let found = ready!(self.poll_end(context))?;
        let taken = || Error::new(ErrorKind::Argument, "its outcome has been taken already");
        Poll::Ready(match &self.0 {
            Work::Call { outcome, queue, number, .. } => {
                let result = outcome.0.lock().0.replace(Err(taken()));
                result
                    .unwrap_or_else(|| Err(taken()))
                    .inspect_err(|_| queue.note_error_seen(*number))
            }
            Work::Message { posted, convert, .. } => {
                posted.finish().and_then(|it| convert(found, it)).ok_or_else(taken)
            }
        })
    }
}

impl<T> fmt::Debug for Started<T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Started").finish_non_exhaustive()
    }
}

/// An allreduce in progress. Await it, or call [`wait`](Self::wait), to have the buffer back.
///
/// It fails as [`Group::allreduce`](super::Group::allreduce) does. Dropping it cancels nothing: the
/// result is thrown away.
#[must_use = "the buffer comes back through this"]
pub struct Pending<T>(pub(super) Started<Vec<T>>);

impl<T> Pending<T> {
    /// Blocks until the allreduce has finished.
    pub fn wait(self) -> Result<Vec<T>> {
        self.0.wait()
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<Vec<T>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(context)
    }
}

impl<T> From<Pending<T>> for Started<Vec<T>> {
    fn from(pending: Pending<T>) -> Self {
        pending.0
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Pending").finish_non_exhaustive()
    }
}
