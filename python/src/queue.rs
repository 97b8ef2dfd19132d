//! One order for a group's blocking and started calls, as PyTorch and MPI have it.
//!
//! Whoever has the turn uses the group. A blocking call takes it once the queue is empty, and runs on
//! its caller's thread. A started call runs on the worker, or on a thread that comes to wait for it
//! first. A callback runs after the calls that were started before it was given, and the calls made
//! there go ahead of all others. A rank whose calls have ended by then runs it at once, so that is the
//! only place on which all ranks agree.
//!
//! Nothing here waits while it holds the GIL.

use crate::{
    ctrl_c,
    error::{Failure, Result, argument},
    mask::Mask,
    reentry,
    wait::{self, Abort},
};
use allhands::{ErrorKind, Group};
use allhands_transports::{fork::Origin, host};
use parking_lot::{Condvar, Mutex, MutexGuard};
use pyo3::prelude::*;
use std::{
    collections::VecDeque,
    future::poll_fn,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Poll, Waker},
    time::{Duration, Instant},
};

/// How long a rank that leaves waits for an aborted call to end, and again for its goodbye.
const GRACE: Duration = Duration::from_secs(1);

/// A group of the whole job that makes no calls. Subgroups are made from it, so that making one need
/// not wait for the turn of a group that is in use.
pub type Parent = Arc<Mutex<Group>>;

pub struct Queue {
    origin: Origin,
    state: Mutex<State>,
    /// Wakes the worker.
    changed: Condvar,
    /// It is gone once closed.
    group: Mutex<Option<Group>>,
    /// Only the PyTorch backend has one. It is gone once closed.
    pub parent: Mutex<Option<Parent>>,
    pub abort: Abort,
    /// The number of a job that failed on this rank alone, until its owner has seen that, or else 0.
    /// The peers would take the next call for that one.
    refused: AtomicUsize,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Arc<Job>>,
    /// The number of the newest job.
    newest: usize,
    /// The thread that has the turn.
    owner: Option<usize>,
    sleepers: Vec<Waker>,
    has_worker: bool,
    is_closed: bool,
}

type Work = Box<dyn FnOnce(&Turn<'_>) -> Result<()> + Send>;

pub struct Job {
    number: usize,
    work: Mutex<Option<Work>>,
    outcome: OnceLock<Result<()>>,
    callbacks: Mutex<Vec<(Py<PyAny>, Mask)>>,
    /// The presses of Ctrl-C before its start, if a later one aborts it even though no Python code
    /// waits for it.
    presses: Option<usize>,
}

pub struct Turn<'a> {
    queue: &'a Queue,
    /// Whether this thread had the turn already.
    is_nested: bool,
}

fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

pub fn closed() -> Failure {
    Failure::Own(ErrorKind::Left, "this rank has closed the group".into())
}

fn reentered() -> Failure {
    argument("a signal handler cannot use a group whose call it has interrupted")
}

impl Queue {
    pub fn new(group: Group, defers_handlers: bool) -> Arc<Self> {
        Arc::new(Self {
            origin: Origin::here(),
            state: Mutex::default(),
            changed: Condvar::new(),
            abort: Abort { handle: group.abort_handle(), defers_handlers },
            group: Mutex::new(Some(group)),
            parent: Mutex::default(),
            refused: AtomicUsize::new(0),
        })
    }

    /// In a forked child, any lock may be held by a thread that is not there.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        const FORKED: &str =
            "a group does not survive a fork; only the process that formed it can use it";
        self.origin
            .is_here()
            .then_some(())
            .ok_or_else(|| Failure::Own(ErrorKind::System, FORKED.into()))
    }

    fn take(&self, state: &mut State) -> Option<Turn<'_>> {
        let (me, is_nested) = (this_thread(), state.owner.is_some());
        (*state.owner.get_or_insert(me) == me).then(|| Turn { queue: self, is_nested })
    }

    /// Waits until `look` finds something, or the `deadline` passes.
    #[inline]
    fn watch<T>(
        &self,
        deadline: Option<Instant>,
        mut look: impl FnMut(&mut State) -> Option<T>,
    ) -> Result<Option<T>> {
        self.check_process()?;
        let found = poll_fn(|context| {
            let mut state = self.state.lock();
            let found = look(&mut state);
            if found.is_none() && !state.sleepers.iter().any(|it| it.will_wake(context.waker())) {
                state.sleepers.push(context.waker().clone());
            }
            found.map_or(Poll::Pending, Poll::Ready)
        });
        wait::until(deadline, found, Some(&self.abort))
    }

    /// The turn for a blocking call.
    #[inline]
    pub fn turn(&self) -> Result<Turn<'_>> {
        self.check_process()?;
        let mut state = self.state.lock();
        let turn = if state.jobs.is_empty() { self.take(&mut state) } else { None };
        drop(state);
        turn.map_or_else(|| self.await_turn(), Ok)
    }

    fn await_turn(&self) -> Result<Turn<'_>> {
        let mut next_look = None;
        loop {
            let found = self.watch(None, |state| {
                let turn = self.take(state)?;
                let job = if turn.is_nested { None } else { state.jobs.pop_front() };
                Some((turn, job))
            });
            match found? {
                Some((turn, None)) => return Ok(turn),
                Some((turn, Some(job))) => turn.help(&job, &mut next_look)?,
                None => {}
            }
        }
    }

    /// Waits for an empty queue and a free turn, and says whether they came by the `deadline`.
    /// A callback has the turn already, and need not wait.
    fn drain(&self, deadline: Instant) -> bool {
        let is_idle = |state: &mut State| match state.owner {
            Some(owner) => owner == this_thread(),
            None => state.jobs.is_empty(),
        };
        matches!(self.watch(Some(deadline), |state| is_idle(state).then_some(())), Ok(Some(())))
    }

    /// Leaves the groups. Calls and sends in progress have until the `deadline`, and a group that is
    /// then still in a call is aborted for the `reason`. Nobody hears of a failure.
    pub fn leave_by(queues: &[Arc<Self>], deadline: Instant, reason: &str) {
        let ours = || queues.iter().filter(|queue| queue.check_process().is_ok());
        for queue in ours().filter(|queue| !queue.drain(deadline)) {
            queue.abort.abort(reason);
        }
        let last = Instant::now() + GRACE;
        for queue in ours().filter(|queue| queue.drain(last)) {
            let limit = deadline.max(Instant::now() + GRACE);
            let _ = queue.turn().and_then(|turn| turn.leave(Some(limit)));
        }
    }

    /// It keeps the GIL, unless the job has to run at once: giving it up can cost a whole switch interval.
    pub fn start(self: &Arc<Self>, py: Python<'_>, work: Work) -> Result<Arc<Job>> {
        self.check_process()?;
        let mut state = self.state.lock();
        if state.is_closed {
            return Err(closed());
        }
        let job = self.job(&mut state, work);
        if state.owner == Some(this_thread()) {
            drop(state);
            return py.detach(|| Turn { queue: self, is_nested: true }.run(&job)).map(|()| job);
        }
        self.push(&mut state, job.clone())?;
        drop(state);
        self.changed.notify_one();
        Ok(job)
    }

    fn job(&self, state: &mut State, work: Work) -> Arc<Job> {
        state.newest += 1;
        Arc::new(Job {
            number: state.newest,
            work: Mutex::new(Some(work)),
            outcome: OnceLock::new(),
            callbacks: Mutex::default(),
            presses: self.abort.defers_handlers.then(ctrl_c::presses),
        })
    }

    fn push(self: &Arc<Self>, state: &mut State, job: Arc<Job>) -> Result<()> {
        if !state.has_worker {
            let queue = self.clone();
            host::spawn_quiet("allhands-worker", move || queue.work()).map_err(|error| {
                Failure::Own(ErrorKind::System, format!("cannot start a thread: {error}"))
            })?;
            state.has_worker = true;
        }
        state.jobs.push_back(job);
        Ok(())
    }

    /// Gives the outcome of `job`, or `None` at the `deadline`.
    pub fn wait(&self, job: &Job, deadline: Option<Instant>) -> Result<Option<()>> {
        let mut next_look = None;
        loop {
            let found = self.watch(deadline, |state| {
                if job.is_done() {
                    if job.number == state.newest && state.owner != Some(this_thread()) {
                        let _ = self.refused.compare_exchange(job.number, 0, Relaxed, Relaxed);
                    }
                    return Some(None);
                }
                // A call that runs here cannot be left at a deadline.
                let may_help = deadline.is_none() || state.owner == Some(this_thread());
                may_help.then(|| self.take(state))?.map(|turn| Some((turn, state.jobs.pop_front())))
            });
            match found? {
                Some(Some((turn, next))) => {
                    turn.help(&*next.ok_or_else(reentered)?, &mut next_look)?
                }
                _ => return job.outcome.get().cloned().transpose(),
            }
        }
    }

    /// Has `callback` called after `job` and those that are queued behind it, or gives it back if
    /// `job` has ended.
    pub fn call_back(&self, job: &Job, callback: Py<PyAny>) -> Option<Py<PyAny>> {
        let state = self.state.lock();
        let mut callbacks = state.jobs.back().map_or(job, Arc::as_ref).callbacks.lock();
        if job.is_done() {
            return Some(callback);
        }
        callbacks.push((callback, Mask::of_this_thread()));
        None
    }

    fn work(&self) {
        wait::ignore_signals();
        let mut state = self.state.lock();
        while !(state.is_closed && state.jobs.is_empty()) {
            match state.owner.is_none().then(|| state.jobs.pop_front()).flatten() {
                Some(job) => {
                    let turn = self.take(&mut state);
                    // Only a signal makes it fail, and none comes here.
                    MutexGuard::unlocked(&mut state, move || drop(turn.map(|it| it.run(&job))));
                }
                None => self.changed.wait(&mut state),
            }
        }
    }

    /// Takes no more calls. The worker ends after those that it has, and the `last`.
    pub fn close_after(self: &Arc<Self>, last: Option<Work>) {
        let mut state = self.state.lock();
        if let Some(last) = last.filter(|_| !state.is_closed) {
            // With no thread to be had, the group goes without it.
            let last = self.job(&mut state, last);
            let _ = self.push(&mut state, last);
        }
        state.is_closed = true;
        self.announce(state);
    }

    fn announce(&self, mut state: MutexGuard<'_, State>) {
        while let Some(sleeper) = state.sleepers.pop() {
            sleeper.wake();
        }
        if state.owner.is_none() && (state.is_closed || !state.jobs.is_empty()) {
            drop(state);
            self.changed.notify_one();
        }
    }
}

impl Turn<'_> {
    #[inline]
    pub fn with<T>(&self, calls: impl AsyncFnOnce(&mut Group) -> allhands::Result<T>) -> Result<T> {
        let mut group = self.queue.group.try_lock().ok_or_else(reentered)?;
        if self.queue.refused.load(Relaxed) != 0 {
            self.queue
                .abort
                .abort("went on without waiting for a started call, which it had refused");
        }
        // It is large, so it is made where it stays.
        let future = pin!(calls(group.as_mut().ok_or_else(closed)?));
        Ok(wait::finish(future, Some(&self.queue.abort))??)
    }

    pub fn abort(&self, reason: &str) {
        self.queue.abort.abort(reason);
    }

    /// Closes the group, which waits for its sends, but not beyond the `deadline`.
    pub fn leave(&self, deadline: Option<Instant>) -> Result<()> {
        let group = self.queue.group.try_lock().ok_or_else(reentered)?.take();
        self.queue.state.lock().is_closed = true;
        // The last group to go waits for the job's threads, which only `close` does.
        let parent = self.queue.parent.lock().take();
        drop(parent);
        let Some(group) = group else { return Ok(()) };
        Ok(wait::until(deadline, group.close(), Some(&self.queue.abort))?.unwrap_or(Ok(()))?)
    }

    /// Runs a job for a thread that waits. A long row of short ones must not keep signals waiting.
    fn help(&self, job: &Job, next_look: &mut Option<Instant>) -> Result<()> {
        self.run(job)?;
        wait::look_if_due(Instant::now(), next_look, Some(&self.queue.abort)).map(drop)
    }

    /// Fails only if a signal handler raised, which concerns this thread and not the job's owner.
    fn run(&self, job: &Job) -> Result<()> {
        let Some(work) = job.work.lock().take() else { return Ok(()) };
        let aborted = |reason: &str| {
            self.queue.abort.abort(reason);
            Err(Failure::Own(ErrorKind::Aborted, format!("this rank {reason}")))
        };
        let outer = wait::PRESSES.replace(job.presses);
        let (outcome, ours) = match catch_unwind(AssertUnwindSafe(|| work(self))) {
            Ok(ours @ Err(Failure::Interrupted(_))) => (aborted("was interrupted in a call"), ours),
            Ok(outcome) => (outcome, Ok(())),
            Err(_) => (aborted("panicked in a started call"), Ok(())),
        };
        wait::PRESSES.set(outer);
        if outcome.as_ref().is_err_and(Failure::is_refusal) {
            self.queue.refused.store(job.number, Relaxed);
        }
        let mut slot = job.callbacks.lock();
        let (_, callbacks) = (job.outcome.set(outcome), std::mem::take(&mut *slot));
        drop(slot);
        if !callbacks.is_empty() {
            self.queue.announce(self.queue.state.lock());
            reentry::attach(|py| {
                for (callback, mask) in callbacks {
                    let callback = callback.into_bound(py);
                    if let Err(error) = mask.apply(|| callback.call0()) {
                        error.write_unraisable(py, Some(&callback));
                    }
                }
            });
        }
        ours
    }
}

impl Drop for Turn<'_> {
    #[inline]
    fn drop(&mut self) {
        let mut state = self.queue.state.lock();
        state.owner.take_if(|_| !self.is_nested);
        self.queue.announce(state);
    }
}

impl Job {
    pub fn is_done(&self) -> bool {
        self.outcome.get().is_some()
    }
}
