//! The server as its owner sees it.

mod pool;
mod serve;
pub(super) mod state;
mod table;

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::serve::Host;
use self::state::State;
use super::checkpoint::Folder;
use super::clock::AwakeClock;
use super::rule::{Rule, Rules};
use super::wire::{self, Record, Terms};
use super::{blocking, on_disk};
use crate::rendezvous::{Store, retry};
use crate::runtime::{Endpoint, Runtime, frame};
use crate::stragglers::Report;
use crate::types::settings::{FOREVER, Secret, Settings};
use crate::{Error, ErrorKind, IntoStore, Result};

const MAX_SERVERS: usize = 4096;
const MAX_WORKERS: usize = 65_536;

/// One of a job's servers. It runs on a thread of its own, and stops when this is dropped.
pub struct Server {
    host: Arc<Host>,
    node: Runtime,
}

/// Sets up a [`Server`]. Defaults come from the `ALLHANDS_*` settings of the same names.
///
/// `S` is the kind of server that it makes: [`Server`] or [`blocking::Server`].
#[must_use]
pub struct ServerBuilder<S = Server> {
    index: usize,
    terms: Terms,
    settings: Result<Settings>,
    max_rows: usize,
    rules: Rules,
    checkpoints: Option<PathBuf>,
    restore: Option<String>,
    makes: PhantomData<fn() -> S>,
}

impl Server {
    /// Begins to set up server `index` of `servers`, of which there may be up to 4,096.
    pub fn builder(index: usize, servers: usize) -> ServerBuilder {
        ServerBuilder {
            index,
            terms: Terms { servers, workers: 0, max_request_bytes: 1 << 30, restored: None },
            settings: Settings::from_env(),
            max_rows: 100_000_000,
            rules: Rules::default(),
            checkpoints: None,
            restore: None,
            makes: PhantomData,
        }
    }

    /// Waits until every worker has completed.
    ///
    /// # Errors
    /// Once all the workers that have not completed are disconnected: at once with the cause, if a
    /// table has failed, and otherwise [`Timeout`](ErrorKind::Timeout) if none comes in time.
    ///
    /// # Cancel safety
    /// Dropping the future changes nothing.
    pub async fn finished(&self) -> Result<()> {
        let host = self.host.clone();
        self.node.endpoint().run(async move { host.finished().await }).await
    }

    /// Which worker is slowest to push to `table`, which the report calls a rank. It is `None` if
    /// this server holds no part of the table. Of a quorum table, only the server that runs the
    /// rounds has anything to report.
    pub fn stragglers(&self, table: &str) -> Option<Report> {
        self.host.with(|state, now| Some(state.tables.get(table)?.steps.stragglers(now)))
    }
}

impl<S> ServerBuilder<S> {
    /// How many workers the job has, from 1 to 65,536. They are numbered from 0. This must be set.
    pub fn workers(mut self, workers: usize) -> Self {
        self.terms.workers = workers;
        self
    }

    /// Registers an update rule, for [`Update::custom`](super::Update::custom).
    pub fn rule(mut self, name: &str, rule: impl Rule) -> Self {
        self.rules.register(name, rule);
        self
    }

    /// The folder for checkpoints, which all of the job's servers must share.
    pub fn checkpoints(self, folder: impl Into<PathBuf>) -> Self {
        Self { checkpoints: Some(folder.into()), ..self }
    }

    /// Starts from the checkpoint `name`, which any number of servers may have written.
    pub fn restore(self, name: &str) -> Self {
        Self { restore: Some(name.to_owned()), ..self }
    }

    /// The most bytes of ids and values in a request or a reply, and so in a dense table's slice.
    /// The default is 1 GiB.
    pub fn max_request_bytes(mut self, bytes: usize) -> Self {
        self.terms.max_request_bytes = bytes.min(u32::MAX as usize);
        self
    }

    /// The most rows of one table on this server. The default is 100 million. Like the limit on
    /// requests, it is cut down to `u32::MAX`.
    pub fn max_rows(self, max_rows: usize) -> Self {
        Self { max_rows, ..self }
    }

    /// Keeps jobs apart in one store.
    pub fn job(self, job: impl Into<String>) -> Self {
        self.set(|settings| settings.job = job.into())
    }

    /// The secret that every worker must prove.
    pub fn secret(self, secret: impl Into<String>) -> Self {
        self.set(|settings| settings.secret = Some(Secret(secret.into())))
    }

    /// An interface, address or subnet to listen on.
    pub fn interface(self, interface: impl Into<String>) -> Self {
        self.set(|settings| settings.interface = Some(interface.into()))
    }

    /// The ports to choose from.
    pub fn ports(self, ports: RangeInclusive<u16>) -> Self {
        self.set(|settings| settings.ports = Some(ports))
    }

    /// The `host` or `host:port` that workers should dial.
    pub fn advertise(self, address: impl Into<String>) -> Self {
        self.set(|settings| settings.advertise = Some(address.into()))
    }

    /// How long [`Server::finished`] waits while no worker is connected.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.set(|settings| settings.timeout = timeout.min(FOREVER))
    }

    /// How long to keep trying the store.
    pub fn connect_timeout(self, timeout: Duration) -> Self {
        self.set(|settings| settings.connect_timeout = timeout.min(FOREVER))
    }

    /// The silence after which a worker counts as frozen.
    pub fn liveness_timeout(self, timeout: Duration) -> Self {
        self.set(|settings| settings.liveness_timeout = timeout.min(FOREVER))
    }

    fn set(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        if let Ok(settings) = &mut self.settings {
            change(settings);
        }
        self
    }

    fn making<T>(self) -> ServerBuilder<T> {
        let Self { index, terms, settings, max_rows, rules, checkpoints, restore, .. } = self;
        ServerBuilder {
            index,
            terms,
            settings,
            max_rows,
            rules,
            checkpoints,
            restore,
            makes: PhantomData,
        }
    }
}

impl ServerBuilder<blocking::Server> {
    /// Restores any checkpoint, starts the server, and leaves its address in `store`. It fails as
    /// the async form does.
    pub fn start(self, store: impl IntoStore) -> Result<blocking::Server> {
        blocking::wait(self.making::<Server>().start(store)).map(blocking::Server)
    }
}

impl ServerBuilder<Server> {
    /// The same settings, for a [`blocking::Server`].
    pub fn blocking(self) -> ServerBuilder<blocking::Server> {
        self.making()
    }

    /// Restores any checkpoint, starts the server, and leaves its address in `store`.
    ///
    /// # Errors
    /// [`Setting`](ErrorKind::Setting) for a bad setting or a checkpoint that does not exist,
    /// [`Corrupt`](ErrorKind::Corrupt) naming a damaged file, [`Store`](ErrorKind::Store),
    /// [`System`](ErrorKind::System) if the checkpoint does not fit the memory,
    /// or [`Connect`](ErrorKind::Connect) if this server of this job is running already.
    ///
    /// # Cancel safety
    /// Dropping the future stops the server.
    pub async fn start(self, store: impl IntoStore) -> Result<Server> {
        let index = self.index;
        let started = self.try_start(store).await;
        started.map_err(|error| error.during(format_args!("server {index} cannot start")))
    }

    async fn try_start(self, store: impl IntoStore) -> Result<Server> {
        let Self { index, terms, settings, max_rows, rules, checkpoints, restore, .. } = self;
        let (settings, Terms { servers, workers, .. }) = (settings?, &terms);
        if index >= *servers || *servers > MAX_SERVERS || !(1..=MAX_WORKERS).contains(workers) {
            let text = format!(
                "it must be one of 1 to {MAX_SERVERS} servers, counted from 0, with 1 to \
                 {MAX_WORKERS} `workers`, but the job has {servers} servers and {workers} workers"
            );
            return Err(Error::new(ErrorKind::Setting, text));
        }
        if settings.liveness_timeout.is_zero() {
            return Err(Error::new(ErrorKind::Setting, "the liveness timeout must be above zero"));
        }
        let store = store.into_store(settings.secret())?;
        let node = Runtime::start(&settings, true)?;
        let endpoint = node.endpoint().clone();
        let start = async move {
            let mut state = State::new(index, terms, max_rows, rules);
            if let Some(name) = restore {
                let folder = Folder::new(checkpoints.as_deref(), &name)?;
                state = on_disk(move || state.restore(&folder, &name).map(|()| state)).await?;
            }
            let visitors = endpoint.tcp.open(wire::door(endpoint.contact()));
            let clock = AwakeClock::start(endpoint.runtime());
            let announce = |deadline| announce(&endpoint, &*store, &settings, index, deadline);
            clock.by(clock.now() + settings.connect_timeout, announce).await?;
            let host = Arc::new(Host::new(state, clock, settings, checkpoints));
            tokio::spawn(host.clone().accept(visitors));
            Ok(host)
        };
        Ok(Server { host: node.endpoint().run(start).await?, node })
    }
}

/// Replaces the record of an earlier run, unless that is still going: workers would be split
/// between the two.
async fn announce(
    endpoint: &Endpoint,
    store: &dyn Store,
    settings: &Settings,
    index: usize,
    deadline: Instant,
) -> Result<()> {
    const MOMENT: Duration = Duration::from_secs(1);

    let key = Record::key(&settings.job, index);
    let earlier = retry(deadline, || store.get(&key)).await?;
    let earlier = earlier.and_then(|bytes| Record::decode(&bytes));
    // It is this server's own if an attempt got through and its answer did not.
    if let Some(Record { contact }) = earlier.filter(|it| it.contact.id != endpoint.contact().id) {
        // A server that was just dropped takes a moment to stop.
        let since = Instant::now();
        while endpoint
            .dial(&contact, wire::door(&contact), 0, Instant::now() + MOMENT)
            .await
            .is_ok()
        {
            if since.elapsed() > 2 * MOMENT {
                let job = &settings.job;
                let text = format!("job {job:?} has that server already; set ALLHANDS_JOB");
                return Err(Error::new(ErrorKind::Connect, text));
            }
            tokio::time::sleep(MOMENT / 20).await;
        }
    }
    let record = frame::encode(&Record { contact: endpoint.contact().clone() })?;
    Ok(retry(deadline, || store.set(&key, &record)).await?)
}

impl fmt::Debug for Server {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let index = self.host.with(|state, _| state.index);
        out.debug_struct("Server").field("index", &index).finish_non_exhaustive()
    }
}

impl<S> fmt::Debug for ServerBuilder<S> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("ServerBuilder").field("index", &self.index).finish_non_exhaustive()
    }
}
