//! One slice of a table: its steps, joined to its values.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use super::pool::Pool;
use crate::parameter_server::attendance::Attendance;
use crate::parameter_server::checkpoint::manifest::{SavedSlice, SavedTable};
use crate::parameter_server::declaration::Spec;
use crate::parameter_server::rule::Rule;
use crate::parameter_server::steps::{PushId, Sequencer};
use crate::parameter_server::storage::{Push, Reservation, Snapshot, Storage};
use crate::parameter_server::{check_weight, invalid, wire};
use crate::{Error, ErrorKind, Result};

pub(super) struct Table {
    pub spec: Spec,
    pub steps: Sequencer<Push>,
    pub storage: Storage,
    rule: Arc<dyn Rule>,
    /// A step stopped half way, so the values belong to no version.
    torn: bool,
    /// Why a step that has ended cannot be applied yet.
    shortage: Option<Error>,
    /// Pushes that other slices may still refuse, by worker and handle, with their numbers.
    offers: HashMap<(usize, u64), (u64, Push)>,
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
    pub fn new(spec: Spec, steps: Sequencer<Push>, storage: Storage, rule: Arc<dyn Rule>) -> Self {
        Self { spec, steps, storage, rule, torn: false, shortage: None, offers: HashMap::new() }
    }

    /// Ends the step if it is time, and applies what has ended.
    pub fn advance(&mut self, now: Duration, attendance: &Attendance, pool: &Pool) {
        self.steps.advance(now, attendance);
        self.shortage = None;
        while let Some(mut pushes) = self.steps.next_due() {
            if let Err(error) = pool.yielding_to(|| self.storage.prepare(&mut pushes)) {
                self.shortage = Some(
                    error.during("a step must copy values that a checkpoint or a reply is using"),
                );
                return self.steps.postpone(pushes);
            }
            let step = || self.storage.step(&self.spec, &*self.rule, &mut pushes);
            if catch_unwind(AssertUnwindSafe(step)).is_err() {
                self.torn = true;
                self.steps.fail(Error::new(ErrorKind::Aborted, "the table's update rule panicked"));
            }
            pushes.into_iter().for_each(|push| pool.give(push.values));
        }
    }

    pub fn check_untorn(&self) -> Result<()> {
        self.steps.failure().filter(|_| self.torn).cloned().map_or(Ok(()), Err)
    }

    /// Whether the values are those of the present version.
    pub fn check_whole(&self) -> Result<()> {
        self.check_untorn()?;
        self.shortage.clone().map_or(Ok(()), Err)
    }

    /// Makes a push of `values`, unless the slice refuses it. Dropping it leaves no trace.
    pub fn accept(
        &mut self,
        weight: f32,
        ids: &[u64],
        values: &mut Vec<f32>,
        pool: &Pool,
    ) -> Result<Push> {
        self.check_whole()?;
        check_weight(weight)?;
        let needed = match &self.storage {
            Storage::Dense(run) => run.values.len(),
            Storage::Sparse(rows) => ids.len() * rows.width(),
        };
        if values.len() != needed {
            return Err(invalid(format!("the push has {} values, not {needed}", values.len())));
        }
        let rows = match &mut self.storage {
            Storage::Dense(_) => Reservation::default(),
            Storage::Sparse(rows) => pool.yielding_to(|| rows.reserve(ids))?,
        };
        Ok(Push { weight, rows, values: std::mem::take(values) })
    }

    /// Keeps a push aside, unless this offer is a repeat or has been overtaken.
    pub fn offer(
        &mut self,
        worker: usize,
        id: PushId,
        accept: impl FnOnce(&mut Self) -> Result<Push>,
    ) -> Result<()> {
        let key = (worker, id.handle);
        if self.offers.get(&key).is_none_or(|(number, _)| *number < id.number) {
            self.offers.remove(&key);
            let push = accept(self)?;
            self.offers.insert(key, (id.number, push));
        }
        Ok(())
    }

    pub fn take_offer(&mut self, worker: usize, id: PushId) -> Option<Push> {
        let key = (worker, id.handle);
        self.offers.get(&key).filter(|(number, _)| *number == id.number)?;
        self.offers.remove(&key).map(|(_, push)| push)
    }

    pub fn drop_offers(&mut self, worker: usize) {
        self.offers.retain(|(from, _), _| *from != worker);
    }

    /// The whole of a dense slice, or the rows `ids`.
    pub fn read(&mut self, ids: &[u64], limit: usize, pool: &Pool) -> Result<Values> {
        self.check_whole()?;
        match &mut self.storage {
            Storage::Dense(run) => Ok(Values::Shared(run.values.clone())),
            Storage::Sparse(rows) => {
                wire::check_size(ids.len(), ids.len() * rows.width(), limit)?;
                let mut values = pool.take(ids.len() * rows.width())?;
                pool.yielding_to(|| rows.read(ids, &mut values))?;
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
