//! The asker's side: finding ranks, on this host or through a store.

use super::{Census, Findings, Question, Report, SERVICE, Terms, nodes, notice, put};
use crate::{
    Error, ErrorKind, Result,
    rendezvous::{self, Prefixed, Store, StoreErrorKind},
    runtime::{DialError, JobKey, Runtime, handshake::Wish},
    types::settings::Settings,
};
use allhands_transports::{host, shared, tcp};
use futures_util::{StreamExt, future::select_ok, stream::FuturesUnordered};
use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    time::{Duration, Instant},
};
use tokio::{
    net::UnixStream,
    time::{sleep, timeout},
};

/// How long to wait for the record of a job that may just be forming.
const FORMING: Duration = Duration::from_secs(2);

/// What to ask for.
#[derive(Debug, Clone, Copy)]
pub struct Query {
    /// How long ranks have to answer.
    pub timeout: Duration,
    /// A call in which nothing has moved for this long is stuck.
    pub stuck_after: Duration,
    /// Whether to make a straggler report too.
    pub stragglers: bool,
}

impl Query {
    fn question(self) -> Question {
        Question::Census(Terms { patience: self.timeout, timings: self.stragglers })
    }

    /// The time for a rank's own answer, which may come only once it has waited for the others.
    fn limit(self) -> Duration {
        self.timeout * 2 + Duration::from_secs(if self.stragglers { 10 } else { 0 })
    }
}

async fn open(name: u64) -> io::Result<UnixStream> {
    let stream = shared::connect(name).await?;
    tcp::send_now(&stream, bytemuck::bytes_of(&Wish::new(SERVICE, 0))).map(|_| stream)
}

/// What the ranks behind some sockets say.
#[derive(Default)]
struct Canvass {
    /// Each with the socket through which it came.
    censuses: Vec<(u64, Census)>,
    /// The sockets that no census accounts for, and whose processes gave no answer, with the cause.
    mute: BTreeMap<u64, String>,
}

impl Census {
    fn sockets(&self) -> impl Iterator<Item = u64> {
        let ranks =
            if let Findings::Formed { ranks, .. } = &self.findings { &ranks[..] } else { &[] };
        ranks.iter().map(|(process, _)| process.socket)
    }
}

/// Takes one census of each job that one of the sockets belongs to, if `job` is its name or `None`.
async fn canvass(sockets: &[u64], job: Option<&str>, query: Query, patience: Duration) -> Canvass {
    let introduce = async |name: u64| {
        let asking = async { put::<(String, u64)>(open(name).await?, &Question::Job).await };
        (name, timeout(patience, asking).await.unwrap_or_else(|late| Err(late.into())))
    };
    let count = async |name: u64, key: u64| {
        let asking = async { put::<Census>(open(name).await?, &query.question()).await };
        (name, key, timeout(query.limit(), asking).await.unwrap_or_else(|late| Err(late.into())))
    };
    let mut introducing = FuturesUnordered::from_iter(sockets.iter().map(|&name| introduce(name)));
    let (mut counting, mut jobs, mut canvass) =
        (FuturesUnordered::new(), BTreeMap::<u64, Vec<u64>>::new(), Canvass::default());
    let mut unknown = BTreeSet::from_iter(sockets.iter().copied());
    while !(unknown.is_empty() && counting.is_empty()) {
        let (name, outcome) = tokio::select! {
            Some((name, outcome)) = introducing.next() => (name, outcome.map(|(its_job, key)| {
                if job.is_none_or(|job| job == nodes::job_of(&its_job)) && unknown.contains(&name) {
                    jobs.entry(key).and_modify(|spares| spares.push(name)).or_insert_with(|| {
                        counting.push(count(name, key));
                        Vec::new()
                    });
                }
            })),
            Some((name, key, outcome)) = counting.next() => {
                // If the rank has just exited, another of its job takes over.
                if outcome.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::TimedOut) {
                    match jobs.get_mut(&key).and_then(Vec::pop) {
                        Some(spare) => counting.push(count(spare, key)),
                        None => drop(jobs.remove(&key)),
                    }
                }
                (name, outcome.map(|census| {
                    census.sockets().for_each(|name| _ = unknown.remove(&name));
                    canvass.censuses.push((name, census));
                }))
            }
            else => break,
        };
        unknown.remove(&name);
        // Any other failure is that of a process which is no rank, or is one no longer.
        use io::ErrorKind::{InvalidData, TimedOut, Unsupported, WouldBlock};
        match outcome.map_err(|error| (error.kind(), error)) {
            Err((TimedOut | WouldBlock, _)) => {
                canvass.mute.insert(name, "it is stopped or frozen".into())
            }
            Err((InvalidData | Unsupported, error)) => canvass.mute.insert(name, error.to_string()),
            _ => None,
        };
    }
    canvass
        .censuses
        .iter()
        .flat_map(|it| it.1.sockets())
        .for_each(|name| _ = canvass.mute.remove(&name));
    canvass
}

/// Reports on this user's jobs on this host: on all, or on those called `job`, or on those that have a
/// rank which is the process `pid` or descends from it. It needs a Tokio runtime.
pub async fn ask_host(pid: Option<u32>, job: Option<&str>, query: Query) -> Result<Vec<Report>> {
    let listed = shared::listeners()
        .map_err(|error| Error::from(error).during("cannot list this host's ranks"));
    let (mut pids, mut is_clogged) = (BTreeMap::new(), false);
    for name in listed? {
        match shared::connect(name).await {
            Ok(it) => {
                pids.extend(it.peer_cred().ok().and_then(|it| Some((name, it.pid()? as u32))))
            }
            // A stopped rank's queue fills up with earlier questions.
            Err(error) => is_clogged |= error.kind() == io::ErrorKind::WouldBlock,
        }
    }
    let is_wanted =
        |name: &u64| pid.is_none_or(|pid| host::lineage(pids[name]).any(|it| it == pid));
    let (wanted, others): (Vec<u64>, Vec<u64>) = pids.keys().copied().partition(is_wanted);
    let patience = if others.is_empty() { query.timeout } else { query.timeout / 3 };
    let mut found = canvass(&wanted, job, query, patience).await;
    if !found.mute.is_empty() && !others.is_empty() {
        // Another rank of its job can speak for one that has stopped.
        let mute = BTreeSet::from_iter(std::mem::take(&mut found.mute).into_keys());
        let again = Vec::from_iter(others.iter().chain(&mute).copied());
        let mut more = canvass(&again, job, query, query.timeout).await;
        more.censuses
            .retain(|(name, it)| it.sockets().chain([*name]).any(|name| mute.contains(&name)));
        more.mute.retain(|name, _| mute.contains(name));
        found.censuses.append(&mut more.censuses);
        found.mute = more.mute;
    }
    if is_clogged && found.censuses.is_empty() && found.mute.is_empty() {
        let text = "a rank on this host takes no more questions, so it has long been stopped";
        return Err(Error::new(ErrorKind::Timeout, text));
    }
    let censuses = found.censuses.into_iter().map(|(_, census)| census).collect();
    let mut reports = nodes::reports(censuses, query)?;
    let mute = Vec::from_iter(found.mute.into_iter().map(|(name, cause)| (pids[&name], cause)));
    reports.extend(Report::of_mute(&mute));
    Ok(reports)
}

/// Reports on the job that has left its record in the store at `url`. The environment gives the
/// key, and the job's name if there is none here. It needs a Tokio runtime.
pub async fn ask_store(url: &str, job: Option<&str>, query: Query) -> Result<Report> {
    let settings = Settings::from_env()?;
    let job = job.unwrap_or(&settings.job);
    let (key, store) = JobKey::choose(&settings, rendezvous::open(url, settings.secret())?)?;
    let store = Prefixed::new(store, job);
    let record = match store.wait(&[notice::KEY], FORMING + query.timeout).await {
        Ok(mut values) => values.pop().unwrap_or_default(),
        Err(error) if error.kind() == StoreErrorKind::TimedOut => {
            let text = format!(
                "no job named {job:?} is running, according to {}. A launcher may have named it, \
                 as Slurm does with slurm-JOB or slurm-JOB.STEP: give that name as --job or ALLHANDS_JOB",
                store.location()
            );
            return Err(Error::new(ErrorKind::Store, text));
        }
        Err(error) => return Err(error.into()),
    };
    let runtime = Runtime::start(&settings, key, false)?;
    let Some((rank_0, others)) = runtime.endpoint().keys.read_record(&record) else {
        let text = format!("job {job:?} runs another release of allhands");
        return Err(Error::new(ErrorKind::Store, text));
    };
    let contacts = [vec![rank_0], others].concat();
    let dial = |(turn, contact)| {
        let endpoint = runtime.endpoint();
        Box::pin(async move {
            sleep(query.timeout / 8 * turn).await;
            match endpoint.dial_once(contact, SERVICE, 0, Instant::now() + query.timeout).await {
                // Every rank would say the same.
                Err(DialError::Incompatible(cause)) => Ok(Err(cause)),
                dialled => dialled.map(Ok),
            }
        })
    };
    let unreached = |cause: String| {
        let text = format!(
            "no rank of job {job:?} answers: {cause}. It has ended, or cannot be reached from here"
        );
        Error::new(ErrorKind::Connect, text)
    };
    let dialled = select_ok((0..).zip(&contacts).map(dial)).await;
    let refused =
        |cause| Error::new(ErrorKind::Setting, format!("cannot ask job {job:?}: {cause}"));
    let stream = dialled.map_err(|error| unreached(error.to_string()))?.0.map_err(refused)?;
    let census = timeout(query.limit(), put(stream, &query.question())).await;
    let census = census.unwrap_or_else(|late| Err(late.into()));
    Report::new(census.map_err(|error| unreached(error.to_string()))?, query)
}
