//! Rank 0 writes one record. The others read it, check in over TCP, and get the roster back.

use super::formed::Formed;
use super::record::{Arrival, RendezvousClient, Reply, Welcome};
use crate::{
    Error, ErrorKind, Result,
    rendezvous::Backoff,
    runtime::roster::{Member, Roster},
    runtime::{Contact, DialError, Id, Incoming, Service::CheckIn, ServiceId, frame},
    status::Desk,
    types::error::{listed, ranks},
};
use allhands_transports::{Connection, WriteHalf, tcp};
use futures_util::{
    FutureExt, StreamExt,
    future::{FusedFuture, join_all},
    stream::FuturesUnordered,
};
use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::{sleep, sleep_until, timeout, timeout_at},
};

/// Once forming is bound to fail, rank 0 waits this long for each further rank, to tell it why.
const LINGER: Duration = Duration::from_secs(2);
/// For a reply that a living rank 0 gives at once, or after lingering.
const REPLY: Duration = Duration::from_secs(15);
/// For reaching the writer of a record that is probably stale.
const PROBE: Duration = Duration::from_secs(2);

const MEDDLED: &str =
    "rank 0's record has been removed or replaced in the store, and written again";

/// Rank 0 awaits `namesake` while the others come, and fails them all if that fails.
pub(super) async fn check_in(
    client: RendezvousClient,
    desk: Arc<Desk>,
    rank: usize,
    arrival: Arrival,
    namesake: impl Future<Output = Result<()>>,
) -> Result<Roster> {
    if rank == 0 {
        host(&client, desk, arrival, namesake).await
    } else {
        attend(&client, &desk, rank, arrival).await
    }
}

async fn attend(
    client: &RendezvousClient,
    desk: &Desk,
    rank: usize,
    arrival: Arrival,
) -> Result<Roster> {
    let (contact, (process, mut stream)) = loop {
        let (contact, stream) = client.find_rank_0(CheckIn, rank, &arrival).await?;
        // With no greeting, the record is an old one, or the connection broke.
        let greeted = match greeting(client, stream).await {
            None => tokio::select! {
                greeted = come_back(client, &contact, rank, &arrival) => greeted,
                () = client.replaced(CheckIn, &contact, Duration::from_millis(20)) => None,
            },
            greeted => greeted,
        };
        if let Some(greeted) = greeted {
            break (contact, greeted);
        }
    };
    desk.checked_in_with(&contact);
    let Welcome { roster, key, .. } = loop {
        let (mut reader, mut writer) = stream.into_split();
        let give_up = async {
            sleep_until(client.deadline.into()).await;
            // Rank 0 answers this with who is missing.
            let _ = writer.write_u8(0).await;
            sleep(REPLY).await;
        };
        let error = tokio::select! {
            reply = frame::read::<Reply>(&mut reader) => match reply {
                Ok(reply) => break reply.open()?,
                Err(error) => error,
            },
            () = give_up => return Err(client.late(&format!("rank 0 ({process}) stopped answering"), vec![0])),
        };
        if has_exited(client, &contact, &error).await {
            return Err(exited(0, &process));
        }
        let broke = format!("the connection to rank 0 ({process}) broke: {error}");
        let greeted = come_back(client, &contact, rank, &arrival).await;
        stream = greeted.ok_or_else(|| client.late(&broke, vec![0]))?.1;
    };
    if let Some(key) = key {
        client.endpoint.keys.receive(key);
    }
    let seated = roster.members.len() == arrival.size && roster.members[rank] == arrival.member;
    seated
        .then_some(roster)
        .ok_or_else(|| Error::new(ErrorKind::Corrupt, "rank 0 sent the wrong roster"))
}

/// A rank 0 that takes an arrival says at once which process it is.
async fn greeting(
    client: &RendezvousClient,
    mut stream: Connection,
) -> Option<(String, Connection)> {
    let process = timeout_at((client.deadline + PROBE).into(), frame::read(&mut stream)).await;
    // If TLS has refused the greeting, rank 0 must not take this connection's end for an exit.
    Some((process.ok()?.inspect_err(|_| tcp::reset_on_close(&stream)).ok()?, stream))
}

/// Checks in again without the record, which may have gone, for as long as there is hope.
async fn come_back(
    client: &RendezvousClient,
    contact: &Contact,
    rank: usize,
    arrival: &Arrival,
) -> Option<(String, Connection)> {
    let mut backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(500));
    loop {
        sleep(backoff.next_pause()).await;
        if Instant::now() >= client.deadline || client.endpoint.has_ended(contact).await {
            return None;
        }
        if let Ok(stream) = client.knock(contact, CheckIn, rank, arrival, client.deadline).await
            && let Some(greeted) = greeting(client, stream).await
        {
            return Some(greeted);
        }
    }
}

/// Whether a check-in's connection ended with its process. A reset is no proof: firewalls make them too.
async fn has_exited(client: &RendezvousClient, contact: &Contact, error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::UnexpectedEof || {
        // A process that dies closes its sockets one at a time.
        sleep(Duration::from_millis(100)).await;
        client.endpoint.has_ended(contact).await
    }
}

fn exited(rank: usize, process: &str) -> Error {
    let text = format!("rank {rank} ({process}) exited while the group was forming");
    Error::new(ErrorKind::Exited, text).blaming(vec![rank])
}

/// A process that has checked in, and waits for the roster.
struct Guest {
    /// Counts rank 0's connections, so that the end of an earlier one of this process is ignored.
    connection: usize,
    writer: WriteHalf,
    ticket: Id,
}

/// Who has come, and what is wrong with them.
struct Registrations {
    desk: Arc<Desk>,
    size: usize,
    members: BTreeMap<usize, Vec<Member>>,
    guests: BTreeMap<Id, Guest>,
    /// The ranks whose connections have broken at some time.
    broken: BTreeSet<usize>,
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
        self.desk.set_guest(rank, true);
        self.members.entry(rank).or_default().push(arrival.member);
    }

    fn remove(&mut self, rank: usize, id: Id) {
        let Some(members) = self.members.get_mut(&rank) else { return };
        members.retain(|member| member.contact.id != id);
        if members.is_empty() {
            self.members.remove(&rank);
            self.desk.set_guest(rank, false);
        }
        self.guests.remove(&id);
    }

    fn conclude(&mut self, client: &RendezvousClient, meddled: bool) -> Result<Roster> {
        let missing: Vec<usize> =
            (0..self.size).filter(|rank| !self.members.contains_key(rank)).collect();
        let (broken, absent) = missing.iter().partition(|rank| self.broken.contains(rank));
        let fates: [(Vec<usize>, _); 2] = [
            (absent, "never came"),
            (broken, "lost the connection to rank 0, and never came back"),
        ];
        let fates = fates.iter().filter(|(those, _)| !those.is_empty());
        let never = listed(fates.map(|(those, fate)| format!("{} {fate}", ranks(those))));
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
            None if !missing.is_empty() && meddled => {
                Err(client.late(&format!("{never}; {MEDDLED}"), missing))
            }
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

async fn host(
    client: &RendezvousClient,
    desk: Arc<Desk>,
    arrival: Arrival,
    namesake: impl Future<Output = Result<()>>,
) -> Result<Roster> {
    let members = BTreeMap::from([(0, vec![arrival.member.clone()])]);
    let (guests, broken, complaint) = Default::default();
    let mut registrations =
        Registrations { desk, size: arrival.size, members, guests, broken, complaint };
    let (mut incoming, process) =
        (client.endpoint.tcp.open(client.service(CheckIn)), arrival.member.process());
    let meddled = AtomicBool::new(false);
    let key = client.endpoint.keys.open_to_unkeyed();
    let is_sealed = key.is_some();
    let mut outcome = tokio::select! {
        error = keep_record(client, &arrival, &meddled) => Err(error),
        () = receive(client, &mut incoming, &mut registrations, &process, namesake) => {
            registrations.conclude(client, meddled.load(Relaxed))
        }
    };
    let other = match &outcome {
        Err(error) if error.kind() == ErrorKind::Store => None,
        // The record stays, so that a second claimant of a rank learns that it has come too late.
        Ok(_) if is_sealed => {
            let record = client.read(CheckIn).await.ok().flatten();
            record.filter(|record| record != client.endpoint.contact())
        }
        // The record goes before any reply does, so that no connect returns while the store is needed.
        _ => client.withdraw(CheckIn).await,
    };
    if let Some(other) = other.filter(|_| outcome.is_ok()) {
        outcome = challenge(client, &other, &arrival).await.and(outcome);
    }
    let reply = frame::encode(&match &outcome {
        Ok(roster) => Reply::Welcome(Welcome { roster: roster.clone(), former: Vec::new(), key }),
        Err(error) => Reply::refusal(error),
    })?;
    // A rank that has gone is found out by the monitor.
    let guests = registrations.guests.values_mut();
    join_all(guests.map(|guest| timeout(REPLY, guest.writer.write_all(&reply)))).await;
    if let Ok(roster) = &outcome {
        let formed = Formed {
            endpoint: client.endpoint.clone(),
            roster: roster.clone(),
            greeting: frame::encode(&process)?,
            welcome: reply,
            tickets: registrations.guests.values().map(|guest| guest.ticket).collect(),
            is_sealed,
        };
        tokio::spawn(formed.serve(incoming, client.settings.connect_timeout));
    }
    outcome
}

/// Writes the record, and looks now and then that nobody has `meddled` with it.
async fn keep_record(client: &RendezvousClient, arrival: &Arrival, meddled: &AtomicBool) -> Error {
    let (mut backoff, mut is_first) =
        (Backoff::new(Duration::from_secs(2), Duration::from_secs(30)), true);
    loop {
        let look = async {
            match client.read(CheckIn).await? {
                Some(record) if record == *client.endpoint.contact() => return Ok(()),
                Some(record) => challenge(client, &record, arrival).await?,
                None => {}
            }
            if !is_first && !meddled.swap(true, Relaxed) {
                tracing::warn!("{MEDDLED}");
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
    let service = ServiceId { owner: record.id, service: CheckIn };
    let mut stream = match client.endpoint.dial(record, service, 0, Instant::now() + PROBE).await {
        Ok(stream) => stream,
        Err(DialError::Incompatible(_)) => return Err(rival()),
        Err(_) => return Ok(()),
    };
    if frame::write(&mut stream, arrival).await.is_err() {
        return Ok(());
    }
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
async fn receive(
    client: &RendezvousClient,
    incoming: &mut Incoming,
    registrations: &mut Registrations,
    process: &str,
    namesake: impl Future<Output = Result<()>>,
) {
    let greet = async |(rank, mut stream): (usize, Connection)| {
        let arrival = Arrival::read(&mut stream).await?;
        frame::write(&mut stream, &process).await.ok()?;
        Some((rank, arrival, stream.into_split()))
    };
    let (mut greeting, mut waiting) = (FuturesUnordered::new(), FuturesUnordered::new());
    // The store's own error, if there is one, comes at the deadline and says more.
    let mut end = pin!(sleep_until((client.deadline + Duration::from_millis(100)).into()));
    let mut connections = 0;
    let mut namesake = pin!(namesake.fuse());
    while registrations.guests.len() + 1 < registrations.size || !namesake.is_terminated() {
        tokio::select! {
            verdict = &mut namesake => {
                registrations.complaint = verdict.err().or(registrations.complaint.take());
            }
            connection = incoming.next() => greeting.push(greet(connection)),
            Some(greeted) = greeting.next() => {
                let Some((rank, arrival, (mut reader, writer))) = greeted else { continue };
                let member = arrival.member.clone();
                connections += 1;
                let guest = Guest { connection: connections, writer, ticket: arrival.ticket };
                registrations.remove(rank, member.contact.id);
                registrations.add(client, rank, arrival);
                registrations.guests.insert(member.contact.id, guest);
                waiting.push(async move {
                    let error = reader.read_u8().await.err()?;
                    Some((has_exited(client, &member.contact, &error).await, rank, member, connections))
                });
            }
            Some(word) = waiting.next() => match word {
                None => return, // It gives up.
                Some((_, _, member, connection))
                    if registrations.guests.get(&member.contact.id).is_none_or(|it| it.connection != connection) => {}
                Some((true, rank, member, _)) => {
                    registrations.complaint.get_or_insert(exited(rank, &member.process()));
                }
                Some((false, rank, member, _)) => {
                    registrations.remove(rank, member.contact.id);
                    registrations.broken.insert(rank);
                }
            },
            () = &mut end => return,
        }
        if registrations.is_doomed() {
            end.as_mut().reset(client.deadline.min(Instant::now() + LINGER).into());
        }
    }
}
