//! Leaves every group while the interpreter can still serve its callbacks.

use crate::queue::Queue;
use parking_lot::Mutex;
use pyo3::prelude::*;
use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

/// How long an exit waits for calls and sends that nobody has waited for.
const PATIENCE: Duration = Duration::from_secs(5);

/// Its lock is taken only with the GIL, so a fork finds it free.
static QUEUES: Mutex<Vec<Weak<Queue>>> = Mutex::new(Vec::new());

pub fn remember(_: Python<'_>, queue: &Arc<Queue>) {
    let mut queues = QUEUES.lock();
    queues.retain(|queue| queue.strong_count() > 0);
    queues.push(Arc::downgrade(queue));
}

/// Aborts the calls in progress at once after a `crash`, and otherwise if they do not end soon.
#[pyfunction]
pub fn leave_all(py: Python<'_>, crash: Option<&str>) {
    let queues = std::mem::take(&mut *QUEUES.lock());
    let queues = Vec::from_iter(queues.iter().rev().filter_map(Weak::upgrade));
    let deadline = Instant::now() + if crash.is_some() { Duration::ZERO } else { PATIENCE };
    let reason = crash.unwrap_or("exited with a call in progress");
    py.detach(|| Queue::leave_by(&queues, deadline, reason));
}
