//! What dense and sparse tables share: cutting a call into one request for each slice, and making
//! one answer of the replies.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};

use super::Worker;
use super::client::{Arrays, Client};
use crate::parameter_server::declaration::{Initial, Shape, Spec};
use crate::parameter_server::placement::{self, Slice};
use crate::parameter_server::steps::{PushId, StepResult};
use crate::parameter_server::storage::add;
use crate::parameter_server::wire::{self, Action, Query, Reply};
use crate::parameter_server::{Combine, Outcome, Receipt, arrays, check_weight, invalid};
use crate::{Error, ErrorKind, Result, runtime};

#[derive(Debug)]
pub(super) struct Handle {
    pub table: Arc<Remote>,
    pub declared_at: u64,
    last_push: PushId,
    /// The step of the last push, if it never got its answer and some slice may have taken it.
    unanswered: Option<u64>,
}

/// A table on the servers.
#[derive(Debug)]
pub(super) struct Remote {
    pub worker: Worker,
    pub spec: Spec,
    slices: Vec<Slice>,
}

/// What a call has for one slice.
#[derive(Clone, Default)]
struct Part<'a> {
    ids: Cow<'a, [u64]>,
    values: Cow<'a, [f32]>,
}

impl Handle {
    pub async fn declare(worker: &Worker, spec: Spec, values: Option<&[f32]>) -> Result<Self> {
        let declare = async {
            spec.check()?;
            let clients = worker.clients().await?;
            let home = &clients[placement::home(&spec.name, clients.len())];
            let claim = home.call(&Query::Claim(spec.clone()), Arrays::default()).await?;
            let Reply::Claimed { spec: first, yours } = claim else {
                return Err(wire::unexpected_reply());
            };
            if (&first.update, first.combine, first.pace) != (&spec.update, spec.combine, spec.pace)
            {
                tracing::warn!(?first, "a table keeps the rule and mode of its first declaration");
            }
            let values = values.filter(|_| yours && first.initial == Initial::Given);
            let (slices, create) =
                (placement::slices(&first, clients.len()), Query::Create(first.clone()));
            let replies = try_join_all(slices.iter().map(|slice| {
                let values = values.map_or(&[][..], |values| &values[slice.range.clone()]);
                clients[slice.server].call(&create, Arrays { values, ..Arrays::default() })
            }));
            let declared_at = versions(replies.await?)?.0;
            let last_push = PushId { handle: u64::from_le_bytes(runtime::random()?), number: 0 };
            let table = Arc::new(Remote { worker: worker.clone(), spec: first, slices });
            Ok(Self { table, declared_at, last_push, unanswered: None })
        };
        declare.await.map_err(failed("declaring", &spec))
    }

    /// Pushes, and pulls too if there is an `output`, which only a dense table may have.
    pub async fn push(
        &mut self,
        step: u64,
        ids: &[u64],
        gradient: &[f32],
        weight: f32,
        output: Option<&mut [f32]>,
    ) -> Result<Receipt> {
        let pushed = self.try_push(step, ids, gradient, weight, output).await;
        pushed.map_err(failed("push to", &self.table.spec))
    }

    async fn try_push(
        &mut self,
        step: u64,
        ids: &[u64],
        gradient: &[f32],
        weight: f32,
        output: Option<&mut [f32]>,
    ) -> Result<Receipt> {
        let table = self.table.clone();
        check_weight(weight)?;
        output.iter().try_for_each(|output| table.check_length("output", ids, output))?;
        table.check_length("gradient", ids, gradient)?;
        let clients = table.worker.clients().await?;
        let parts = table.parts(clients, ids, gradient)?;
        if self.unanswered != Some(step) {
            self.unanswered = None;
            self.last_push.number += 1;
        }
        let receipt = if table.spec.has_rounds() {
            let mut receipt = self.enter_round(clients, step, weight, &parts).await?;
            if let Some(output) = output {
                receipt.version = table.try_pull(step + 1, ids, output).await?;
            }
            receipt
        } else {
            self.deliver(clients, None, step, weight, &parts, output).await?
        };
        self.unanswered = None;
        Ok(receipt)
    }

    /// Leaves the push with every slice, and only then arrives in the round.
    async fn enter_round(
        &mut self,
        clients: &[Client],
        step: u64,
        weight: f32,
        parts: &[Part<'_>],
    ) -> Result<Receipt> {
        let (version, result) = self.table.news(clients, 0).await?;
        if version <= step {
            let left = self.deliver(clients, result, step, weight, parts, None).await?;
            if left.outcome == Outcome::Duplicate {
                return Ok(left);
            }
        }
        let arrive = Action::Arrive { id: self.last_push, step };
        worst(vec![self.table.ask_home(clients, arrive).await?])
    }

    /// Gives the push to every slice, or to none if one refuses it.
    async fn deliver(
        &mut self,
        clients: &[Client],
        result: Option<StepResult>,
        step: u64,
        weight: f32,
        parts: &[Part<'_>],
        mut output: Option<&mut [f32]>,
    ) -> Result<Receipt> {
        let (table, id, then_pull) = (&self.table, self.last_push, output.is_some());
        if parts.len() == 1 {
            self.unanswered = Some(step);
            let push = Action::Push { id, step, weight, then_pull };
            return worst(table.ask(clients, result, push, parts, output).await?);
        }
        let offer = table.request(result, Action::Offer { id, step, weight });
        let (confirm, empty) =
            (Action::Confirm { id, step, then_pull }, vec![Part::default(); parts.len()]);
        let mut is_repeat = false;
        loop {
            table.offer(clients, &offer, id, parts).await?;
            self.unanswered = Some(step);
            match table.ask(clients, None, confirm, &empty, output.as_deref_mut()).await {
                // A server took this worker for gone, and dropped the offer.
                Err(error) if error.kind() == ErrorKind::Cancelled && !is_repeat => {
                    is_repeat = true
                }
                replies => return worst(replies?),
            }
        }
    }
}

impl Remote {
    /// The values in a dense table, or in a row of a sparse one.
    pub fn width(&self) -> usize {
        match self.spec.shape {
            Shape::Dense { length } => length,
            Shape::Sparse { width } => width,
        }
    }

    /// The values that go with `ids`, which a dense table ignores.
    pub fn length(&self, ids: &[u64]) -> usize {
        if self.is_dense() { self.width() } else { self.width().saturating_mul(ids.len()) }
    }

    pub fn is_dense(&self) -> bool {
        matches!(self.spec.shape, Shape::Dense { .. })
    }

    pub fn check_length(&self, what: &str, ids: &[u64], values: &[f32]) -> Result<()> {
        let (given, needed) = (values.len(), self.length(ids));
        if given == needed {
            return Ok(());
        }
        Err(invalid(format!("the {what} has {given} values, but must have {needed}")))
    }

    /// One pusher's rows with those for the same id added up, where the servers would otherwise
    /// give each a weight of its own. `None` if they can go as they are.
    pub fn without_repeats(
        &self,
        ids: &[u64],
        values: &[f32],
    ) -> Result<Option<(Vec<u64>, Vec<f32>)>> {
        if self.spec.combine != Combine::WeightedMean || values.len() != self.length(ids) {
            return Ok(None);
        }
        let (width, mut order) = (self.width(), arrays::with_capacity(ids.len())?);
        order.extend(ids.iter().copied().zip(0_usize..));
        order.sort_unstable();
        let repeats = order.chunk_by(|a, b| a.0 == b.0);
        let count = repeats.clone().count();
        if count == ids.len() {
            return Ok(None);
        }
        let (mut ids, mut sums) = (arrays::with_capacity(count)?, arrays::zeroed(count * width)?);
        for (repeats, sum) in repeats.zip(sums.chunks_exact_mut(width)) {
            ids.push(repeats[0].0);
            repeats.iter().for_each(|(_, at)| add(sum, &values[at * width..][..width]));
        }
        Ok(Some((ids, sums)))
    }

    pub async fn pull(&self, at_least: u64, ids: &[u64], output: &mut [f32]) -> Result<u64> {
        self.try_pull(at_least, ids, output).await.map_err(failed("pull from", &self.spec))
    }

    /// Pulls into a new buffer.
    pub async fn fetch(&self, at_least: u64, ids: &[u64]) -> Result<super::Pulled> {
        // Past the servers' limits, the buffer might not even fit the memory.
        let clients = self.worker.clients().await?;
        let limit = clients[0].terms.max_request_bytes * clients.len();
        wire::check_size(0, self.length(ids), limit).map_err(failed("pull from", &self.spec))?;
        let mut values =
            arrays::zeroed(self.length(ids)).map_err(failed("pull from", &self.spec))?;
        Ok(super::Pulled { version: self.pull(at_least, ids, &mut values).await?, values })
    }

    async fn try_pull(&self, mut at_least: u64, ids: &[u64], output: &mut [f32]) -> Result<u64> {
        self.check_length("output", ids, output)?;
        let (clients, began) = (self.worker.clients().await?, self.worker.caller().clock.now());
        let parts = self.parts(clients, ids, &[])?;
        let scattered = !self.is_dense() && parts.len() > 1;
        let mut gathered = arrays::zeroed(if scattered { output.len() } else { 0 })?;
        loop {
            let target = if scattered { &mut gathered[..] } else { &mut *output };
            let result = self.news(clients, at_least).await?.1;
            let pull = Action::Pull { at_least };
            let (oldest, newest) =
                versions(self.ask(clients, result, pull, &parts, Some(target)).await?)?;
            if oldest == newest || !self.spec.in_lockstep() {
                if scattered {
                    self.reorder(ids, &parts, &gathered, output);
                }
                return Ok(oldest);
            }
            // A step ended between the replies.
            at_least = newest;
            self.worker.check_patience(began)?;
        }
    }

    /// Has every slice keep its part aside. If one does not, the others let go of theirs.
    async fn offer(
        &self,
        clients: &[Client],
        offer: &Query,
        id: PushId,
        parts: &[Part<'_>],
    ) -> Result<()> {
        let holders: Vec<_> = self.slices.iter().map(|slice| &clients[slice.server]).collect();
        let offers = holders.iter().zip(parts).map(|(holder, Part { ids, values })| {
            holder.call(offer, Arrays { ids, values, output: &mut [] })
        });
        let replies = join_all(offers.collect::<Vec<_>>()).await;
        let Some(refusal) = replies.iter().find_map(|reply| reply.as_ref().err()) else {
            return Ok(());
        };
        let withdraw = self.request(None, Action::Withdraw { id });
        let keepers = holders.iter().zip(&replies).filter(|(_, reply)| reply.is_ok());
        let withdrawals = keepers.map(|(holder, _)| holder.call(&withdraw, Arrays::default()));
        // An offer that stays is never confirmed, and the next one replaces it.
        join_all(withdrawals.collect::<Vec<_>>()).await;
        Err(refusal.clone())
    }

    /// The version and the result that a quorum table's other slices must hear of.
    async fn news(&self, clients: &[Client], at_least: u64) -> Result<(u64, Option<StepResult>)> {
        if !self.spec.has_rounds() || self.slices.len() == 1 {
            return Ok((0, None));
        }
        match self.ask_home(clients, Action::Await { at_least }).await? {
            Reply::Version { version, result } => Ok((version, result)),
            _ => Err(wire::unexpected_reply()),
        }
    }

    fn request(&self, result: Option<StepResult>, action: Action) -> Query {
        Query::Table { name: self.spec.name.clone(), result, action }
    }

    async fn ask_home(&self, clients: &[Client], action: Action) -> Result<Reply> {
        clients[self.slices[0].server].call(&self.request(None, action), Arrays::default()).await
    }

    /// Which slice holds a row.
    fn slice_of(&self, id: u64) -> usize {
        let (count, home) = (self.slices.len(), self.slices[0].server);
        let owner = placement::owner(id, count);
        if owner >= home { owner - home } else { owner + count - home }
    }

    /// Cuts up the ids and any values. If a part is over the limit, nothing is to be sent at all.
    fn parts<'a>(
        &self,
        clients: &[Client],
        ids: &'a [u64],
        values: &'a [f32],
    ) -> Result<Vec<Part<'a>>> {
        let mut parts = vec![Part::default(); self.slices.len()];
        if self.is_dense() {
            for (part, slice) in parts.iter_mut().zip(&self.slices) {
                part.values = values.get(slice.range.clone()).unwrap_or_default().into();
            }
            return Ok(parts);
        }
        if let [only] = &mut parts[..] {
            *only = Part { ids: ids.into(), values: values.into() };
        } else {
            let mut rows = values.chunks_exact(self.width());
            for id in ids {
                let part = &mut parts[self.slice_of(*id)];
                arrays::extend(part.ids.to_mut(), &[*id])?;
                arrays::extend(part.values.to_mut(), rows.next().unwrap_or_default())?;
            }
        }
        let limit = clients[0].terms.max_request_bytes;
        parts
            .iter()
            .try_for_each(|it| wire::check_size(it.ids.len(), self.length(&it.ids), limit))?;
        Ok(parts)
    }

    /// Asks every slice at once, even those with no rows to give or take, so that all count the
    /// same steps. `output` gets the slices' values one after another.
    async fn ask(
        &self,
        clients: &[Client],
        result: Option<StepResult>,
        action: Action,
        parts: &[Part<'_>],
        output: Option<&mut [f32]>,
    ) -> Result<Vec<Reply>> {
        let (request, pulls) = (self.request(result, action), output.is_some());
        let mut rest = output.unwrap_or_default();
        let calls = self.slices.iter().zip(parts).map(|(slice, Part { ids, values })| {
            let length = if self.is_dense() { slice.range.len() } else { self.length(ids) };
            let output = rest.split_off_mut(..if pulls { length } else { 0 }).unwrap_or_default();
            clients[slice.server].call(&request, Arrays { ids, values, output })
        });
        try_join_all(calls.collect::<Vec<_>>()).await
    }

    /// Copies rows that are `gathered` slice by slice into the order of `ids`.
    fn reorder(&self, ids: &[u64], parts: &[Part<'_>], mut gathered: &[f32], output: &mut [f32]) {
        let width = self.width();
        let rows_of = |part: &Part<'_>| {
            gathered.split_off(..part.ids.len() * width).unwrap_or_default().chunks_exact(width)
        };
        let mut rows: Vec<_> = parts.iter().map(rows_of).collect();
        for (id, output) in ids.iter().zip(output.chunks_exact_mut(width)) {
            output.copy_from_slice(rows[self.slice_of(*id)].next().expect("each id has its row"));
        }
    }
}

impl Worker {
    /// Ends the search for a moment at which all slices are at one version.
    pub(super) fn check_patience(&self, began: Duration) -> Result<()> {
        let limit = self.caller().settings.timeout;
        if self.caller().clock.now() < began + limit {
            return Ok(());
        }
        let text =
            format!("the servers were never at one version in {limit:.1?} (ALLHANDS_TIMEOUT)");
        Err(Error::new(ErrorKind::Timeout, text))
    }
}

fn failed(doing: &str, table: &Spec) -> impl FnOnce(Error) -> Error {
    move |error| error.during(format_args!("{doing} table {:?} failed", table.name))
}

/// The oldest and the newest.
fn versions(replies: Vec<Reply>) -> Result<(u64, u64)> {
    replies.into_iter().try_fold((u64::MAX, 0), |(oldest, newest), reply| match reply {
        Reply::Version { version, .. } => Ok((oldest.min(version), newest.max(version))),
        _ => Err(wire::unexpected_reply()),
    })
}

/// The oldest receipt, with the worst outcome.
fn worst(replies: Vec<Reply>) -> Result<Receipt> {
    let receipts = replies.into_iter().map(|reply| match reply {
        Reply::Receipt(receipt) => Ok(receipt),
        _ => Err(wire::unexpected_reply()),
    });
    let receipts: Vec<_> = receipts.collect::<Result<_>>()?;
    let merge = |a: Receipt, b: Receipt| Receipt {
        outcome: a.outcome.max(b.outcome),
        ..std::cmp::min_by_key(a, b, |receipt| receipt.version)
    };
    receipts.into_iter().reduce(merge).ok_or_else(wire::unexpected_reply)
}
