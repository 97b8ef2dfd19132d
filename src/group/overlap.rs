//! Allreduces that run while the caller computes.

use super::Group;
use crate::{Element, Error, ErrorKind, Op, Result, reduce::Scalar, types::signature::Operation};
use allhands_transports::host;
use futures_channel::oneshot;
use std::{
    fmt,
    pin::Pin,
    sync::mpsc,
    task::{Context, Poll},
};

type Job = Box<dyn FnOnce(&mut Group) + Send>;

/// A thread that owns a duplicate of the group, and ends once its queue is closed and empty.
pub(super) struct Worker {
    queue: mpsc::Sender<Job>,
    stopped: oneshot::Receiver<()>,
}

impl Worker {
    fn start(mut group: Group) -> Result<Self> {
        let ((queue, jobs), (done, stopped)) = (mpsc::channel::<Job>(), oneshot::channel());
        group.engine.idler.waiter.set_blocking(true);
        // The cores belong to the computation that this overlaps with.
        group.engine.idler.waiter.forbid_spinning();
        host::spawn_quiet("allhands-worker", move || {
            jobs.into_iter().for_each(|job| job(&mut group));
            drop((group, done));
        })?;
        Ok(Self { queue, stopped })
    }

    pub async fn stop(self) {
        drop(self.queue);
        let _ = self.stopped.await;
    }
}

impl Group {
    /// Starts an allreduce of `data` on a background thread, and gives a handle to get it back by.
    ///
    /// Started allreduces run in the order given, which must be the same on all ranks. They are
    /// independent of the group's other calls. The first start waits for all ranks, because it
    /// [duplicates](Self::duplicate) the group. Later ones return at once.
    ///
    /// ```
    /// allhands::testing::Ranks::new(2).threads(|rank| {
    ///     let mut group = rank.connect_blocking().unwrap();
    ///     let pending = group.start_allreduce(vec![1.0_f32; 1000], allhands::Op::Sum).unwrap();
    ///     // Compute the next layer's gradients here.
    ///     assert_eq!(pending.wait().unwrap()[0], 2.0);
    /// });
    /// ```
    pub async fn start_allreduce<T: Element>(
        &mut self,
        mut data: Vec<T>,
        op: Op,
    ) -> Result<Pending<T>> {
        self.reduction(Operation::Allreduce, Scalar::of::<T>(), op)?;
        if self.watch().progress.has_failed() {
            return Err(self.poisoned("start_allreduce"));
        }
        let timeout_ms = self.next.timeout_ms;
        if self.worker.is_none() {
            self.worker = Some(Worker::start(self.duplicate().await?)?);
        }
        self.claim_options();
        let (sender, result) = oneshot::channel();
        let job = move |group: &mut Self| {
            group.next.timeout_ms = timeout_ms;
            let outcome = pollster::block_on(group.allreduce(&mut data, op));
            let _ = sender.send(outcome.map(|()| data));
        };
        // If the worker has gone, the job is dropped and its handle says so.
        let _ = self.worker.as_ref().map(|worker| worker.queue.send(Box::new(job)));
        Ok(Pending(result))
    }
}

/// An allreduce in progress. Await it, or call [`wait`](Self::wait), to have the buffer back.
///
/// It fails as [`Group::allreduce`] does. Dropping it cancels nothing: the result is thrown away.
#[must_use = "the buffer comes back through this"]
pub struct Pending<T>(oneshot::Receiver<Result<Vec<T>>>);

impl<T> Pending<T> {
    /// Blocks until the allreduce has finished.
    pub fn wait(self) -> Result<Vec<T>> {
        pollster::block_on(self)
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<Vec<T>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let stopped = |_| {
            Err(Error::new(
                ErrorKind::System,
                "the thread that runs started allreduces has stopped",
            ))
        };
        Pin::new(&mut self.0).poll(context).map(|outcome| outcome.unwrap_or_else(stopped))
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Pending").finish_non_exhaustive()
    }
}
