//! Rank 0's record in the store, and the messages of those who follow it.

use crate::{
    Error, ErrorKind, Result,
    rendezvous::{Store, StoreErrorKind, retry},
    runtime::roster::{MAX_SIZE, Member, Roster},
    runtime::{Contact, DialError, Door, Endpoint, Service, frame},
    types::settings::Settings,
};
use serde::{Deserialize, Serialize};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::{net::TcpStream, time::sleep};

/// Tidying the store is not worth failing or delaying a job for.
const TIDYING: Duration = Duration::from_secs(5);

/// What a rank says on coming.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Arrival {
    pub size: usize,
    pub member: Member,
    reproducible: bool,
    stragglers: bool,
}

impl Arrival {
    pub fn new(size: usize, member: Member, settings: &Settings) -> Self {
        Self { size, member, reproducible: settings.reproducible, stragglers: settings.stragglers }
    }

    /// A setting that all ranks must share, and that this one has differently.
    pub fn conflict(&self, settings: &Settings) -> Option<&'static str> {
        let reproducible =
            (self.reproducible != settings.reproducible).then_some("ALLHANDS_REPRODUCIBLE");
        reproducible.or((self.stragglers != settings.stragglers).then_some("ALLHANDS_STRAGGLERS"))
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Reply {
    /// With the former ranks of the members that a newcomer joins.
    Welcome(Roster, Vec<usize>),
    Refused {
        kind: ErrorKind,
        text: String,
        culprits: Vec<usize>,
    },
}

impl Reply {
    pub fn refusal(error: &Error) -> Self {
        Self::Refused {
            kind: error.kind(),
            text: error.to_string(),
            culprits: error.culprits().to_vec(),
        }
    }

    pub fn open(self) -> Result<(Roster, Vec<usize>)> {
        match self {
            Self::Welcome(roster, kept) if roster.members.len() <= MAX_SIZE => Ok((roster, kept)),
            Self::Welcome(..) => {
                Err(Error::new(ErrorKind::Corrupt, "rank 0 sent a roster that is too long"))
            }
            Self::Refused { kind, text, culprits } => Err(Error::new(kind, text).blaming(culprits)),
        }
    }
}

/// One rank's means of meeting the others.
#[derive(Clone)]
pub(super) struct Desk {
    pub endpoint: Arc<Endpoint>,
    /// Already under the job's prefix.
    pub store: Arc<dyn Store>,
    pub settings: Arc<Settings>,
    pub deadline: Instant,
}

fn key(service: Service) -> &'static str {
    if service == Service::Join { "join" } else { "group" }
}

impl Desk {
    pub fn door(&self, service: Service) -> Door {
        Door { owner: self.endpoint.contact().id, service }
    }

    pub async fn publish(&self, service: Service) -> Result<()> {
        let record = postcard::to_stdvec(self.endpoint.contact()).map_err(std::io::Error::other)?;
        Ok(retry(self.deadline, || self.store.set(key(service), &record)).await?)
    }

    /// A record that does not parse counts as none, like any other that leads nowhere.
    pub async fn read(&self, service: Service) -> Result<Option<Contact>> {
        let record = retry(self.deadline, || self.store.get(key(service))).await?;
        Ok(record.and_then(|record| frame::decode(&record).ok()))
    }

    /// Removes the record if it is ours, and otherwise returns it.
    pub async fn withdraw(&self, service: Service) -> Option<Contact> {
        let desk = Self { deadline: Instant::now() + TIDYING, ..self.clone() };
        let record = desk.read(service).await.ok()??;
        if record != *self.endpoint.contact() {
            return Some(record);
        }
        if let Err(error) = retry(desk.deadline, || self.store.delete(key(service))).await {
            tracing::debug!(%error, "the group's record stays in the store");
        }
        None
    }

    /// Ends when the store holds another record than `known`. It looks ever less often.
    pub async fn replaced(&self, service: Service, known: &Contact, mut pause: Duration) {
        loop {
            sleep(pause).await;
            if self
                .read(service)
                .await
                .is_ok_and(|record| record.is_some_and(|record| record != *known))
            {
                return;
            }
            pause = (pause * 2).min(Duration::from_secs(5));
        }
    }

    pub async fn knock(
        &self,
        contact: &Contact,
        service: Service,
        rank: usize,
        arrival: &Arrival,
        deadline: Instant,
    ) -> Result<TcpStream, DialError> {
        let mut stream = self
            .endpoint
            .dial(contact, Door { owner: contact.id, service }, rank, deadline)
            .await?;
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
    ) -> Result<(Contact, TcpStream)> {
        let (mut pause, mut last) =
            (Duration::from_millis(2), "it has written no record".to_owned());
        while let Some(left) = self.deadline.checked_duration_since(Instant::now()) {
            let record = match self.store.wait(&[key(service)], left).await {
                Ok(values) => {
                    values.first().and_then(|record| frame::decode::<Contact>(record).ok())
                }
                Err(error) if error.kind() == StoreErrorKind::TimedOut => {
                    last = error.to_string();
                    break;
                }
                Err(error) => return Err(error.into()),
            };
            last = "its record does not parse".to_owned();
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
                    Err(cause) => {
                        last =
                            format!("its record, perhaps of an earlier run, leads nowhere: {cause}")
                    }
                }
            }
            sleep(pause.mul_f64(0.5 + fastrand::f64())).await;
            pause = (pause * 2).min(Duration::from_millis(500));
        }
        Err(self.late(
            &format!("rank 0 was not found through {} ({last})", self.store.location()),
            vec![0],
        ))
    }

    pub fn late(&self, what: &str, culprits: Vec<usize>) -> Error {
        let Settings { job, connect_timeout, .. } = &*self.settings;
        let text = format!(
            "job {job:?} gave up after {connect_timeout:?} (ALLHANDS_CONNECT_TIMEOUT): {what}"
        );
        Error::new(ErrorKind::Connect, text).blaming(culprits)
    }
}

/// Parses arbitrary bytes as each thing that forming reads, which must not panic.
pub fn fuzz(bytes: &[u8]) {
    if let Ok(contact) = frame::decode::<Contact>(bytes) {
        contact.targets(&contact);
    }
    let _ = pollster::block_on(frame::read::<Arrival>(&mut &*bytes));
    if let Ok(Ok((roster, _))) = frame::decode(bytes).map(Reply::open)
        && !roster.members.is_empty()
    {
        roster.name(0);
    }
}
