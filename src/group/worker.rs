//! The thread that runs a group's started calls, in order, on a group of their own.

use super::Group;
use crate::{Result, blocking, monitor::Scope};
use allhands_transports::host;
use futures_channel::oneshot;
use parking_lot::{Condvar, Mutex, MutexGuard};
use std::{collections::VecDeque, sync::Arc};

pub(super) type Job<'a> = Box<dyn FnOnce(&mut blocking::Group) + Send + 'a>;

/// The thread ends once this is dropped and the queue is empty.
pub(super) struct Worker {
    pub queue: Arc<Queue>,
    stopped: Option<oneshot::Receiver<()>>,
}

pub(super) struct Queue {
    pub scope: Arc<Scope>,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    jobs: VecDeque<Job<'static>>,
    /// How many jobs have left the queue.
    begun: u64,
    /// It is away while a thread runs a job.
    group: Option<Box<blocking::Group>>,
    is_closed: bool,
}

impl Worker {
    pub fn start(group: Group) -> Result<Self> {
        let scope = group.scope().clone();
        let group = Some(Box::new(blocking::Group(group)));
        let state = Mutex::new(State { jobs: VecDeque::new(), begun: 0, group, is_closed: false });
        let (queue, (done, stopped)) =
            (Arc::new(Queue { scope, state, changed: Condvar::new() }), oneshot::channel());
        let theirs = queue.clone();
        host::spawn_quiet("allhands-worker", move || {
            let mut state = theirs.state.lock();
            while !(state.is_closed && state.jobs.is_empty()) {
                // The cores belong to the computation that these calls overlap with.
                if !run_one(&mut state, false) {
                    theirs.changed.wait(&mut state);
                }
            }
            let group = state.group.take();
            drop(state);
            drop((group, done));
        })?;
        Ok(Self { queue, stopped: Some(stopped) })
    }

    /// Waits for the jobs and the thread to end.
    pub async fn stop(mut self) {
        let (stopped, queue) = (self.stopped.take(), self.queue.clone());
        drop(self);
        let _attendance = super::started::Attendance::new(queue);
        if let Some(stopped) = stopped {
            let _ = stopped.await;
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let mut state = self.queue.state.lock();
        state.is_closed = true;
        // The job's goodbye waits for this group, and the process may exit at once.
        let idle = if state.jobs.is_empty() { state.group.take() } else { None };
        drop(state);
        self.queue.changed.notify_one();
        drop(idle);
    }
}

/// Runs the next job on this thread, unless there is none or another thread runs one.
fn run_one(state: &mut MutexGuard<'_, State>, may_spin: bool) -> bool {
    let Some(mut group) = state.group.take() else { return false };
    let job = state.jobs.pop_front();
    let ran = job.is_some();
    if let Some(job) = job {
        state.begun += 1;
        MutexGuard::unlocked(state, || {
            let could_spin = group.0.engine.waiting.backoff.allow_spinning(false);
            group.0.engine.waiting.backoff.allow_spinning(could_spin && may_spin);
            job(&mut group);
            group.0.engine.waiting.backoff.allow_spinning(could_spin);
        });
    }
    state.group = Some(group);
    ran
}

impl Queue {
    /// Adds a job, and gives its number.
    pub fn push(&self, job: Job<'static>) -> u64 {
        let mut state = self.state.lock();
        state.jobs.push_back(job);
        let number = state.begun + state.jobs.len() as u64 - 1;
        drop(state);
        self.changed.notify_one();
        number
    }

    /// Runs the jobs up to `number` on this thread, unless the worker is at them. A caller that would
    /// only wait saves two hand-overs that way.
    pub fn help(&self, number: u64) {
        let mut state = self.state.lock();
        while state.begun <= number && run_one(&mut state, true) {}
        if state.is_closed && state.jobs.is_empty() {
            let group = state.group.take();
            drop(state);
            drop(group);
            self.changed.notify_one();
        } else if !state.jobs.is_empty() {
            self.changed.notify_one();
        }
    }
}
