//! Calls that run while the caller computes.

use super::{
    Group, Options, Pending, Started, Usual,
    started::Outcome,
    worker::{Job, Queue, Worker},
};
use crate::{
    Element, ErrorKind, Op, Result, blocking, runtime,
    types::{Scalar, signature::Operation},
};
use std::{
    marker::PhantomData,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

impl Group {
    /// Starts `calls` on a background thread, and gives a handle to their outcome. It never waits for
    /// other ranks.
    ///
    /// `calls` gets a blocking group of the same ranks, on which it can make any calls but `shrink` and
    /// `grow`. What is started runs in the order given, which must be the same on all ranks, and is
    /// independent of this group's direct calls and messages. A [label](Self::label), a
    /// [limit](Self::within) or a [compression](Self::compress) holds for each call that has none of
    /// its own. A panic fails the group. So does an [`Argument`](ErrorKind::Argument) error if more
    /// is started before a wait has returned that error, since this rank has then skipped a call.
    ///
    /// ```
    /// allhands::testing::Ranks::new(2).threads(|rank| {
    ///     let mut group = rank.connect_blocking().unwrap();
    ///     let shard = vec![group.rank() as f32; 1000];
    ///     let gathered = group.start(move |group| group.allgather(&shard)).unwrap();
    ///     // Compute with the last layer here.
    ///     assert_eq!(gathered.wait().unwrap()[1000], 1.0);
    /// });
    /// ```
    pub fn start<T: Send + 'static>(
        &mut self,
        calls: impl FnOnce(&mut blocking::Group) -> Result<T> + Send + 'static,
    ) -> Result<Started<T>> {
        let (options, outcome) = (self.claim_options(), Outcome::new());
        let (queue, job) = self.prepare(options, calls, outcome.clone())?;
        let number = queue.push(job);
        Ok(Started::call(outcome, queue, number))
    }

    /// [Starts](Self::start) an allreduce of `data`, and gives a handle to get it back by.
    ///
    /// ```
    /// allhands::testing::Ranks::new(2).threads(|rank| {
    ///     let mut group = rank.connect_blocking().unwrap();
    ///     let pending = group.start_allreduce(vec![1.0_f32; 1000], allhands::Op::Sum).unwrap();
    ///     // Compute the next layer's gradients here.
    ///     assert_eq!(pending.wait().unwrap()[0], 2.0);
    /// });
    /// ```
    pub fn start_allreduce<T: Element>(
        &mut self,
        mut data: Vec<T>,
        op: Op,
    ) -> impl Future<Output = Result<Pending<T>>> {
        let options = self.claim_options();
        async move {
            self.reduction(Operation::Allreduce, Scalar::of::<T>(), op)?;
            self.next = options;
            self.start(move |group| group.allreduce(&mut data, op).map(|()| data)).map(Pending)
        }
    }

    fn prepare<'a, T: Send + 'a>(
        &mut self,
        options: Options,
        calls: impl FnOnce(&mut blocking::Group) -> Result<T> + Send + 'a,
        outcome: Arc<Outcome<T>>,
    ) -> Result<(Arc<Queue>, Job<'a>)> {
        let scope = self.scope();
        if scope.has_failed() || !scope.is_ours() {
            return Err(
                scope.poisoned(&scope.title("start", options.label.as_ref()), Default::default())
            );
        }
        let worker = match self.worker.take() {
            Some(worker) => worker,
            None => {
                let name = runtime::derive_id(Default::default(), ["started"]);
                let group = self.derive(name, &self.topology.all.ranks, true);
                // The others would wait for this rank's part.
                group.and_then(Worker::start).map_err(|error| {
                    let reason = format!("cannot start a call: {error}");
                    self.fail_with(ErrorKind::System, vec![self.rank()], reason, "start")
                })?
            }
        };
        let limit = options.limit.unwrap_or(self.usual.limit);
        let compression = options.compression.or(self.usual.compression);
        let usual =
            Usual { limit, compression, label: options.label.or_else(|| self.usual.label.clone()) };
        let job = move |group: &mut blocking::Group| {
            (group.0.usual, group.0.next) = (usual, Options::default());
            let result =
                catch_unwind(AssertUnwindSafe(|| calls(group))).unwrap_or_else(|payload| {
                    // Dropping it could panic again, and nothing may unwind out of a job.
                    std::mem::forget(payload);
                    let (culprits, reason) =
                        (vec![group.rank()], "panicked in a started call".into());
                    Err(group.0.fail_with(ErrorKind::Cancelled, culprits, reason, "call"))
                });
            let refusal =
                result.as_ref().err().filter(|it| it.kind() == ErrorKind::Argument).cloned();
            // If nobody wants the result, this drops it.
            std::mem::forget(catch_unwind(AssertUnwindSafe(move || outcome.set(result))));
            refusal
        };
        Ok((self.worker.insert(worker).queue.clone(), Box::new(job)))
    }
}

/// The started calls that borrow for `'env`. Dropping this waits for them, so it must not be leaked.
pub(crate) struct Loans<'env> {
    /// For each queue that has been used, the last job there and a sign that it is gone.
    last: Vec<(Arc<Queue>, u64, std::sync::mpsc::Receiver<()>)>,
    env: PhantomData<&'env mut &'env ()>,
}

impl<'env> Loans<'env> {
    /// Runs `body`, and then waits for what it has started, even if it panics.
    pub fn scope<R>(body: impl FnOnce(&mut Self) -> R) -> R {
        body(&mut Self { last: Vec::new(), env: PhantomData })
    }

    #[allow(unsafe_code)]
    pub fn start<T: Send + 'env>(
        &mut self,
        group: &mut Group,
        calls: impl FnOnce(&mut blocking::Group) -> Result<T> + Send + 'env,
    ) -> Result<Started<T>> {
        let (options, outcome) = (group.claim_options(), Outcome::new());
        let (queue, job) = group.prepare(options, calls, outcome.clone())?;
        let (running, gone) = std::sync::mpsc::channel();
        let job: Job<'env> = Box::new(move |group| {
            let refusal = job(group);
            drop(running);
            refusal
        });
        // SAFETY: only the lifetime changes. `scope` owns this value and lends it to no user's code, so
        // it is dropped within `'env`. That waits until the last job of each queue has used up all that
        // it borrows, and the jobs of a queue run one after another.
        let number = queue.push(unsafe { std::mem::transmute::<Job<'env>, Job<'static>>(job) });
        self.last.retain(|(other, ..)| !Arc::ptr_eq(other, &queue));
        self.last.push((queue.clone(), number, gone));
        Ok(Started::call(outcome, queue, number))
    }
}

impl Drop for Loans<'_> {
    fn drop(&mut self) {
        // In a forked child no thread runs them.
        for (queue, number, gone) in self.last.drain(..).filter(|(queue, ..)| queue.scope.is_ours())
        {
            let _attendance = super::started::Attendance::new(queue.clone());
            if !std::thread::panicking() {
                queue.help(number);
            }
            let _ = gone.recv();
        }
    }
}
