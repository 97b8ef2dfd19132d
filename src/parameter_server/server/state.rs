//! All that a server knows, and its answer to each request. It has no clock and no sockets.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::pool::Pool;
use super::table::{Table, Values};
use crate::parameter_server::attendance::Attendance;
use crate::parameter_server::checkpoint::Folder;
use crate::parameter_server::checkpoint::manifest::SavedTable;
use crate::parameter_server::declaration::{Initial, Pace, Spec};
use crate::parameter_server::rule::Rules;
use crate::parameter_server::steps::{Admission, Sequencer, Submission};
use crate::parameter_server::storage::{Push, Snapshot, Storage};
use crate::parameter_server::wire::{self, Action, Query, Reply, Standing, Terms, WholeQuery};
use crate::parameter_server::{Outcome, invalid, placement};
use crate::{Error, ErrorKind, Result};

const MAX_TABLES: usize = 4096;

/// The snapshots that one connection holds.
pub(in crate::parameter_server) type Pins = Vec<(SavedTable, Snapshot)>;

/// A request that is being answered.
pub(in crate::parameter_server) struct OpenQuery {
    pub worker: usize,
    pub received: WholeQuery,
    /// What became of its push, while it waits to pull.
    pub pushed: Option<Outcome>,
}

pub(in crate::parameter_server) struct State {
    pub index: usize,
    pub terms: Terms,
    max_rows: usize,
    rules: Rules,
    pub attendance: Attendance,
    pub(super) tables: BTreeMap<String, Table>,
    /// On each table's home: its first declaration, and who made it.
    claims: BTreeMap<String, (Spec, Option<usize>)>,
    pub(super) pool: Arc<Pool>,
    /// Rises with whatever a waiting request or a timer should look at again.
    pub changes: u64,
}

impl State {
    pub fn new(index: usize, terms: Terms, max_rows: usize, rules: Rules) -> Self {
        Self {
            index,
            max_rows,
            rules,
            attendance: Attendance::new(terms.workers),
            tables: BTreeMap::new(),
            claims: BTreeMap::new(),
            pool: Arc::new(Pool::new(terms.max_request_bytes)),
            terms,
            changes: 0,
        }
    }

    /// Loads this server's part of a checkpoint.
    pub fn restore(&mut self, folder: &Folder, name: &str) -> Result<()> {
        let tables = folder.tables()?;
        let file = tables.first().map_or("", |table| &table.slices[0].file);
        self.terms.restored = Some(format!("{name}/{file}"));
        for saved in &tables {
            let name = &saved.spec.name;
            let restored = self.restore_table(folder, saved);
            restored.map_err(|error| error.during(format_args!("table {name:?}")))?;
        }
        Ok(())
    }

    fn restore_table(&mut self, folder: &Folder, saved: &SavedTable) -> Result<()> {
        let (spec, servers) = (&saved.spec, self.terms.servers);
        self.check(spec)?;
        if self.rules.find(&spec.update)?.state_per_value() != saved.state_per_value {
            return Err(invalid("its rule keeps another amount of state than when it was saved"));
        }
        if placement::range_on(self.index, spec, servers).is_some() {
            let mut table = self.new_table(spec, saved.version(), None)?;
            folder.read(saved, &mut table.storage, self.index, servers)?;
            self.tables.insert(spec.name.clone(), table);
            self.claims.insert(spec.name.clone(), (spec.clone(), None));
        }
        Ok(())
    }

    /// Refuses a table that these servers cannot hold.
    fn check(&self, spec: &Spec) -> Result<()> {
        spec.check()?;
        self.rules.find(&spec.update)?;
        let (Terms { servers, workers, max_request_bytes, .. }, pace) = (&self.terms, spec.pace);
        if let Pace::Quorum { threshold, .. } = pace
            && threshold > *workers
        {
            return Err(invalid(format!("its threshold is {threshold}, of {workers} workers")));
        }
        if self.tables.len().max(self.claims.len()) >= MAX_TABLES {
            return Err(invalid(format!("a server holds at most {MAX_TABLES} tables")));
        }
        wire::check_size(0, placement::slices(spec, *servers)[0].range.len(), *max_request_bytes)
    }

    fn new_table(&self, spec: &Spec, version: u64, given: Option<Vec<f32>>) -> Result<Table> {
        let range = placement::range_on(self.index, spec, self.terms.servers);
        let range = range.ok_or_else(|| invalid("no part of the table belongs here"))?;
        if given.as_ref().is_some_and(|given| given.len() != range.len()) {
            return Err(invalid("the first values do not fit the slice"));
        }
        let rule = self.rules.find(&spec.update)?;
        let is_home = placement::home(&spec.name, self.terms.servers) == self.index;
        let steps = Sequencer::new(&spec.name, spec.mode()?, version, is_home);
        self.pool.clear();
        let storage = Storage::new(spec, range, rule.state_per_value(), self.max_rows, given)?;
        Ok(Table::new(spec.clone(), steps, storage, rule))
    }

    /// Forgets the pushes that a worker has offered and will not confirm.
    pub fn drop_offers(&mut self, worker: usize) {
        self.tables.values_mut().for_each(|table| table.drop_offers(worker));
    }

    /// Brings every table up to date with the time and the attendance.
    pub fn advance(&mut self, now: Duration) {
        self.tables.values_mut().for_each(|table| table.advance(now, &self.attendance, &self.pool));
        self.changes += 1;
    }

    /// When the first round's window ends.
    pub fn deadline(&self) -> Option<Duration> {
        self.tables.values().filter_map(|table| table.steps.deadline()).min()
    }

    pub fn failure(&self) -> Option<Error> {
        let mut tables = self.tables.iter();
        tables.find_map(|(name, table)| {
            Some(table.steps.failure()?.clone().during(format_args!("table {name:?}")))
        })
    }

    /// The answer, or `None` if the request must be tried again after the next change.
    pub fn answer(
        &mut self,
        now: Duration,
        call: &mut OpenQuery,
        pins: &mut Pins,
    ) -> Result<Option<(Reply, Values)>> {
        let OpenQuery { worker, received: WholeQuery { request, ids, values, .. }, pushed } = call;
        let reply = match request {
            Query::Claim(spec) => Some(self.claim(*worker, spec)?),
            Query::Create(spec) => self.create(now, spec, values)?,
            Query::Pin(floors) => self.pin(now, floors, pins)?,
            Query::Complete => {
                self.attendance.complete(*worker);
                self.drop_offers(*worker);
                self.advance(now);
                Some(Reply::Done)
            }
            Query::Table { name, result, action } => {
                return self.visit(now, name, |visit| {
                    visit.table.steps.hear(result.as_ref())?;
                    visit.advance();
                    visit.act(*worker, *action, ids, values, pushed)
                });
            }
            Query::Hello { .. }
            | Query::Write { .. }
            | Query::Commit { .. }
            | Query::Sweep { .. } => {
                return Err(invalid("the request is out of place"));
            }
        };
        Ok(reply.map(|reply| (reply, Values::NONE)))
    }

    /// Says what a request that ran out of time was waiting for.
    pub fn overdue(&self, request: &Query, waited: Duration) -> Error {
        let table = match request {
            Query::Table { name, .. } => self.tables.get(name),
            Query::Pin(floors) => floors.iter().find_map(|floor| {
                self.tables.get(&floor.table).filter(|table| table.steps.version() < floor.version)
            }),
            _ => None,
        };
        let awaited = table.map(|table| table.steps.awaited(&self.attendance)).unwrap_or_default();
        let mut text = format!("after {waited:.1?} (ALLHANDS_TIMEOUT), ");
        text += &match table {
            Some(table) => format!("the table is still at version {}", table.steps.version()),
            None => "the worker that first declared the table has not sent its values".into(),
        };
        if !awaited.is_empty() {
            text += &format!(", waiting for {}", self.attendance.names(&awaited));
        }
        Error::new(ErrorKind::Timeout, text).blaming(awaited)
    }

    fn claim(&mut self, worker: usize, spec: &Spec) -> Result<Reply> {
        if !self.claims.contains_key(&spec.name) {
            self.check(spec)?;
            self.claims.insert(spec.name.clone(), (spec.clone(), Some(worker)));
        }
        let (first, founder) = &self.claims[&spec.name];
        first.check_shape(spec.shape)?;
        Ok(Reply::Claimed { spec: first.clone(), yours: *founder == Some(worker) })
    }

    fn create(
        &mut self,
        now: Duration,
        spec: &Spec,
        given: &mut Vec<f32>,
    ) -> Result<Option<Reply>> {
        if !self.tables.contains_key(&spec.name) {
            self.check(spec)?;
            let range = placement::range_on(self.index, spec, self.terms.servers);
            let needs_values =
                spec.initial == Initial::Given && range.is_some_and(|it| !it.is_empty());
            if needs_values && given.is_empty() {
                return Ok(None);
            }
            let table = self.new_table(spec, 0, needs_values.then(|| std::mem::take(given)))?;
            self.tables.insert(spec.name.clone(), table);
            self.advance(now);
        }
        let table = &self.tables[&spec.name];
        table.spec.check_shape(spec.shape)?;
        Ok(Some(Reply::Version { version: table.steps.version(), result: None }))
    }

    fn pin(
        &mut self,
        now: Duration,
        floors: &[Standing],
        pins: &mut Pins,
    ) -> Result<Option<Reply>> {
        pins.clear();
        for floor in floors {
            let reached = !self.tables.contains_key(&floor.table)
                || self.visit(now, &floor.table, |visit| {
                    visit.table.steps.hear(floor.result.as_ref())?;
                    visit.table.steps.has_reached(floor.version, visit.attendance)
                })?;
            if !reached {
                return Ok(None);
            }
        }
        // A step may have been waiting for an earlier snapshot to go.
        self.advance(now);
        self.tables.values().try_for_each(Table::check_whole)?;
        pins.extend(self.tables.values().map(Table::pin));
        let standings = self.tables.values().filter(|table| table.spec.in_lockstep()).map(|it| {
            let (table, result) = (it.spec.name.clone(), it.steps.latest().cloned());
            Standing { table, version: it.steps.version(), result }
        });
        Ok(Some(Reply::Pinned(standings.collect())))
    }

    /// Works on one table, leaves it up to date, and counts a change if there was one.
    fn visit<T>(
        &mut self,
        now: Duration,
        name: &str,
        work: impl FnOnce(&mut Visit<'_>) -> Result<T>,
    ) -> Result<T> {
        let table = self.tables.get_mut(name).ok_or_else(|| invalid("there is no such table"))?;
        let mark = |it: &Sequencer<_>| (it.version(), it.deadline(), it.failure().is_some());
        let (before, limit) = (mark(&table.steps), self.terms.max_request_bytes);
        let mut visit = Visit { now, table, attendance: &self.attendance, pool: &self.pool, limit };
        let outcome = work(&mut visit);
        visit.advance();
        self.changes += u64::from(mark(&visit.table.steps) != before);
        outcome
    }
}

struct Visit<'a> {
    now: Duration,
    table: &'a mut Table,
    attendance: &'a Attendance,
    pool: &'a Pool,
    limit: usize,
}

impl Visit<'_> {
    fn advance(&mut self) {
        self.table.advance(self.now, self.attendance, self.pool);
    }

    fn act(
        &mut self,
        worker: usize,
        action: Action,
        ids: &[u64],
        values: &mut Vec<f32>,
        pushed: &mut Option<Outcome>,
    ) -> Result<Option<(Reply, Values)>> {
        let pool = self.pool;
        match action {
            Action::Arrive { id, step } => {
                let receipt = self.table.steps.arrive(self.now, Submission { worker, id, step })?;
                Ok(receipt.map(|receipt| (Reply::Receipt(receipt), Values::NONE)))
            }
            Action::Await { at_least } => self.once_at(at_least, None, |steps| Reply::Version {
                version: steps.version(),
                result: steps.latest().cloned(),
            }),
            Action::Pull { at_least } => self.once_at(at_least, Some(ids), |steps| {
                Reply::Version { version: steps.version(), result: None }
            }),
            Action::Push { id, step, weight, then_pull } => {
                let accept = |table: &mut Table| table.accept(weight, ids, values, pool);
                self.push(Submission { worker, id, step }, accept, then_pull.then_some(ids), pushed)
            }
            Action::Offer { id, step, weight } => {
                let admission =
                    self.table.steps.admit(Submission { worker, id, step }, self.attendance)?;
                if !matches!(admission, Admission::Answer(_)) {
                    self.table
                        .offer(worker, id, |table| table.accept(weight, ids, values, pool))?;
                }
                Ok(Some((Reply::Done, Values::NONE)))
            }
            Action::Confirm { id, step, then_pull } => {
                let lapsed = || {
                    Error::new(
                        ErrorKind::Cancelled,
                        "the push was dropped while its worker was away",
                    )
                };
                let offered = |table: &mut Table| table.take_offer(worker, id).ok_or_else(lapsed);
                let answer = self.push(
                    Submission { worker, id, step },
                    offered,
                    then_pull.then_some(ids),
                    pushed,
                );
                if pushed.is_some() || answer.is_err() {
                    self.table.take_offer(worker, id);
                }
                answer
            }
            Action::Withdraw { id } => {
                self.table.take_offer(worker, id);
                Ok(Some((Reply::Done, Values::NONE)))
            }
        }
    }

    /// Takes the push that `get` gives, if it is admitted, and replies with any values `wanted`.
    fn push(
        &mut self,
        submission: Submission,
        get: impl FnOnce(&mut Table) -> Result<Push>,
        wanted: Option<&[u64]>,
        pushed: &mut Option<Outcome>,
    ) -> Result<Option<(Reply, Values)>> {
        let outcome = match *pushed {
            Some(outcome) => outcome,
            None => match self.table.steps.admit(submission, self.attendance)? {
                Admission::Wait => return Ok(None),
                Admission::Answer(outcome) => outcome,
                Admission::Take => {
                    let push = get(self.table)?;
                    self.table.steps.take(self.now, submission, push);
                    self.advance();
                    self.table.check_untorn()?;
                    Outcome::Counted
                }
            },
        };
        *pushed = Some(outcome);
        let (step, waits) = (submission.step, wanted.is_some() && self.table.spec.in_lockstep());
        let at_least = if waits { step.saturating_add(1) } else { 0 };
        self.once_at(at_least, wanted, |steps| Reply::Receipt(steps.receipt(outcome, step)))
    }

    /// Replies, with the values if they are `wanted`, once the table is at `version`.
    fn once_at(
        &mut self,
        version: u64,
        wanted: Option<&[u64]>,
        reply: impl FnOnce(&Sequencer<Push>) -> Reply,
    ) -> Result<Option<(Reply, Values)>> {
        if !self.table.steps.has_reached(version, self.attendance)? {
            return Ok(None);
        }
        let values = wanted.map(|ids| self.table.read(ids, self.limit, self.pool)).transpose()?;
        Ok(Some((reply(&self.table.steps), values.unwrap_or(Values::NONE))))
    }
}
