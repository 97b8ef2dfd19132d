//! The async API. This file has the group itself, and the others each a family of its calls.

mod builder;
mod call;
mod elastic;
mod execution;
mod gathering;
mod messaging;
mod options;
mod overlap;
mod reductions;
mod request;
mod split;
mod stragglers;
mod uneven;
mod values;

pub use builder::Builder;
pub(crate) use options::Options;
pub use overlap::Pending;
pub use request::{Collective, Request};

use crate::{
    Error, ErrorKind, Result,
    bootstrap::{self, Reception},
    monitor::{Evidence, Family, Watch},
    progress::mailbox::Post,
    progress::{Engine, Idler, Scratch, Topology},
    rendezvous::Store,
    runtime::Node,
    runtime::roster::Roster,
    stragglers::Recorder,
    types::settings::{FOREVER, Settings},
};
use allhands_transports::Waiter;
use futures_util::FutureExt;
use parking_lot::Mutex;
use std::{
    fmt,
    sync::{Arc, Weak},
    time::Duration,
};

/// The ranks of a job, as one of them sees it: what Gloo calls a context and MPI a communicator.
///
/// Every rank must make the same collective calls in the same order. The group and its futures are
/// `Send`, and run on any executor. [`blocking::Group`](crate::blocking::Group) needs none.
///
/// ```
/// use allhands::{Group, Op::Max};
///
/// # pollster::block_on(async {
/// let mut group = Group::from_env().await?;
/// let worst_loss = group.allreduce_one(0.25_f32, Max).await?;
/// let row_counts = group.allgather_one(1000_u64).await?;
/// assert_eq!(row_counts.len(), group.size());
/// # Ok::<_, allhands::Error>(()) }).unwrap();
/// ```
///
/// # Errors
///
/// These rules hold for every call. Arguments that make no sense give [`ErrorKind::Argument`] before
/// anything is sent, and the group stays usable. Any other error names the ranks at fault and
/// poisons the group: later calls fail at once with the same error, until [`shrink`](Self::shrink)
/// succeeds. After a failed call, buffers that it writes hold unspecified values, and buffers that
/// it only reads are intact.
///
/// # Cancel safety
///
/// Dropping a call's future is always sound. Unless the call says otherwise, dropping it after its
/// first poll poisons the group, and the other ranks learn that this one cancelled.
///
/// # Leaving
///
/// Dropping the group says goodbye and does not wait. A job needs no closing barrier: a rank may
/// exit as soon as its last call has returned.
pub struct Group {
    pub(crate) engine: Engine,
    pub(crate) seat: Seat,
    pub(crate) post: Arc<Mutex<Post>>,
    pub(crate) recorder: Option<Box<Recorder>>,
    topology: Topology,
    /// The number of the next collective call.
    number: u64,
    /// Counts collective calls and messages.
    serial: u64,
    /// The messages that this rank has sent, less those that it has received.
    unreceived: i64,
    timeout_ms: u64,
    /// For the next call.
    next: Options,
    poison: Option<Error>,
    /// Reused by calls with uneven parts, and by `allreduce_many`.
    offsets: [Vec<usize>; 2],
    counts: [Vec<u64>; 2],
    pack: Scratch,
    worker: Option<overlap::Worker>,
    lineage: Lineage,
}

/// What a rank brings to every group that it is in.
#[derive(Clone)]
pub(crate) struct Seat {
    pub node: Arc<Node>,
    pub settings: Arc<Settings>,
    /// Under the job's prefix. A group made by splitting has none.
    pub store: Option<Arc<dyn Store>>,
    /// All the ranks that may compete for cores: those of the group that was split, if any.
    pub census: Arc<Roster>,
    pub blocking: bool,
}

/// What outlives a regrouping.
#[derive(Default)]
struct Lineage {
    /// The group as the user last knew it.
    known: Option<Arc<Roster>>,
    former: Vec<Option<usize>>,
    /// Whether newcomers may apply.
    elastic: bool,
    reception: Option<Reception>,
    /// The current watch, for abort handles.
    watch: Arc<Mutex<Weak<Watch>>>,
}

impl Group {
    /// Forms the group that the launcher's variables describe. With no launcher it is a group of one.
    ///
    /// It knows `allhands run`, torchrun, Horovod, Paddle, Open MPI, MPICH, Slurm and Kubernetes
    /// indexed Jobs. With `ALLHANDS_JOIN=1` it [joins](Builder::join) a running job. Otherwise it
    /// fails and cancels as [`Builder::connect`] does.
    pub async fn from_env() -> Result<Self> {
        bootstrap::from_env(false).await
    }

    /// Starts the settings for `rank` in a group of `size`.
    pub fn builder(rank: usize, size: usize) -> Builder {
        Builder::new(rank, size)
    }

    /// A group that is watched, and has no data links until it is wired.
    pub(crate) fn unformed(seat: Seat, roster: Arc<Roster>, family: Family) -> Result<Self> {
        let (endpoint, size) = (seat.node.endpoint(), roster.members.len());
        let absent = || Error::new(ErrorKind::Corrupt, "this rank is not in its group's roster");
        let rank = roster.rank_of(endpoint.contact().id).ok_or_else(absent)?;
        let counted = seat.census.rank_of(endpoint.contact().id);
        let (ranks, cores) = counted.map_or((1, 1), |rank| seat.census.ranks_and_cores(rank));
        let cores = seat.settings.tuning.cores.unwrap_or(cores);
        let watch = Watch::start(endpoint.clone(), roster, rank, family)?;
        let mut waiter = Waiter::new(watch.bell.clone(), ranks.div_ceil(cores), endpoint.runtime())
            .inspect_err(|_| watch.close(None))?;
        waiter.set_blocking(seat.blocking);
        let heads: Vec<usize> = (0..size).collect();
        let (recorder, number, serial, next, poison, offsets, counts, pack, worker) =
            Default::default();
        Ok(Self {
            topology: Topology::new(rank, &heads, &watch.roster, None, &seat.settings),
            post: Post::start(&watch),
            lineage: Lineage {
                watch: Arc::new(Arc::downgrade(&watch).into()),
                ..Lineage::default()
            },
            timeout_ms: milliseconds(seat.settings.timeout),
            engine: Engine::new(Idler::new(waiter, watch), size),
            seat,
            recorder,
            number,
            serial,
            unreceived: 0,
            next,
            poison,
            offsets,
            counts,
            pack,
            worker,
        })
    }

    pub(crate) fn set_hosts(&mut self, heads: &[usize]) {
        let (ranks, cores) = self.seat.census.ranks_and_cores(0);
        let cores = self.seat.settings.tuning.cores.unwrap_or(cores);
        let too_few = (ranks > cores).then_some(cores);
        self.topology =
            Topology::new(self.rank(), heads, &self.watch().roster, too_few, &self.seat.settings);
    }

    /// The last step of wiring.
    pub(crate) fn formed(&mut self) -> Result<()> {
        if self.engine.slots.is_none() && self.topology.largest_host == 1 {
            self.set_hosts(&(0..self.size()).collect::<Vec<_>>());
        }
        let (watch, settings) = (self.watch().clone(), &self.seat.settings);
        let known = self
            .lineage
            .known
            .replace(watch.roster.clone())
            .unwrap_or_else(|| watch.roster.clone());
        self.lineage.former =
            watch.roster.members.iter().map(|member| known.rank_of(member.contact.id)).collect();
        let (folder, is_root) =
            (settings.record.as_deref(), Arc::ptr_eq(&self.seat.census, &watch.roster));
        let recorder = Recorder::new(
            self.rank(),
            self.size(),
            settings.stragglers,
            folder,
            watch.roster.id,
            is_root,
        );
        self.recorder = recorder
            .map_err(|error| Error::from(error).during("cannot write to ALLHANDS_RECORD"))?
            .map(Box::new);
        let (flush, post, bell) = (
            self.recorder.as_ref().and_then(|it| it.flusher()),
            Arc::downgrade(&self.post),
            watch.bell.clone(),
        );
        let chores = move || {
            flush.iter().for_each(|flush| flush());
            let moved = post
                .upgrade()
                .and_then(|post| Some(post.try_lock()?.relieve_senders()))
                .unwrap_or(false);
            if moved {
                bell.ring();
            }
            moved
        };
        let _ = watch.chores.set(Box::new(chores));
        Ok(())
    }

    #[inline]
    pub(crate) fn watch(&self) -> &Arc<Watch> {
        &self.engine.idler.watch
    }

    /// This process's number in the group, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.topology.all.me
    }

    /// How many ranks the group has.
    #[inline]
    pub fn size(&self) -> usize {
        self.topology.all.size()
    }

    /// This rank's number among those on its host, from 0: the usual way to choose a GPU. Containers
    /// with networks of their own count as hosts of their own.
    pub fn local_rank(&self) -> usize {
        self.count_local(self.rank())
    }

    /// How many ranks are on this rank's host.
    pub fn local_size(&self) -> usize {
        self.count_local(self.size())
    }

    fn count_local(&self, below: usize) -> usize {
        let members = &self.watch().roster.members;
        members[..below].iter().filter(|member| member.place == members[self.rank()].place).count()
    }

    /// Gives the next call, and only that, its own timeout: `group.within(limit).barrier()`.
    pub fn within(&mut self, limit: Duration) -> &mut Self {
        self.next.timeout_ms = Some(milliseconds(limit));
        self
    }

    /// Fails the group on every rank, which all learn who aborted and why. It does not wait.
    pub fn abort(&self, reason: &str) {
        self.abort_handle().abort(reason);
    }

    /// A way to [`abort`](Self::abort) from another thread, which ends a call in progress at once.
    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle(self.lineage.watch.clone())
    }

    /// Leaves the group like a drop, but waits until its threads, sockets and keys in the store are
    /// gone. It waits for no other rank, except in allreduces that were started and are unfinished.
    ///
    /// # Errors
    /// Gives the group's failure, if it had one. A rank that only sent in its last call may learn of
    /// a mismatch this way.
    ///
    /// # Cancel safety
    /// Dropping the future drops the group.
    pub async fn close(mut self) -> Result<()> {
        if let Some(worker) = self.worker.take() {
            worker.stop().await;
        }
        let (node, failure) =
            (self.seat.node.clone(), self.poison.take().or_else(|| self.watch().failure()));
        if let Some(reception) = self.lineage.reception.take() {
            let closing = reception.close();
            node.endpoint().run(closing.map(Ok)).await?;
        }
        drop(self);
        if let Some(node) = Arc::into_inner(node) {
            node.stop().await;
        }
        failure.map_or(Ok(()), Err)
    }

    /// The transport and algorithm of the last collective call, for people to read.
    #[doc(hidden)]
    pub fn describe_last(&self) -> String {
        format!("{} {}", self.topology.transport(), self.engine.signature.scheme())
    }

    fn flush_record(&self) {
        self.recorder.iter().filter_map(|recorder| recorder.flusher()).for_each(|flush| flush());
    }
}

fn milliseconds(limit: Duration) -> u64 {
    limit.min(FOREVER).as_micros().div_ceil(1000) as u64
}

impl Drop for Group {
    fn drop(&mut self) {
        if !self.watch().is_ours() {
            return;
        }
        self.watch().close(std::thread::panicking().then(|| "it panicked".to_owned()));
        self.flush_record();
        if let Some(reception) = self.lineage.reception.take() {
            let (closing, node) = (reception.close(), self.seat.node.clone());
            self.seat.node.endpoint().runtime().spawn(async move {
                closing.await;
                drop(node);
            });
        }
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Group")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}

/// Aborts a group from any thread. It follows the group through `shrink` and `grow`.
#[derive(Clone)]
pub struct AbortHandle(Arc<Mutex<Weak<Watch>>>);

impl AbortHandle {
    /// See [`Group::abort`]. It does nothing once the group has failed or is gone. The reason is cut
    /// at 1,000 characters.
    pub fn abort(&self, reason: &str) {
        let watch = self.0.lock().upgrade();
        if let Some(watch) = watch {
            let deed = format!("aborted: {reason:.1000}");
            watch.report(Evidence::Proof(ErrorKind::Aborted, vec![watch.rank], deed));
        }
    }
}

impl fmt::Debug for AbortHandle {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("AbortHandle").finish_non_exhaustive()
    }
}
