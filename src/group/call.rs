//! What happens before and after every call.

use super::{Group, Options};
use crate::{
    Error, ErrorKind, Result,
    monitor::{Evidence, Mode},
    progress::{Fault, Flow, Steps},
    types::signature::{Operation, Signature},
};
use futures_util::future::BoxFuture;

/// A call in progress. If this is dropped before it ends, the call was cancelled.
pub(crate) struct Call<'a> {
    pub group: &'a mut Group,
    operation: Operation,
    bytes: usize,
    /// Whether a drop poisons the group.
    pub committed: bool,
}

impl Group {
    /// Starts a collective call, or a message if `operation` is one. `bytes` is for the timeline.
    #[inline]
    pub(crate) fn begin(
        &mut self,
        options: Options,
        mut signature: Signature,
        operation: Operation,
        bytes: usize,
    ) -> Result<Call<'_>> {
        let progress = &self.engine.idler.watch.progress;
        if progress.has_failed() || !progress.is_idle() {
            return Err(self.refuse(operation));
        }
        let timeout_ms = options.timeout_ms.unwrap_or(self.timeout_ms);
        self.serial += 1;
        if operation.is_message() {
            progress.begin(self.serial, Mode::Message, timeout_ms);
        } else {
            if let Some(label) = options.label().filter(|_| self.seat.settings.check_labels) {
                signature = signature.label(label);
            }
            signature.0[0] = self.number;
            self.number += 1;
            progress.enter(self.serial, signature, timeout_ms);
            self.engine.enter(signature, operation.synchronises());
        }
        self.engine.idler.since = None;
        if let Some(recorder) = &mut self.recorder {
            options.label.into_iter().for_each(|label| recorder.label(label));
            recorder.enter();
        }
        Ok(Call { group: self, operation, bytes, committed: true })
    }

    #[cold]
    fn refuse(&mut self, operation: Operation) -> Error {
        // Without a verdict, the last call's future was leaked.
        self.cancel();
        self.engine.idler.since = None;
        let mut signature = Signature::new(operation);
        signature.0[0] = if operation.is_message() { 0 } else { self.number };
        self.poisoned(&signature.title())
    }

    fn cancel(&mut self) {
        let deed = format!(
            "cancelled a call by dropping its future, in or after {}",
            self.engine.signature.title()
        );
        let deed = if std::thread::panicking() {
            format!("panicked in {}", self.engine.signature.title())
        } else {
            deed
        };
        self.watch().report(Evidence::Proof(ErrorKind::Cancelled, vec![self.rank()], deed));
    }

    /// Fails the group for a cause that this rank has found between calls.
    #[cold]
    pub(super) fn fail_with(
        &mut self,
        kind: ErrorKind,
        culprits: Vec<usize>,
        deed: String,
        call: &str,
    ) -> Error {
        self.engine.idler.since = None;
        self.watch().report(Evidence::Proof(kind, culprits, deed));
        self.poisoned(call)
    }

    /// The group's first error, which is made now if there is none yet.
    pub(super) fn poisoned(&mut self, call: &str) -> Error {
        // Before its first park a call has waited some microseconds at most.
        let waited = self.engine.idler.since.map_or(0.0, |since| since.elapsed().as_secs_f64());
        let forked = || Error::new(ErrorKind::System, "a group does not survive a fork");
        let cause = self.watch().failure().unwrap_or_else(forked);
        self.flush_record();
        self.poison
            .get_or_insert_with(|| cause.during(format_args!("{call} failed after {waited:.3}s")))
            .clone()
    }

    #[inline]
    pub(crate) fn steps<'a>(
        &'a mut self,
        input: Option<&'a [u8]>,
        output: &'a mut [u8],
    ) -> Steps<'a> {
        Steps::new(&mut self.engine, &self.topology, input, output)
    }

    /// An error unless `rank` is in the group. `role` says what it was given as.
    #[inline]
    pub(super) fn check_rank(&self, operation: Operation, role: &str, rank: usize) -> Result<()> {
        check(rank < self.size(), operation, || {
            format!("the {role} is rank {rank}, but the group has only {} ranks", self.size())
        })
    }

    /// Boxed, because it is made of calls that could lead back here.
    fn exchange_timings_boxed(&mut self) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.exchange_timings())
    }
}

/// An [`ErrorKind::Argument`] unless `holds`.
#[inline]
pub(super) fn check(
    holds: bool,
    operation: Operation,
    problem: impl FnOnce() -> String,
) -> Result<()> {
    if holds {
        Ok(())
    } else {
        Err(Error::new(ErrorKind::Argument, problem()).during(operation.name()))
    }
}

/// An error unless the slice called `what` has `expected` elements.
#[inline]
pub(super) fn check_length(
    operation: Operation,
    what: &str,
    length: usize,
    expected: usize,
) -> Result<()> {
    check(length == expected, operation, || {
        format!("the length of {what} is {length}, but must be {expected}")
    })
}

impl Call<'_> {
    /// Ends the call at once if nothing more is to do, as is usual.
    #[inline]
    pub fn finish_now(&mut self) -> bool {
        let plain = self.group.recorder.is_none();
        if plain {
            self.end();
        }
        plain
    }

    #[inline]
    fn end(&mut self) {
        self.committed = false;
        let Group { engine, topology, .. } = &*self.group;
        if !self.operation.is_message() {
            tracing::debug!(call = %engine.signature, transport = topology.transport(), algorithm = engine.signature.scheme());
        }
    }

    /// Ends the call. A fault goes to the watch, and the error is its verdict.
    pub async fn finish<T>(mut self, flow: Flow<T>) -> Result<T> {
        let value = match flow {
            Ok(value) => value,
            Err(fault) => return Err(Box::pin(self.fail(fault)).await),
        };
        self.end();
        if self.record(true) {
            self.group.watch().progress.end();
            self.group.exchange_timings_boxed().await?;
        }
        Ok(value)
    }

    #[inline]
    fn record(&mut self, succeeded: bool) -> bool {
        let Some(recorder) = &mut self.group.recorder else { return false };
        recorder.leave(
            self.operation.name(),
            self.bytes as u64,
            self.operation.synchronises(),
            succeeded,
        )
    }

    async fn fail(mut self, mut fault: Fault) -> Error {
        while let Some(evidence) = fault.0.take() {
            self.group.watch().report(*evidence);
            // Nothing is subscribed, so only the watch ends this.
            while self.group.watch().is_ours() {
                if let Err(next) = self.group.engine.idler.park().await {
                    fault = next;
                    break;
                }
            }
        }
        self.committed = false;
        self.record(false);
        let title = if self.operation.is_message() {
            self.operation.name().into()
        } else {
            self.group.engine.signature.title()
        };
        self.group.poisoned(&title)
    }
}

impl Drop for Call<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.committed {
            self.group.cancel();
        }
        self.group.watch().progress.end();
    }
}
