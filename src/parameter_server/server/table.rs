//! One slice of a table: its steps, joined to its values.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use super::pool::Pool;
use crate::parameter_server::attendance::Attendance;
use crate::parameter_server::checkpoint::manifest::{SavedSlice, SavedTable};
use crate::parameter_server::declaration::Spec;
use crate::parameter_server::rule::Rule;
use crate::parameter_server::steps::{Sequencer, Submission};
use crate::parameter_server::storage::{Push, Snapshot, Storage};
use crate::parameter_server::{check_weight, invalid, wire};
use crate::{Error, ErrorKind, Result};

pub(super) struct Table {
    pub spec: Spec,
    pub steps: Sequencer<Push>,
    pub storage: Storage,
    pub rule: Arc<dyn Rule>,
    /// A step stopped half way, so the values belong to no version.
    pub torn: bool,
}

/// The values of a reply.
pub(in crate::parameter_server) enum Values {
    Shared(Arc<Vec<f32>>),
    Pooled(Vec<f32>),
}

impl Values {
    pub const NONE: Self = Self::Pooled(Vec::new());

    pub fn as_slice(&self) -> &[f32] {
        match self {
            Self::Shared(values) => values,
            Self::Pooled(values) => values,
        }
    }
}

impl Table {
    /// Ends the step if it is time, and applies what has ended.
    pub fn advance(&mut self, now: Duration, attendance: &Attendance, pool: &Pool) {
        self.steps.advance(now, attendance);
        while let Some(mut pushes) = self.steps.next_due() {
            let step = || self.storage.step(&self.spec, &*self.rule, &mut pushes);
            if catch_unwind(AssertUnwindSafe(step)).is_err() {
                self.torn = true;
                self.steps.fail(Error::new(ErrorKind::Aborted, "the table's update rule panicked"));
            }
            pushes.into_iter().for_each(|push| pool.give(push.values));
        }
    }

    pub fn check_whole(&self) -> Result<()> {
        self.steps.failure().filter(|_| self.torn).cloned().map_or(Ok(()), Err)
    }

    /// Takes an admitted push out of `values`, unless it does not fit the slice.
    pub fn take(
        &mut self,
        now: Duration,
        submission: Submission,
        weight: f32,
        ids: &[u64],
        values: &mut Vec<f32>,
    ) -> Result<()> {
        check_weight(weight)?;
        let needed = match &self.storage {
            Storage::Dense(run) => run.values.len(),
            Storage::Sparse(rows) => ids.len() * rows.width(),
        };
        if values.len() != needed {
            return Err(invalid(format!("the push has {} values, not {needed}", values.len())));
        }
        let rows = match &mut self.storage {
            Storage::Dense(_) => Vec::new(),
            Storage::Sparse(rows) => rows.numbers(ids)?,
        };
        self.steps.take(now, submission, Push { weight, rows, values: std::mem::take(values) });
        Ok(())
    }

    /// The whole of a dense slice, or the rows `ids`.
    pub fn read(&mut self, ids: &[u64], limit: usize, pool: &Pool) -> Result<Values> {
        self.check_whole()?;
        match &mut self.storage {
            Storage::Dense(run) => Ok(Values::Shared(run.values.clone())),
            Storage::Sparse(rows) => {
                wire::check_size(ids.len(), ids.len() * rows.width(), limit)?;
                let mut values = pool.take(ids.len() * rows.width());
                rows.read(ids, &mut values)?;
                Ok(Values::Pooled(values))
            }
        }
    }

    /// The slice as it is now, described but for its file.
    pub fn pin(&self) -> (SavedTable, Snapshot) {
        let snapshot = self.storage.snapshot();
        let slices = vec![SavedSlice {
            file: String::new(),
            bytes: 0,
            sha256: String::new(),
            version: self.steps.version(),
            start: snapshot.start(),
            count: snapshot.count(),
        }];
        let state_per_value = self.rule.state_per_value();
        (SavedTable { spec: self.spec.clone(), state_per_value, slices }, snapshot)
    }
}
