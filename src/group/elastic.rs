//! Going on without some ranks, and taking in new ones.

use super::{Group, Seat, call::check};
use crate::{
    Error, ErrorKind, Op, Quorum, Result,
    algorithms::broadcast,
    bootstrap::Reception,
    monitor::{Attempt, Family},
    progress::Fault,
    runtime::roster::{MAX_SIZE, Member},
    types::signature::{Operation, Signature},
};
use bytemuck::bytes_of_mut;
use std::{sync::Arc, time::Duration};

/// What rank 0 tells the others in place of a number of newcomers.
const TOO_FEW: u64 = u64::MAX;

impl Group {
    /// After a failure, agrees with the other survivors on who is left. The group becomes theirs,
    /// renumbered in the old order, and works again.
    ///
    /// It waits, up to the call timeout, for every rank that is alive and not at fault. It needs
    /// neither rank 0 nor the store, and carries on through further failures. It discards messages
    /// that were sent and not received, and poisons the groups that were split from this one: split
    /// again. `docs/elastic.md` shows the whole pattern.
    ///
    /// # Errors
    /// [`ErrorKind::NoQuorum`] unless the survivors are more than half of the ranks not known to have
    /// exited, and at least the [least size](crate::Builder::min_size). The attempt can be repeated.
    /// [`ErrorKind::Evicted`] if the others have given up this rank.
    ///
    /// # Cancel safety
    /// After a drop the group is poisoned, and `shrink` can be called again.
    pub async fn shrink(&mut self) -> Result<()> {
        let options = self.claim_options();
        // With no failure yet, this shows a rank that left, or that makes another call, to all.
        let _ = self.run_barrier(options, Operation::Shrink).await;
        self.next.timeout_ms = options.timeout_ms;
        // Ranks that wait for this one in a related group must come here too.
        self.watch().fail_family();
        self.regroup(Vec::new()).await.map_err(|error| error.during("shrink failed"))
    }

    /// Admits the processes that are waiting to [join](crate::Builder::join), as the highest ranks,
    /// and returns how many. With nobody waiting it costs a broadcast of 8 bytes.
    ///
    /// Newcomers can apply from the first call on. Ranks that fail meanwhile are left out, as in
    /// [`shrink`](Self::shrink), whose errors and cancel safety apply. It returns 0 only if the group
    /// is unchanged: if it regrouped and every newcomer was lost, it returns 1.
    ///
    /// # Errors
    /// Also [`ErrorKind::Argument`] if newcomers wait while a message has been sent and not received,
    /// since it would be lost. The group stays usable, and the newcomers go on waiting.
    pub async fn grow(&mut self) -> Result<usize> {
        self.admit(None).await
    }

    /// Like [`grow`](Self::grow), but waits for newcomers. The `quorum` counts the members too: it
    /// returns as soon as the group can reach the threshold, and admits no more than that. When the
    /// window ends first, it admits those who came.
    ///
    /// # Errors
    /// Also [`ErrorKind::NoQuorum`] if they do not make up the minimum, which leaves the group usable.
    pub async fn grow_to(&mut self, quorum: Quorum) -> Result<usize> {
        self.admit(Some(quorum)).await
    }

    /// For each rank, its number before the last `shrink` or `grow` that changed the group, or `None`
    /// if it has just joined. After a `split`, it is its number in the group that was split.
    pub fn former_ranks(&self) -> &[Option<usize>] {
        &self.lineage.former
    }

    /// Gives the least of the ranks' steps, which is the last that all have finished. A failed call
    /// may have finished on some ranks only, so call this after regrouping, and go back to that step.
    ///
    /// A rank with no state, such as a newcomer, passes `None`. The result is `None` if all do.
    pub fn agree_on_step(
        &mut self,
        finished: Option<u64>,
    ) -> impl Future<Output = Result<Option<u64>>> {
        let all = self.allreduce_one(finished.map_or([1, u64::MAX], |step| [0, step]), Op::Min);
        async { all.await.map(|[nobody, least]| (nobody == 0).then_some(least)) }
    }

    async fn admit(&mut self, quorum: Option<Quorum>) -> Result<usize> {
        let (mut options, operation, size) = (self.claim_options(), Operation::Grow, self.size());
        check(self.seat.store.is_some(), operation, || {
            "only a group that was formed through a store can grow".into()
        })?;
        self.lineage.elastic = true;
        self.open_reception();
        let window = quorum.map_or(0, |quorum| super::milliseconds(quorum.window()));
        options.timeout_ms = Some(options.timeout_ms.unwrap_or(self.timeout_ms) + window);
        let call = self.begin(options, Signature::new(operation), operation, 0)?;
        let flow = async {
            let watch = call.group.watch().clone();
            let mut newcomers = match (&call.group.lineage.reception, quorum) {
                (Some(reception), Some(quorum)) => {
                    let (round, watching) = (reception.collect(size, quorum), watch.clone());
                    let wait = async move { Ok(tokio::select! { came = round => Some(came), () = watching.trouble() => None }) };
                    watch.endpoint.run(wait).await.ok().flatten().ok_or(Fault::VERDICT)?
                }
                (reception, _) => Some(reception.as_ref().map(Reception::waiting).unwrap_or_default()),
            };
            newcomers.iter_mut().for_each(|newcomers| newcomers.truncate(MAX_SIZE - size));
            let mut count = newcomers.as_ref().map_or(TOO_FEW, |newcomers| newcomers.len() as u64);
            broadcast(&mut call.group.steps(None, bytes_of_mut(&mut count)), 0).await?;
            Ok((count, newcomers.unwrap_or_default()))
        }
        .await;
        match call.finish(flow).await? {
            (0, _) => Ok(0),
            (TOO_FEW, _) => {
                let text = format!(
                    "too few processes came to make a group of {}",
                    quorum.map_or(0, |it| it.minimum())
                );
                Err(Error::new(ErrorKind::NoQuorum, text).during("grow_to failed"))
            }
            (_, newcomers) => {
                let unreceived = self.allreduce_one(self.unreceived, Op::Sum).await?;
                check(unreceived == 0, operation, || {
                    format!("newcomers wait, but {unreceived} sent messages must be received first")
                })?;
                self.regroup(newcomers).await.map_err(|error| error.during("grow failed"))?;
                Ok(self.lineage.former.iter().filter(|former| former.is_none()).count().max(1))
            }
        }
    }

    fn open_reception(&mut self) {
        if let (Some(store), None, true) =
            (&self.seat.store, &self.lineage.reception, self.lineage.elastic && self.rank() == 0)
        {
            self.lineage.reception = Some(Reception::open(&self.seat, store.clone()));
        }
    }

    /// Agrees on the next group and forms it, again and again if ranks fail meanwhile.
    pub(crate) async fn regroup(&mut self, mut newcomers: Vec<Member>) -> Result<()> {
        let window = Duration::from_millis(self.next.timeout_ms.take().unwrap_or(self.timeout_ms));
        let mut fruitless = 0;
        loop {
            let (watch, size) = (self.watch().clone(), self.size());
            let attempt = Attempt {
                window,
                min_size: self.seat.settings.min_size,
                newcomers: std::mem::take(&mut newcomers),
            };
            // The others may decide whatever becomes of this attempt, so this group takes no more calls.
            watch.progress.begin(0, crate::monitor::Mode::Regrouping, 0);
            let agreeing = watch.clone();
            let plan = watch.endpoint.run(async move { agreeing.regroup(attempt).await }).await?;
            let kept = plan.kept.iter().map(|&rank| watch.roster.members[rank].clone());
            let roster =
                Arc::new(watch.roster.derive(b"regroup", kept.chain(plan.newcomers).collect()));
            let is_root = Arc::ptr_eq(&self.seat.census, &watch.roster);
            let seat = Seat {
                census: if is_root { roster.clone() } else { self.seat.census.clone() },
                ..self.seat.clone()
            };
            let mut next = Self::unformed(seat, roster.clone(), Family::default())?;
            if watch.may_be_given_up() {
                next.watch().doubt();
            }
            next.lineage = std::mem::take(&mut self.lineage);
            *next.lineage.watch.lock() = Arc::downgrade(next.watch());
            *self = next;
            self.lineage
                .reception
                .iter()
                .for_each(|reception| reception.welcome(&roster, &plan.kept));
            self.open_reception();
            let Err(error) = self.wire().await else { return Ok(()) };
            // Ranks that are all alive but cannot connect would go round for ever.
            fruitless = if self.size() < size { 0 } else { fruitless + 1 };
            if fruitless == 3 {
                return Err(error);
            }
        }
    }

    pub(crate) fn mark_joined(&mut self, former: Vec<Option<usize>>) {
        (self.lineage.elastic, self.lineage.former) = (true, former);
        self.open_reception();
    }
}
