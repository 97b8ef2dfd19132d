//! From settings to a roster.

mod check_in;
mod formed;
mod join_queue;
mod launchers;
mod record;

pub(crate) use join_queue::JoinQueue;
pub use record::fuzz;

use crate::{
    Error, ErrorKind, Result,
    rendezvous::{self, Prefixed, Store},
    runtime::{
        Endpoint, JobKey, Runtime,
        roster::{MAX_SIZE, Member, Roster},
    },
    status::{self, Desk},
    types::{
        job_name,
        settings::{self, Settings},
    },
};
use allhands_transports::host;
use launchers::Launch;
use record::{Arrival, RendezvousClient, Welcome};
use std::{sync::Arc, time::Instant};

/// Descriptors that a rank needs besides one for each peer: the monitor's, wakers and its runtime's.
const SPARE_DESCRIPTORS: u64 = 48;

/// What a process asks for.
pub(crate) struct Request {
    rank: usize,
    size: usize,
    pub settings: Arc<Settings>,
    /// Under the job's prefix. Only a group of one can do without.
    pub store: Option<Arc<dyn Store>>,
    key: JobKey,
    /// To join a running job, in place of taking `rank`.
    joins: bool,
    /// The launcher, and the port on which it leaves this rank to serve the store.
    launcher: Option<(&'static str, Option<u16>)>,
    /// Whether the job's name is a guess, which processes of another launch may not share.
    name_is_guessed: bool,
    /// With a guessed name, the id of the launch that holds all the founders. They check in under
    /// it, so that two steps of one Slurm job stay apart, while newcomers need only the job's name.
    founding_launch: Option<String>,
}

/// The others, as they have been found.
pub(crate) struct Meeting {
    pub runtime: Runtime,
    pub desk: Arc<Desk>,
    pub roster: Roster,
    /// For a newcomer: each member's rank in the group that it joins.
    pub former: Option<Vec<Option<usize>>>,
}

impl Request {
    /// The environment gives whichever of the `place`, `job` and `store` are missing.
    pub fn new(
        place: Option<(usize, usize)>,
        job: Option<String>,
        mut settings: Settings,
        store: Option<Arc<dyn Store>>,
        mut joins: bool,
    ) -> Result<Self> {
        let mut url = None;
        if store.is_none() {
            joins = settings::switch(&settings::variable, "ALLHANDS_JOIN")?;
            url = settings::variable("ALLHANDS_STORE").filter(|_| joins || place.is_some());
        }
        // A process that joins has no rank yet, so it needs no launcher to give it one.
        let is_complete = (place.is_some() || joins) && (store.is_some() || url.is_some());
        let launch = if is_complete { None } else { launchers::detect(&settings::variable)? };
        if place.is_none() && !joins {
            launchers::refuse_accidental_group_of_one(&settings::variable, launch.as_ref())?;
        }
        let name_is_guessed = job.is_none()
            && settings::variable("ALLHANDS_JOB").is_none()
            && launch.as_ref().is_none_or(|launch| launch.job.is_none());
        let ((mut rank, mut size), mut launcher) = (place.unwrap_or((0, 1)), None);
        let mut is_served_by_rank_0 = false;
        let mut all_local = launch.as_ref().is_some_and(|launch| launch.all_local);
        if let Some(Launch { family, store: named, serve, job, .. }) = &launch {
            (rank, size) = place.or(launch.as_ref().map(|it| (it.rank, it.size))).unwrap_or((0, 1));
            settings.job = job.clone().unwrap_or(settings.job);
            is_served_by_rank_0 = serve.is_some();
            let serves = rank == 0 && size > 1 && !joins && store.is_none();
            launcher = Some((*family, serve.filter(|_| serves)));
            url = named.clone().filter(|_| serve.is_none() || size > 1);
        }
        settings.job = job.unwrap_or(settings.job);
        if let Some(launch) =
            launch.filter(|_| name_is_guessed && settings.job == job_name::DEFAULT)
        {
            launch.refuse_nameless()?;
        }
        let mut founding_launch = None;
        if !joins && !settings.is_beyond_launch {
            let enclosing = launchers::enclosing(&settings::variable, size);
            founding_launch = enclosing.id.filter(|_| name_is_guessed);
            // An advertised address shows that the user expects peers from elsewhere.
            all_local |= enclosing.all_local && settings.advertise.is_none();
        }
        if all_local {
            let interface = settings.interface.get_or_insert_with(|| "lo".into());
            // With any other address, peers may come from hosts that lack this host's key.
            settings.is_on_one_host = is_loopback(interface) && settings.advertise.is_none();
        }
        let mut request = Self {
            rank,
            size,
            settings: Arc::new(settings),
            store: None,
            key: JobKey::random()?,
            joins,
            launcher,
            name_is_guessed,
            founding_launch,
        };
        let opened = match (store, url) {
            (Some(store), _) => request.use_store(store),
            (None, Some(url)) => request.open_store(&url, is_served_by_rank_0),
            (None, None) => Ok(()),
        };
        opened.map_err(|error| request.explain(error))?;
        Ok(request)
    }

    fn open_store(&mut self, url: &str, is_served_by_rank_0: bool) -> Result<()> {
        if !is_served_by_rank_0 {
            return self.use_store(rendezvous::open(url, self.settings.secret())?);
        }
        // The store that rank 0 serves is an open one, and asks for the job's key.
        self.key = JobKey::for_open_store(&self.settings)?;
        self.store = Some(self.under_job(rendezvous::open(url, Some(self.key.secret()))?));
        Ok(())
    }

    fn use_store(&mut self, store: Arc<dyn Store>) -> Result<()> {
        let (key, store) = JobKey::choose(&self.settings, store)?;
        self.key = key;
        self.store = Some(self.under_job(store));
        Ok(())
    }

    fn under_job(&self, store: Arc<dyn Store>) -> Arc<dyn Store> {
        Arc::new(Prefixed::new(store, &self.settings.job))
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// False for a store that this rank serves, and for torch's. Both serve only while the job forms.
    pub fn store_lasts(&self) -> bool {
        self.launcher.is_none_or(|(_, port)| port.is_none()) && !self.settings.meets_through_torch
    }

    /// Fails if a job of the same name is running. The future belongs on the background thread.
    fn refuse_namesake(
        &self,
        endpoint: Arc<Endpoint>,
    ) -> impl Future<Output = Result<()>> + Send + use<> {
        // Two launches of one scheduler's job may run side by side, until they take newcomers.
        let must_be_alone = self.store_lasts() && self.founding_launch.is_none();
        let store = self.store.clone().filter(|_| must_be_alone);
        let settings = self.settings.clone();
        async move {
            let Some(store) = store else { return Ok(()) };
            status::refuse_namesake(&endpoint, &*store, &settings.job).await
        }
    }

    /// Adds where the rank and size came from.
    pub fn explain(&self, error: Error) -> Error {
        let Self { rank, size, launcher: Some((family, _)), .. } = self else { return error };
        error.during(format_args!("rank {rank} of {size}, by the variables of {family}"))
    }

    /// Where the founders check in, or where a newcomer applies.
    fn meeting_store(&self) -> Option<Arc<dyn Store>> {
        let store = self.store.clone()?;
        Some(match &self.founding_launch {
            Some(launch) => Arc::new(Prefixed::new(store, launch)),
            None => store,
        })
    }

    /// Finds the others, or waits to be admitted by them. What comes with that must be kept until the
    /// group has formed.
    pub async fn meet(&self) -> Result<(Meeting, impl Send + use<>)> {
        let Self { rank, size, ref settings, ref store, joins, launcher, .. } = *self;
        let server = launcher
            .and_then(|(_, port)| port)
            .map(|port| host_store(port, settings, &self.key))
            .transpose()?;
        if !joins {
            check_place(rank, size)?;
        }
        if [settings.timeout, settings.connect_timeout, settings.liveness_timeout]
            .iter()
            .any(|limit| limit.is_zero())
        {
            return Err(Error::new(ErrorKind::Setting, "a timeout is zero; each must be longer"));
        }
        if let Some(streams) =
            settings.streams.filter(|it| !(1..=settings::MOST_STREAMS).contains(it))
        {
            let text = format!(
                "ALLHANDS_STREAMS is {streams}, but must be from 1 to {}",
                settings::MOST_STREAMS
            );
            return Err(Error::new(ErrorKind::Setting, text));
        }
        let deadline = Instant::now() + settings.connect_timeout;
        let advise = |error: Error| {
            let gave_up = error.kind() == ErrorKind::Connect && Instant::now() >= deadline;
            if gave_up && self.name_is_guessed { error.advising(job_name::ADVICE) } else { error }
        };
        loop {
            let runtime = Runtime::start(settings, self.key.clone(), store.is_some())?;
            let endpoint = runtime.endpoint();
            let desk = Desk::open(endpoint, &settings.job, rank, if joins { 0 } else { size });
            let mut member = Member::local(endpoint.contact().clone(), settings);
            member.home = if joins { settings.replaces } else { Some(rank) };
            let arrival = Arrival::new(size, member, crate::runtime::random()?, settings);
            let client = self.meeting_store().map(|store| RendezvousClient {
                endpoint: endpoint.clone(),
                store,
                settings: settings.clone(),
                deadline,
            });
            let (roster, former) = match client {
                None if joins => {
                    return Err(Error::new(
                        ErrorKind::Setting,
                        "ALLHANDS_JOIN needs ALLHANDS_STORE",
                    ));
                }
                Some(client) if joins => {
                    match endpoint.run(join_queue::apply(client, arrival)).await.map_err(advise)? {
                        Some(Welcome { roster, former, .. }) => (roster, Some(former)),
                        // An application that came to nothing may yet be in somebody's plan. A new runtime
                        // has a new identity, so they find the old one gone instead of waiting for it.
                        None => continue,
                    }
                }
                Some(client) if size > 1 => {
                    let namesake = self.refuse_namesake(endpoint.clone());
                    let check_in =
                        check_in::check_in(client, desk.clone(), rank, arrival, namesake);
                    (endpoint.run(check_in).await.map_err(advise)?, None)
                }
                None if size > 1 => {
                    return Err(Error::new(
                        ErrorKind::Setting,
                        "no store is named; set ALLHANDS_STORE",
                    ));
                }
                _ => {
                    endpoint.run(self.refuse_namesake(endpoint.clone())).await?;
                    (Roster { id: crate::runtime::random()?, members: vec![arrival.member] }, None)
                }
            };
            return Ok((Meeting { runtime, desk, roster, former }, server));
        }
    }
}

/// Whether this process has been started as a rank. The command asks before it starts ranks of its
/// own, which may then use `ALLHANDS_STORE`, so here that variable alone is no error.
pub fn is_launched() -> Result<bool> {
    if settings::switch(&settings::variable, "ALLHANDS_JOIN")? {
        return Ok(true);
    }
    let launch = launchers::detect(&settings::variable)?;
    let all_but_store = |name: &str| settings::variable(name).filter(|_| name != "ALLHANDS_STORE");
    launchers::refuse_accidental_group_of_one(&all_but_store, launch.as_ref())?;
    Ok(launch.is_some_and(|it| it.size > 1) || settings::variable("ALLHANDS_RANK").is_some())
}

fn is_loopback(interface: &str) -> bool {
    ["lo", "localhost"].iter().any(|name| interface.eq_ignore_ascii_case(name))
        || interface.parse().is_ok_and(|address: std::net::IpAddr| address.is_loopback())
}

/// Serves the store for a launcher that names a port and runs nothing on it.
#[cfg(feature = "http")]
fn host_store(port: u16, settings: &Settings, key: &JobKey) -> Result<rendezvous::Server> {
    use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
    let start = |ip: IpAddr| rendezvous::Server::start((ip, port).into(), Some(key.secret()));
    let server = match settings.interface.as_deref() {
        Some("lo" | "127.0.0.1") => start(Ipv4Addr::LOCALHOST.into()),
        _ => start(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| start(Ipv4Addr::UNSPECIFIED.into())),
    };
    server.map_err(|error| {
        Error::new(
            ErrorKind::Store,
            format!(
                "cannot serve the store on port {port} ({error}); free it, or set ALLHANDS_STORE"
            ),
        )
    })
}

#[cfg(not(feature = "http"))]
fn host_store(_: u16, _: &Settings, _: &JobKey) -> Result<()> {
    Err(Error::new(
        ErrorKind::Setting,
        "this launcher runs no store; turn on the `http` feature, or set ALLHANDS_STORE",
    ))
}

fn check_place(rank: usize, size: usize) -> Result<()> {
    let (open, allowed) = host::descriptors();
    let needed = (open + SPARE_DESCRIPTORS).saturating_add(size as u64);
    let problem = if size == 0 || size > MAX_SIZE {
        format!("the size is {size}, but must be from 1 to {MAX_SIZE}")
    } else if rank >= size {
        format!(
            "rank {rank} does not exist in a group of size {size}: ranks run from 0 to {}",
            size - 1
        )
    } else if size > 1 && needed > allowed {
        format!(
            "a group of {size} needs {needed} file descriptors, but only {allowed} are allowed; raise the limit with `ulimit -n`"
        )
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::Setting, problem))
}
