//! The handle of a collective call that has been started.

use crate::{call::Batch, handle::Shared, queue::Job, reentry, wait};
use pyo3::prelude::*;
use std::sync::Arc;

/// A collective call that has been started. It goes on even if this is dropped.
#[pyclass(frozen, module = "allhands")]
pub struct Started {
    pub shared: Arc<Shared>,
    pub job: Arc<Job>,
    /// A task has none.
    pub batch: Option<Py<Batch>>,
}

#[pymethods]
impl Started {
    /// Whether it has ended, well or not.
    fn is_done(&self) -> bool {
        if !self.job.is_done() {
            // With no core to spare, a caller that asks in a loop would keep the worker from its call.
            std::thread::yield_now();
        }
        self.job.is_done() || self.shared.queue().check_process().is_err()
    }

    /// Waits for its end, and raises its error. Returns False if `timeout` seconds pass first, which
    /// spoils nothing.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        let wait = || self.shared.queue().wait(&self.job, wait::deadline(timeout)?);
        // Giving up the GIL can cost a whole switch interval.
        let outcome = if self.job.is_done() { wait() } else { py.detach(wait) };
        if let Some(batch) = self.batch.as_ref().filter(|_| self.job.is_done()) {
            batch.get().release(py);
        }
        self.shared.raise(py, outcome).map(|ended| ended.is_some())
    }

    /// Calls `callback` after the calls that have been started so far, and before any other.
    fn _call_back(&self, py: Python<'_>, callback: Py<PyAny>) -> PyResult<()> {
        self.shared.raise(py, self.shared.queue().check_process())?;
        let due = self.shared.queue().call_back(&self.job, callback);
        due.map_or(Ok(()), |callback| reentry::run(py, || callback.call0(py).map(drop)))
    }
}
