//! Rank 0's record in the store, and the messages of those who follow it.

use crate::{
    Error, ErrorKind, Result,
    rendezvous::{Backoff, Store, StoreErrorKind, retry},
    runtime::roster::{MAX_SIZE, Member, Roster},
    runtime::{Contact, DialError, Endpoint, Id, Service, ServiceId, frame, keys},
    types::settings::{Mesh, Secret, Settings},
};
use allhands_transports::Connection;
use serde::{Deserialize, Serialize};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::time::sleep;

/// Tidying the store is not worth failing or delaying a job for.
const TIDYING: Duration = Duration::from_secs(5);

/// What a rank says on coming.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Arrival {
    pub size: usize,
    pub member: Member,
    /// Random, and told only to rank 0, so that nobody else can ask for this process's welcome again.
    pub ticket: Id,
    reproducible: bool,
    stragglers: bool,
    mesh: Option<bool>,
    streams: Option<usize>,
    /// Rank 0 compares the name, since a record may lead a process to another job with the same key.
    job: String,
}

impl Arrival {
    /// In bytes. It is many times the size of an arrival from a host with thousands of cores and addresses.
    const LONGEST: u32 = 1 << 20;

    pub async fn read(stream: &mut Connection) -> Option<Self> {
        frame::read_at_most(stream, Self::LONGEST).await.ok()
    }

    pub fn new(size: usize, member: Member, ticket: Id, settings: &Settings) -> Self {
        let Settings { reproducible, stragglers, mesh, streams, .. } = *settings;
        Self {
            size,
            member,
            ticket,
            reproducible,
            stragglers,
            streams,
            job: settings.job.clone(),
            mesh: mesh.map(|mesh| mesh == Mesh::Full),
        }
    }

    /// A setting that all ranks must share, and that this one has differently.
    pub fn conflict(&self, settings: &Settings) -> Option<&'static str> {
        let ours = Self::new(self.size, self.member.clone(), self.ticket, settings);
        let shared = [
            (
                "ALLHANDS_JOB (a record in the store may have been tampered with)",
                self.job == ours.job,
            ),
            ("ALLHANDS_REPRODUCIBLE", self.reproducible == ours.reproducible),
            ("ALLHANDS_STRAGGLERS", self.stragglers == ours.stragglers),
            ("ALLHANDS_STREAMS", self.streams == ours.streams),
            ("ALLHANDS_MESH", self.mesh == ours.mesh),
        ];
        shared.into_iter().find(|(_, agrees)| !agrees).map(|(name, _)| name)
    }
}

/// What a process is told when it is let in.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Welcome {
    pub roster: Roster,
    /// For a newcomer: each member's rank in the group that it joins.
    pub former: Vec<Option<usize>>,
    /// For a rank of a sealed job: the job's key.
    pub key: Option<Secret>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Reply {
    Welcome(Welcome),
    Refused { kind: ErrorKind, text: String, culprits: Vec<usize> },
}

impl Reply {
    pub fn refusal(error: &Error) -> Self {
        Self::Refused {
            kind: error.kind(),
            text: error.to_string(),
            culprits: error.culprits().to_vec(),
        }
    }

    pub fn open(self) -> Result<Welcome> {
        match self {
            Self::Welcome(welcome) if welcome.roster.members.len() <= MAX_SIZE => Ok(welcome),
            Self::Welcome(_) => {
                Err(Error::new(ErrorKind::Corrupt, "rank 0 sent a roster that is too long"))
            }
            Self::Refused { kind, text, culprits } => Err(Error::new(kind, text).blaming(culprits)),
        }
    }
}

/// One rank's means of meeting the others.
#[derive(Clone)]
pub(super) struct RendezvousClient {
    pub endpoint: Arc<Endpoint>,
    /// Already under the job's prefix.
    pub store: Arc<dyn Store>,
    pub settings: Arc<Settings>,
    pub deadline: Instant,
}

fn key(service: Service) -> &'static str {
    if service == Service::Join { "join" } else { "group" }
}

impl RendezvousClient {
    pub fn service(&self, service: Service) -> ServiceId {
        ServiceId { owner: self.endpoint.contact().id, service }
    }

    pub async fn publish(&self, service: Service) -> Result<()> {
        let record = self.endpoint.record();
        Ok(retry(self.deadline, || self.store.set(key(service), &record)).await?)
    }

    /// A record that does not parse counts as none, like any other that leads nowhere.
    pub async fn read(&self, service: Service) -> Result<Option<Contact>> {
        let record = retry(self.deadline, || self.store.get(key(service))).await?;
        Ok(record.and_then(|record| self.endpoint.read_record(&record)))
    }

    /// Removes the record if it is ours, and otherwise returns it.
    pub async fn withdraw(&self, service: Service) -> Option<Contact> {
        let client = Self { deadline: Instant::now() + TIDYING, ..self.clone() };
        let record = client.read(service).await.ok()??;
        if record != *self.endpoint.contact() {
            return Some(record);
        }
        if let Err(error) = retry(client.deadline, || self.store.delete(key(service))).await {
            tracing::debug!(%error, "the group's record stays in the store");
        }
        None
    }

    /// Ends when the store holds another record than `known`. It looks ever less often.
    pub async fn replaced(&self, service: Service, known: &Contact, first: Duration) {
        let mut backoff = Backoff::new(first, Duration::from_secs(5));
        loop {
            sleep(backoff.next_pause()).await;
            if self
                .read(service)
                .await
                .is_ok_and(|record| record.is_some_and(|record| record != *known))
            {
                return;
            }
        }
    }

    /// Presents `arrival` to a rank 0, whose key becomes this process's.
    pub async fn knock(
        &self,
        contact: &Contact,
        service: Service,
        rank: usize,
        arrival: &Arrival,
        deadline: Instant,
    ) -> Result<Connection, DialError> {
        let mut stream = self
            .endpoint
            .dial(contact, ServiceId { owner: contact.id, service }, rank, deadline)
            .await?;
        // The other ranks may dial this process as soon as rank 0 has its arrival.
        self.endpoint.keys.adopt(contact.id);
        frame::write(&mut stream, arrival)
            .await
            .map_err(|error| DialError::Gone(error.to_string()))?;
        Ok(stream)
    }

    /// Reads the record until it leads to a living rank 0, and presents `arrival` there.
    pub async fn find_rank_0(
        &self,
        service: Service,
        rank: usize,
        arrival: &Arrival,
    ) -> Result<(Contact, Connection)> {
        let mut backoff = Backoff::new(Duration::from_millis(4), Duration::from_millis(500));
        let (mut last, mut has_dialled) = ("it has written no record".to_owned(), false);
        while let Some(left) = self.deadline.checked_duration_since(Instant::now()) {
            let record = match self.store.wait(&[key(service)], left).await {
                Ok(values) => values.first().and_then(|record| self.endpoint.read_record(record)),
                Err(error) if error.kind() == StoreErrorKind::TimedOut => {
                    // A rank 0 that gives up first takes its record away.
                    if !has_dialled {
                        last = error.to_string();
                    }
                    break;
                }
                Err(error) => return Err(error.into()),
            };
            if let Some(contact) = record {
                let knocked = tokio::select! {
                    knocked = self.knock(&contact, service, rank, arrival, self.deadline) => knocked,
                    () = self.replaced(service, &contact, Duration::from_secs(3)) => continue,
                };
                match knocked {
                    Ok(stream) => return Ok((contact, stream)),
                    Err(DialError::Incompatible(cause)) => {
                        return Err(Error::new(
                            ErrorKind::Setting,
                            format!("cannot connect to rank 0: {cause}"),
                        )
                        .blaming(vec![0]));
                    }
                    Err(DialError::Exhausted(limit)) => {
                        return Err(Error::new(ErrorKind::System, limit));
                    }
                    // An attempt that had no time says less than the one before it.
                    Err(_) if has_dialled && left < Duration::from_secs(1) => {}
                    Err(cause) => {
                        has_dialled = true;
                        last = format!(
                            "its record leads nowhere: {cause}. It is from an earlier run, or a \
                             firewall or its ALLHANDS_INTERFACE is in the way"
                        );
                    }
                }
            } else {
                last = "its record does not parse".to_owned();
            }
            sleep(backoff.next_pause()).await;
        }
        Err(self.late(
            &format!("rank 0 was not found through {} ({last})", self.store.location()),
            vec![0],
        ))
    }

    pub fn late(&self, what: &str, culprits: Vec<usize>) -> Error {
        let Settings { job, connect_timeout, .. } = &*self.settings;
        let mut text = format!(
            "job {job:?} gave up after {connect_timeout:?} (ALLHANDS_CONNECT_TIMEOUT): {what}"
        );
        text.extend(self.endpoint.turned_away().map(|cause| format!("; {cause}")));
        Error::new(ErrorKind::Connect, text).blaming(culprits)
    }
}

/// Parses arbitrary bytes as each thing that forming reads, which must not panic.
pub fn fuzz(bytes: &[u8]) {
    keys::fuzz(bytes);
    let _ = pollster::block_on(frame::read::<Arrival>(&mut &*bytes));
    if let Ok(Ok(Welcome { roster, .. })) = frame::decode(bytes).map(Reply::open)
        && !roster.members.is_empty()
    {
        roster.ranks_and_cores(0);
    }
}
