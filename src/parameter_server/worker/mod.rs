//! The worker: it finds the servers, declares tables, and says when it is done.

mod checkpoint;
mod client;
mod dense;
mod handle;
mod share;
mod sparse;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::sync::OnceCell;

pub use self::checkpoint::Checkpoint;
use self::client::{Arrays, Caller, Client};
pub use self::dense::DenseTable;
use self::handle::Handle;
pub use self::share::{DenseShare, SparseShare};
pub use self::sparse::{Prefetch, SparseTable};
use super::clock::AwakeClock;
use super::declaration::{Initial, Shape, Spec};
use super::wire::Query;
use super::{Declaration, blocking};
use crate::runtime::{self, Runtime};
use crate::types::settings::{FOREVER, Secret, Settings};
use crate::{Error, ErrorKind, IntoStore, Result};

/// One of a job's workers. Clones, and the tables that they declare, are all the same worker.
///
/// The [module](super) lists the errors that its calls share. Its futures run on any executor.
/// Dropping the last clone and table without [`complete`](Self::complete) counts as vanishing.
#[derive(Clone)]
pub struct Worker(Arc<Inner>);

struct Inner {
    caller: Arc<Caller>,
    clients: OnceCell<Vec<Client>>,
    _node: Runtime,
}

/// Sets up a [`Worker`]. Defaults come from the `ALLHANDS_*` settings of the same names.
///
/// `W` is the kind of worker that it makes: [`Worker`] or [`blocking::Worker`].
#[derive(Clone, Debug)]
#[must_use]
pub struct WorkerBuilder<W = Worker> {
    id: usize,
    settings: Result<Settings>,
    makes: PhantomData<fn() -> W>,
}

/// Values that were pulled into a buffer of their own.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Pulled {
    /// The version that they belong to. If an asynchronous table's slices differ, the oldest.
    pub version: u64,
    /// A dense table's values, or the rows one after another.
    pub values: Vec<f32>,
}

impl<W> WorkerBuilder<W> {
    /// Keeps jobs apart in one store.
    pub fn job(self, job: impl Into<String>) -> Self {
        self.with(|settings| Settings { job: job.into(), ..settings })
    }

    /// The servers' secret.
    pub fn secret(self, secret: impl Into<String>) -> Self {
        self.with(|settings| Settings { secret: Some(Secret(secret.into())), ..settings })
    }

    /// How long one request may take. A server that says nothing gets two seconds more.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.with(|settings| Settings { timeout: timeout.min(FOREVER), ..settings })
    }

    /// How long the first call looks for the servers.
    pub fn connect_timeout(self, timeout: Duration) -> Self {
        self.with(|settings| Settings { connect_timeout: timeout.min(FOREVER), ..settings })
    }

    fn with(self, change: impl FnOnce(Settings) -> Settings) -> Self {
        Self { settings: self.settings.map(change), ..self }
    }

    fn make(self, store: impl IntoStore) -> Result<Worker> {
        let (worker, settings) = (self.id, self.settings?);
        if u32::try_from(worker).is_err() {
            return Err(Error::new(ErrorKind::Setting, format!("there is no worker {worker}")));
        }
        let (store, node) =
            (store.into_store(settings.secret())?, Runtime::start(&settings, false)?);
        let (session, endpoint) = (u64::from_le_bytes(runtime::random()?), node.endpoint().clone());
        let clock = AwakeClock::start(endpoint.runtime());
        let caller = Arc::new(Caller { worker, session, settings, store, endpoint, clock });
        Ok(Worker(Arc::new(Inner { caller, clients: OnceCell::new(), _node: node })))
    }
}

impl WorkerBuilder<Worker> {
    /// The same settings, for a [`blocking::Worker`].
    pub fn blocking(self) -> WorkerBuilder<blocking::Worker> {
        WorkerBuilder { id: self.id, settings: self.settings, makes: PhantomData }
    }

    /// Makes the worker. It looks for the servers in `store` when it first needs them.
    ///
    /// # Errors
    /// If a setting or the store's URL does not parse, or no thread can be started.
    pub fn open(self, store: impl IntoStore) -> Result<Worker> {
        self.make(store)
    }
}

impl WorkerBuilder<blocking::Worker> {
    /// Makes the worker, which looks for the servers when it first needs them. It fails as the
    /// async form does.
    pub fn open(self, store: impl IntoStore) -> Result<blocking::Worker> {
        self.make(store).map(blocking::Worker)
    }
}

impl Worker {
    /// Begins to set up the worker numbered `id`, from 0.
    pub fn builder(id: usize) -> WorkerBuilder {
        WorkerBuilder { id, settings: Settings::from_env(), makes: PhantomData }
    }

    /// This worker's number.
    pub fn id(&self) -> usize {
        self.0.caller.worker
    }

    /// Declares a dense table of `length` values. If the name is taken, or was restored from a
    /// checkpoint, this gives that table, whose rule, mode and values stand.
    ///
    /// # Errors
    /// [`Argument`](ErrorKind::Argument) if the name is taken by a table of another shape, the
    /// servers do not know the rule, or a slice would be over their limit.
    ///
    /// # Cancel safety
    /// The declaration may have counted. It is safe to repeat.
    pub async fn dense(&self, table: &Declaration, length: usize) -> Result<DenseTable> {
        Handle::declare(self, table.spec(Shape::Dense { length }), None).await.map(DenseTable)
    }

    /// Like [`dense`](Self::dense), but a new table starts as `values`.
    ///
    /// # Errors
    /// Those of [`dense`](Self::dense).
    ///
    /// # Cancel safety
    /// If the declaration has counted, other workers wait for the values until it is repeated.
    pub async fn dense_from(&self, table: &Declaration, values: &[f32]) -> Result<DenseTable> {
        let spec = table.spec(Shape::Dense { length: values.len() });
        let spec = Spec { initial: Initial::Given, ..spec };
        Handle::declare(self, spec, Some(values)).await.map(DenseTable)
    }

    /// Like [`dense`](Self::dense), for a sparse table with 1 to 65,536 values in a row.
    ///
    /// # Errors
    /// Those of [`dense`](Self::dense).
    ///
    /// # Cancel safety
    /// The declaration may have counted. It is safe to repeat.
    pub async fn sparse(&self, table: &Declaration, width: usize) -> Result<SparseTable> {
        Handle::declare(self, table.spec(Shape::Sparse { width }), None).await.map(SparseTable)
    }

    /// Takes this worker out of those that steps wait for, for good. Its pushes so far still
    /// count, and it may go on pulling until the servers finish.
    ///
    /// # Errors
    /// If a server cannot be told.
    ///
    /// # Cancel safety
    /// Some servers may have been told. It is safe to repeat.
    pub async fn complete(&self) -> Result<()> {
        let clients = self.clients().await?.iter();
        let told = clients.map(|client| client.call(&Query::Complete, Arrays::default()));
        // One server's failure must not keep the others from finishing.
        let told: Result<Vec<_>> = futures_util::future::join_all(told).await.into_iter().collect();
        told.map(drop).map_err(|error| error.during("complete failed"))
    }

    fn caller(&self) -> &Caller {
        &self.0.caller
    }

    async fn clients(&self) -> Result<&[Client]> {
        let connect = || self.0.caller.endpoint.run(connect(self.0.caller.clone()));
        Ok(self.0.clients.get_or_try_init(connect).await?)
    }
}

async fn connect(caller: Arc<Caller>) -> Result<Vec<Client>> {
    let deadline = caller.clock.now() + caller.settings.connect_timeout;
    let first = caller.clone().connect(0, deadline).await?;
    let others = (1..first.terms.servers).map(|server| caller.clone().connect(server, deadline));
    let mut clients = try_join_all(others).await?;
    if let Some(odd) = clients.iter().find(|client| client.terms != first.terms) {
        let (a, b) = (&first, odd);
        let text = format!("{} has {:?}, but {} has {:?}", a.name, a.terms, b.name, b.terms);
        return Err(Error::new(ErrorKind::Setting, text));
    }
    clients.insert(0, first);
    Ok(clients)
}

impl fmt::Debug for Worker {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Worker").field("id", &self.id()).finish_non_exhaustive()
    }
}
