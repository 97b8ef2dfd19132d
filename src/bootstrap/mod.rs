//! From settings to a connected group.

mod check_in;
mod launchers;
mod mesh;
mod reception;
mod record;

pub(crate) use reception::Reception;
pub use record::fuzz;

use crate::{
    Error, ErrorKind, Group, Result,
    group::Seat,
    monitor::Family,
    rendezvous::{self, Prefixed, Store},
    runtime::Node,
    runtime::roster::{MAX_SIZE, Member, Roster},
    types::settings::{self, Settings},
};
use allhands_transports::host;
use launchers::Launch;
use record::{Arrival, Desk};
use std::{sync::Arc, time::Instant};

/// Descriptors that a rank needs besides one for each peer: watch links, bells and its runtime's.
const SPARE_DESCRIPTORS: u64 = 48;

pub(crate) struct Request {
    pub rank: usize,
    pub size: usize,
    pub settings: Settings,
    /// Only a group of one can do without.
    pub store: Option<Arc<dyn Store>>,
    /// To join a running job, in place of taking `rank`.
    pub joins: bool,
}

pub(crate) async fn from_env(blocking: bool) -> Result<Group> {
    let mut settings = Settings::from_env()?;
    let joins = settings::switch(&settings::variable, "ALLHANDS_JOIN")?;
    let open = |url: Option<String>, settings: &Settings| {
        url.map(|url| rendezvous::open(&url, settings.secret())).transpose()
    };
    // A process that joins has no rank yet, so it needs no launcher to give it one.
    let named = settings::variable("ALLHANDS_STORE");
    let launch =
        if joins && named.is_some() { None } else { launchers::detect(&settings::variable)? };
    let Some(Launch { family, rank, size, store, serve, job, all_local }) = launch else {
        let store = open(named.filter(|_| joins), &settings)?;
        return form(Request { rank: 0, size: 1, settings, store, joins }, blocking).await;
    };
    settings.job = job.unwrap_or(settings.job);
    if all_local {
        settings.interface.get_or_insert_with(|| "lo".into());
    }
    let formed = async {
        let _server = serve
            .filter(|_| rank == 0 && size > 1 && !joins)
            .map(|port| host_store(port, &settings))
            .transpose()?;
        let store = open(store.filter(|_| serve.is_none() || size > 1), &settings)?;
        form(Request { rank, size, settings, store, joins }, blocking).await
    };
    formed.await.map_err(|error| {
        error.during(format_args!("rank {rank} of {size}, by the variables of {family}"))
    })
}

/// Serves the store for a launcher that names a port and runs nothing on it.
#[cfg(feature = "http")]
fn host_store(port: u16, settings: &Settings) -> Result<rendezvous::Server> {
    use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
    let start = |ip: IpAddr| rendezvous::Server::start((ip, port).into(), settings.secret());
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
fn host_store(_: u16, _: &Settings) -> Result<()> {
    Err(Error::new(
        ErrorKind::Setting,
        "this launcher runs no store; turn on the `http` feature, or set ALLHANDS_STORE",
    ))
}

pub(crate) async fn form(
    Request { rank, size, settings, store, joins }: Request,
    blocking: bool,
) -> Result<Group> {
    if !joins {
        check_place(rank, size)?;
    }
    if [settings.timeout, settings.connect_timeout, settings.liveness_timeout]
        .iter()
        .any(|limit| limit.is_zero())
    {
        return Err(Error::new(ErrorKind::Setting, "a timeout is zero; each must be longer"));
    }
    let deadline = Instant::now() + settings.connect_timeout;
    let store = store.map(|store| Arc::new(Prefixed::new(store, &settings.job)) as Arc<dyn Store>);
    let settings = Arc::new(settings);
    loop {
        let node = Arc::new(Node::start(&settings, store.is_some())?);
        let endpoint = node.endpoint();
        let member = Member::local(endpoint.contact().clone(), &settings);
        let arrival = Arrival::new(size, member, &settings);
        let desk = store.clone().map(|store| Desk {
            endpoint: endpoint.clone(),
            store,
            settings: settings.clone(),
            deadline,
        });
        let roster = match desk {
            None if joins => {
                return Err(Error::new(ErrorKind::Setting, "ALLHANDS_JOIN needs ALLHANDS_STORE"));
            }
            Some(desk) if joins => endpoint.run(reception::apply(desk, arrival)).await?,
            Some(desk) if size > 1 => {
                Some((endpoint.run(check_in::check_in(desk, rank, arrival)).await?, Vec::new()))
            }
            _ => Some((
                Roster { id: crate::runtime::random()?, members: vec![arrival.member] },
                Vec::new(),
            )),
        };
        // An application that came to nothing may yet be in somebody's plan. A new node has a new
        // identity, so they find the old one gone instead of waiting for it.
        let Some((roster, kept)) = roster.map(|(roster, kept)| (Arc::new(roster), kept)) else {
            continue;
        };
        let seat =
            Seat { node, settings: settings.clone(), store, census: roster.clone(), blocking };
        let mut group = Group::unformed(seat, roster.clone(), Family::default())?;
        if joins {
            // Nothing says how long the welcome lay unread.
            group.watch().doubt();
        }
        match group.wire().await {
            Err(_) if joins => group.regroup(Vec::new()).await?,
            wired => wired?,
        }
        if joins {
            let former = |member: &Member| kept.get(roster.rank_of(member.contact.id)?).copied();
            group.mark_joined(group.watch().roster.members.iter().map(former).collect());
        }
        return Ok(group);
    }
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
