//! The answer to each request. It has no sockets.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::catalog::{Catalog, no_such_table};
use super::host::Host;
use super::peers;
use super::slot::Slot;
use super::table::{Cut, Values};
use super::visit::Visitor;
use crate::parameter_server::attendance::Attendance;
use crate::parameter_server::checkpoint::Folder;
use crate::parameter_server::declaration::Spec;
use crate::parameter_server::threads::on_disk;
use crate::parameter_server::wire::{Asked, GUEST, Query, Reply, Standing, WholeQuery};
use crate::parameter_server::{epoch, invalid};
use crate::{Error, ErrorKind, Result};

/// How long a `Pin` waits. A quorum table's slice may need news that only the next one brings.
const PIN_PATIENCE: Duration = Duration::from_millis(500);

/// The snapshots that one connection holds or waits for, by table.
pub(in crate::parameter_server) type Pins = BTreeMap<String, Arc<Cut>>;

/// Keeps a process that was given up from acting beside its replacement.
pub(super) fn check_place(attendance: &Attendance, worker: usize, session: u64) -> Result<()> {
    if worker == GUEST || !attendance.is_replaced(worker, session) {
        return Ok(());
    }
    let text = format!("{} has taken this process's place", attendance.names(&[worker]));
    Err(Error::new(ErrorKind::Evicted, text))
}

impl Host {
    /// `worker` is one of the job's, or [`GUEST`].
    pub async fn answer(
        self: &Arc<Self>,
        worker: usize,
        query: &mut WholeQuery,
        pins: &mut Pins,
    ) -> Result<(Reply, Values)> {
        check_place(&self.site.attendance(), worker, query.asked.session)?;
        let reply = match &query.asked.request {
            Query::Status => Reply::Status(self.status()),
            Query::Join(epoch) => {
                let joining = self.site.runtime.spawn(self.clone().join(epoch.clone()));
                Reply::Status(joining.await.map_err(io::Error::other)??)
            }
            Query::Peer { .. } => peers::answer(self, query).await.map(|()| Reply::Done)?,
            _ => {
                let (stamp, mut present) = (Some(query.asked.stamp), self.present.subscribe());
                let catalog = Some(present.borrow()).filter(|it| it.stamp == stamp);
                let catalog = catalog.map(|it| it.catalog.clone()).ok_or_else(epoch::outdated)?;
                return tokio::select! {
                    biased;
                    answer = self.answer_from(&catalog, worker, query, pins) => answer,
                    _ = present.wait_for(|it| it.stamp != stamp) => Err(epoch::outdated()),
                };
            }
        };
        Ok((reply, Values::NONE))
    }

    async fn answer_from(
        &self,
        catalog: &Catalog,
        worker: usize,
        query: &mut WholeQuery,
        pins: &mut Pins,
    ) -> Result<(Reply, Values)> {
        let WholeQuery { asked: Asked { request, patience, session, stamp }, ids, values } = query;
        let (patience, session, stamp) = (*patience, *session, *stamp);
        let reply = match request {
            Query::Table { name, news, action } => {
                let slot = catalog.get(name).ok_or_else(no_such_table)?;
                let mut visitor = Visitor { worker, ids, values, pushed: None };
                let answer = slot.until(patience, |visit| {
                    check_place(visit.attendance, worker, session)?;
                    if news.is_some() {
                        visit.table.hear(news.as_ref())?;
                        visit.advance();
                    }
                    visit.act(action, &mut visitor)
                });
                return answer.await;
            }
            Query::Find(name) => {
                let spec = catalog.declaration(name).ok_or_else(no_such_table)?;
                Reply::Claimed { spec, yours: false }
            }
            Query::Create(spec) => {
                let made =
                    if worker == GUEST { None } else { catalog.create(spec, values).await? };
                let slot = match made {
                    Some(slot) => slot,
                    None => catalog.made_within(&spec.name, patience).await?,
                };
                describe(&slot, worker, spec).await?
            }
            _ if worker == GUEST => return Err(invalid("a reader can only read")),
            Query::Claim(spec) => catalog.claim(Some(worker), spec)?,
            Query::Inherit => inheritance(catalog, worker).await,
            Query::Complete => {
                // Checked in here, it cannot outlive the attendance that a rollback clears.
                let mut checked = Ok(());
                self.site.change_attendance(|attendance| {
                    checked = self.check_epoch(stamp).map(|()| attendance.complete(worker));
                });
                checked?;
                catalog.failure().await;
                if self.site.attendance().all_completed() {
                    peers::flush(&self.site, catalog, patience).await?;
                }
                Reply::Done
            }
            Query::Pin(targets) => self.pin(catalog, targets, patience, pins).await?,
            Query::Write { name, attempt } => {
                let (folder, index, attempt) = (self.site.folder(name)?, self.site.index, *attempt);
                let taken = std::mem::take(pins).into_values().map(|cut| {
                    let (table, snapshot, _) = cut.taken.get()?;
                    Some((table.clone(), snapshot.clone()))
                });
                let taken: Option<_> = taken.collect();
                let taken = taken.ok_or_else(|| invalid("a table has no snapshot yet"))?;
                Reply::Written(on_disk(move || folder.write(attempt, index, taken)).await?)
            }
            Query::Commit { name, attempt, tables } => {
                let (attempt, tables) = (*attempt, std::mem::take(tables));
                self.in_turn(stamp, name, move |folder| folder.commit(attempt, &tables)).await?
            }
            &mut Query::Sweep { ref name, only } => {
                self.in_turn(stamp, name, move |folder| folder.sweep(only)).await?
            }
            Query::Hello { .. } | Query::Status | Query::Join(_) | Query::Peer { .. } => {
                return Err(invalid("the request is out of place"));
            }
        };
        Ok((reply, Values::NONE))
    }

    fn check_epoch(&self, stamp: u64) -> Result<()> {
        (self.present.borrow().stamp == Some(stamp)).then_some(()).ok_or_else(epoch::outdated)
    }

    async fn in_turn(
        &self,
        stamp: u64,
        name: &str,
        work: impl FnOnce(Folder) -> Result<()> + Send + 'static,
    ) -> Result<Reply> {
        let (folder, turn) = (self.site.folder(name)?, self.turn.clone().lock_owned().await);
        self.check_epoch(stamp)?;
        on_disk(move || {
            let _turn = turn;
            work(folder).map(|()| Reply::Done)
        })
        .await
    }

    /// Has each slice take a snapshot as it reaches its target, or now if it has none or is past it.
    async fn pin(
        &self,
        catalog: &Catalog,
        targets: &[Standing],
        patience: Duration,
        pins: &mut Pins,
    ) -> Result<Reply> {
        let targets: BTreeMap<_, _> = targets.iter().map(|it| (&it.table, it)).collect();
        let (slots, clock) = (catalog.all(), &self.site.clock);
        for (name, slot) in &slots {
            let target = targets.get(name);
            let kept = pins.remove(name).filter(|cut| {
                let version = cut.taken.get().map_or(cut.target, |taken| taken.0.version());
                target.is_some_and(|target| target.version == version)
            });
            let cut = slot.visit(|visit| {
                let version = target.map_or(0, |target| target.version);
                let cut = kept.unwrap_or_else(|| visit.table.cut_at(version));
                visit.table.hear(target.and_then(|target| target.news.as_ref())).map(|()| cut)
            });
            pins.insert(name.clone(), cut.await?);
        }
        let (deadline, mut standings) = (clock.now() + patience.min(PIN_PATIENCE), Vec::new());
        for (name, slot) in &slots {
            let cut = &pins[name];
            let standing = slot.until(deadline.saturating_sub(clock.now()), |visit| {
                let (version, news, is_cut) = match cut.taken.get() {
                    Some((saved, _, news)) => (saved.version(), news.clone(), true),
                    None => {
                        visit.table.check_whole()?;
                        if !visit.has_reached(cut.target)? && visit.now < deadline {
                            return Ok(None);
                        }
                        (visit.table.steps.version(), visit.table.news(), false)
                    }
                };
                let standing = Standing { table: name.clone(), version, news, is_cut };
                Ok(Some(visit.table.spec.in_lockstep().then_some(standing)))
            });
            let standing = standing.await;
            standings
                .extend(standing.map_err(|error| error.during(format_args!("table {name:?}")))?);
        }
        Ok(Reply::Pinned(standings))
    }
}

async fn describe(slot: &Slot, worker: usize, declared: &Spec) -> Result<Reply> {
    slot.visit(|visit| {
        let (table, version) = (&*visit.table, visit.table.steps.version());
        table.spec.check_shape(declared.shape)?;
        let held = table.steps.held_from(worker).next().filter(|_| table.spec.is_synchronous());
        Ok(Reply::Created { version, held, update: table.update_at(version).clone() })
    })
    .await
}

async fn inheritance(catalog: &Catalog, worker: usize) -> Reply {
    let (mut offers, mut taken) = (Vec::new(), Vec::new());
    for (name, slot) in catalog.all() {
        let table = slot.table.lock().await;
        offers.extend(table.offers.of(worker).map(|doubt| (name.clone(), doubt)));
        taken.extend(table.steps.taken_from(worker));
    }
    Reply::Inheritance { offers, taken }
}
