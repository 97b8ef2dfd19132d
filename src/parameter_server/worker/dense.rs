//! A worker's handle to a dense table.

use super::handle::Handle;
use super::share::{self, DenseShare};
use crate::Result;
use crate::parameter_server::Receipt;

/// A vector of `f32`, cut into slices across the servers.
///
/// The [module](crate::parameter_server) lists the errors that all calls share.
#[derive(Debug)]
pub struct DenseTable(pub(super) Handle);

impl DenseTable {
    /// How many values it has.
    pub fn length(&self) -> usize {
        self.0.table.width()
    }

    /// The version that it had when this worker declared it: where to go on from after a restore.
    pub fn declared_at(&self) -> u64 {
        self.0.declared_at
    }

    /// Pushes a gradient that was computed from the values of `version`.
    ///
    /// It returns once the servers have the push, or for a quorum table once the round is over.
    /// [`Combine`](crate::parameter_server::Combine) says what `weight` means.
    ///
    /// # Errors
    /// [`Argument`](crate::ErrorKind::Argument) for a wrong length, a negative weight, a worker
    /// that has completed, or a version that a synchronous table is not at.
    /// [`System`](crate::ErrorKind::System) if a server has no memory for it. A push that one
    /// server refuses is applied on none, and the step is unharmed.
    ///
    /// # Cancel safety
    /// A push that fails or is dropped may have reached some slices. If the next push through this
    /// handle is for the same version, it is taken for a retry, so give it the same gradient: each
    /// slice applies it once.
    pub async fn push(&mut self, version: u64, gradient: &[f32], weight: f32) -> Result<Receipt> {
        self.0.push(version, &[], gradient, weight, None).await
    }

    /// Waits until the table's version is `at_least` this, copies its values to `output`, and
    /// returns their version. If an asynchronous table's slices differ, that is the oldest.
    ///
    /// # Errors
    /// [`Argument`](crate::ErrorKind::Argument) for a wrong length. If the version does not come,
    /// the error names the workers that a synchronous step lacks.
    ///
    /// # Cancel safety
    /// `output` is left unspecified, and nothing else changes.
    pub async fn pull(&self, at_least: u64, output: &mut [f32]) -> Result<u64> {
        self.0.table.pull(at_least, &[], output).await
    }

    /// Pushes, waits for that step to end, and pulls. The pull needs no trip of its own, except for a
    /// quorum table.
    ///
    /// # Errors
    /// Those of [`push`](Self::push) and [`pull`](Self::pull).
    ///
    /// # Cancel safety
    /// As for [`push`](Self::push), and `output` is left unspecified.
    pub async fn push_pull(
        &mut self,
        version: u64,
        gradient: &[f32],
        weight: f32,
        output: &mut [f32],
    ) -> Result<Receipt> {
        self.0.push(version, &[], gradient, weight, Some(output)).await
    }

    /// Gives one share to each of `threads` threads, which then push and pull as one.
    pub fn share(self, threads: usize) -> Vec<DenseShare> {
        share::among(self.0, threads).map(DenseShare).collect()
    }
}
