//! Rank 0 writes one record. The others read it, check in over TCP, and get the roster back.

use super::record::{Arrival, RendezvousClient, Reply};
use crate::{
    Error, ErrorKind, Result,
    rendezvous::Backoff,
    runtime::roster::{Member, Roster},
    runtime::{Contact, DialError, Service::CheckIn, frame},
    types::error::{listed, ranks},
};
use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use std::{
    collections::BTreeMap,
    io,
    pin::pin,
    time::{Duration, Instant},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, tcp::OwnedWriteHalf},
    time::{sleep, sleep_until, timeout, timeout_at},
};

/// Once forming is bound to fail, rank 0 waits this long for each further rank, to tell it why.
const LINGER: Duration = Duration::from_secs(2);
/// For a reply that a living rank 0 gives at once, or after lingering.
const REPLY: Duration = Duration::from_secs(15);
/// For reaching the writer of a record that is probably stale.
const PROBE: Duration = Duration::from_secs(2);

pub(super) async fn check_in(
    client: RendezvousClient,
    rank: usize,
    arrival: Arrival,
) -> Result<Roster> {
    if rank == 0 { host(&client, arrival).await } else { attend(&client, rank, arrival).await }
}

async fn attend(client: &RendezvousClient, rank: usize, arrival: Arrival) -> Result<Roster> {
    loop {
        let (contact, stream) = client.find_rank_0(CheckIn, rank, &arrival).await?;
        let (mut reader, mut writer) = stream.into_split();
        // A rank 0 that is still forming says so at once. Otherwise its record is an old one.
        let Ok(Ok(process)) =
            timeout_at((client.deadline + PROBE).into(), frame::read::<String>(&mut reader)).await
        else {
            sleep(Duration::from_millis(20)).await;
            continue;
        };
        let give_up = async {
            sleep_until(client.deadline.into()).await;
            // Rank 0 answers this with who is missing.
            let _ = writer.write_u8(0).await;
            sleep(REPLY).await;
        };
        let roster = tokio::select! {
            reply = frame::read::<Reply>(&mut reader) => match reply {
                Ok(reply) => reply.open()?.0,
                Err(error) => return Err(lost(client, 0, &process, &contact, error).await),
            },
            () = give_up => return Err(client.late(&format!("rank 0 ({process}) stopped answering"), vec![0])),
        };
        let seated = roster.members.len() == arrival.size && roster.members[rank] == arrival.member;
        return seated
            .then_some(roster)
            .ok_or_else(|| Error::new(ErrorKind::Corrupt, "rank 0 sent the wrong roster"));
    }
}

/// Says why a check-in's connection has ended. A reset is no proof of an exit: firewalls make them too.
async fn lost(
    client: &RendezvousClient,
    rank: usize,
    process: &str,
    contact: &Contact,
    error: io::Error,
) -> Error {
    let has_exited = error.kind() == io::ErrorKind::UnexpectedEof || {
        // A process that dies closes its sockets one at a time.
        sleep(Duration::from_millis(100)).await;
        client.endpoint.has_ended(contact).await
    };
    let who = format!("rank {rank} ({process})");
    let (kind, text) = match has_exited {
        true => (ErrorKind::Exited, format!("{who} exited while the group was forming")),
        false => (
            ErrorKind::Connect,
            format!("the connection to {who} broke while the group was forming: {error}"),
        ),
    };
    Error::new(kind, text).blaming(vec![rank])
}

/// Who has come, and what is wrong with them.
struct Registrations {
    size: usize,
    members: BTreeMap<usize, Vec<Member>>,
    guests: Vec<OwnedWriteHalf>,
    complaint: Option<Error>,
}

impl Registrations {
    fn is_doomed(&self) -> bool {
        self.complaint.is_some() || self.members.len() <= self.guests.len()
    }

    fn add(&mut self, client: &RendezvousClient, rank: usize, arrival: Arrival) {
        let name = format!("rank {rank} ({})", arrival.member.process());
        let complaint = match arrival.conflict(&client.settings) {
            _ if arrival.size != self.size || rank >= self.size => Some(format!(
                "{name} believes in size {}, but rank 0 in size {}",
                arrival.size, self.size
            )),
            setting => setting.map(|setting| {
                format!("{name} and rank 0 differ in {setting}, which all ranks must share")
            }),
        };
        if let Some(text) = complaint {
            self.complaint.get_or_insert(Error::new(ErrorKind::Setting, text).blaming(vec![rank]));
        }
        self.members.entry(rank).or_default().push(arrival.member);
    }

    fn conclude(&mut self, client: &RendezvousClient) -> Result<Roster> {
        let missing: Vec<usize> =
            (0..self.size).filter(|rank| !self.members.contains_key(rank)).collect();
        let never = format!("{} never came", ranks(&missing));
        let twice: Vec<_> = self.members.iter().filter(|(_, members)| members.len() > 1).collect();
        if !twice.is_empty() {
            let both = |(rank, members): &(&usize, &Vec<Member>)| {
                format!(
                    "rank {rank} came twice ({})",
                    members.iter().take(2).map(Member::process).collect::<Vec<_>>().join("; ")
                )
            };
            let facts =
                listed(twice.iter().map(both).chain((!missing.is_empty()).then_some(never)));
            let error = Error::new(ErrorKind::Connect, format!("{facts}. {}", advice(client)));
            return Err(error.blaming(twice.iter().map(|&(&rank, _)| rank).collect()));
        }
        match self.complaint.take() {
            Some(complaint) => Err(complaint),
            None if !missing.is_empty() => Err(client.late(&never, missing)),
            None => Ok(Roster {
                id: crate::runtime::random()?,
                members: std::mem::take(&mut self.members).into_values().flatten().collect(),
            }),
        }
    }
}

fn advice(client: &RendezvousClient) -> String {
    format!(
        "Check the ranks; or, if two jobs named {:?} share this store, set ALLHANDS_JOB to tell them apart",
        client.settings.job
    )
}

async fn host(client: &RendezvousClient, arrival: Arrival) -> Result<Roster> {
    let members = BTreeMap::from([(0, vec![arrival.member.clone()])]);
    let mut registrations =
        Registrations { size: arrival.size, members, guests: Vec::new(), complaint: None };
    let mut outcome = tokio::select! {
        error = keep_record(client, &arrival) => Err(error),
        () = receive(client, &mut registrations, arrival.member.process()) => registrations.conclude(client),
    };
    // The record goes before any reply does, so that no connect returns while the store is needed.
    if !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Store)
        && let Some(other) = client.withdraw(CheckIn).await
        && outcome.is_ok()
    {
        outcome = challenge(client, &other, &arrival).await.and(outcome);
    }
    let reply = frame::encode(
        &outcome
            .as_ref()
            .map_or_else(Reply::refusal, |roster| Reply::Welcome(roster.clone(), Vec::new())),
    )?;
    // A rank that has gone is found out by the monitor.
    join_all(registrations.guests.iter_mut().map(|guest| timeout(REPLY, guest.write_all(&reply))))
        .await;
    outcome
}

/// Writes the record, and looks now and then that no other rank 0 has replaced it.
async fn keep_record(client: &RendezvousClient, arrival: &Arrival) -> Error {
    let (mut backoff, mut is_first) =
        (Backoff::new(Duration::from_secs(2), Duration::from_secs(30)), true);
    loop {
        let look = async {
            match client.read(CheckIn).await? {
                Some(record) if record == *client.endpoint.contact() => return Ok(()),
                Some(record) => challenge(client, &record, arrival).await?,
                None => {}
            }
            client.publish(CheckIn).await
        };
        match look.await {
            Err(error) if error.kind() != ErrorKind::Store || is_first => {
                return error;
            }
            _ => sleep(backoff.next_pause()).await,
        }
        is_first = false;
    }
}

/// Checks in with the writer of another record. If that is still forming, both must fail: their
/// ranks cannot be told apart.
async fn challenge(client: &RendezvousClient, record: &Contact, arrival: &Arrival) -> Result<()> {
    let rival = || {
        Error::new(
            ErrorKind::Connect,
            format!("another rank 0 is forming a group. {}", advice(client)),
        )
        .blaming(vec![0])
    };
    let mut stream = match client.knock(record, CheckIn, 0, arrival, Instant::now() + PROBE).await {
        Ok(stream) => stream,
        Err(DialError::Incompatible(_)) => return Err(rival()),
        Err(_) => return Ok(()),
    };
    let Ok(Ok(_)) = timeout(PROBE, frame::read::<String>(&mut stream)).await else { return Ok(()) };
    let reply = timeout(REPLY, frame::read::<Reply>(&mut stream)).await;
    Err(reply
        .ok()
        .and_then(|reply| reply.ok()?.open().err())
        // That is its complaint about the ranks that came twice.
        .filter(|it| it.kind() == ErrorKind::Connect && it.culprits().contains(&0))
        .unwrap_or_else(rival))
}

/// Takes arrivals until all have come, or waiting is of no more use.
async fn receive(client: &RendezvousClient, registrations: &mut Registrations, process: String) {
    let mut incoming = client.endpoint.tcp.open(client.service(CheckIn));
    let greet = async |(rank, mut stream): (usize, TcpStream)| {
        let arrival: Arrival = frame::read(&mut stream).await.ok()?;
        frame::write(&mut stream, &process).await.ok()?;
        Some((rank, arrival, stream.into_split()))
    };
    let (mut greeting, mut waiting) = (FuturesUnordered::new(), FuturesUnordered::new());
    // The store's own error, if there is one, comes at the deadline and says more.
    let mut end = pin!(sleep_until((client.deadline + Duration::from_millis(100)).into()));
    while registrations.guests.len() + 1 < registrations.size {
        tokio::select! {
            connection = incoming.next() => greeting.push(greet(connection)),
            Some(greeted) = greeting.next() => {
                let Some((rank, arrival, (mut reader, writer))) = greeted else { continue };
                let member = arrival.member.clone();
                registrations.add(client, rank, arrival);
                registrations.guests.push(writer);
                waiting.push(async move {
                    let Err(error) = reader.read_u8().await else { return Ok(()) };
                    Err(lost(client, rank, &member.process(), &member.contact, error).await)
                });
            }
            Some(word) = waiting.next() => match word {
                Ok(()) => return, // It gives up.
                Err(gone) => drop(registrations.complaint.get_or_insert(gone)),
            },
            () = &mut end => return,
        }
        if registrations.is_doomed() {
            end.as_mut().reset(client.deadline.min(Instant::now() + LINGER).into());
        }
    }
}
