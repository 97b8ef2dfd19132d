//! Joining a job that is running: rank 0 keeps a record in the store, and newcomers wait with it.

use super::record::{Arrival, RendezvousClient, Reply, Welcome};
use crate::{
    Error, ErrorKind, Quorum, Result, Round,
    rendezvous::{Backoff, Store},
    round::Event,
    runtime::roster::{MAX_SIZE, Member, Roster},
    runtime::{Contact, Endpoint, Service::Join, frame},
    status,
    types::settings::{FOREVER, Settings},
};
use allhands_transports::{Connection, WriteHalf};
use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use std::{
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::Notify,
    task::AbortHandle,
    time::{sleep, timeout, timeout_at},
};

/// Waits to be admitted. `None` means that rank 0 has changed, and it is worth applying again.
pub(super) async fn apply(client: RendezvousClient, arrival: Arrival) -> Result<Option<Welcome>> {
    let (contact, mut stream) = client.find_rank_0(Join, 0, &arrival).await?;
    tokio::select! {
        reply = timeout_at(client.deadline.into(), frame::read::<Reply>(&mut stream)) => match reply {
            Ok(Ok(reply)) => return reply.open().map(Some),
            Ok(Err(_)) => sleep(Duration::from_millis(50)).await,
            Err(_) => return Err(client.late("its members did not call `grow` to admit this process", Vec::new())),
        },
        () = client.replaced(Join, &contact, Duration::from_secs(1)) => {}
    }
    Ok(None)
}

#[derive(Default)]
struct Room {
    waiting: Mutex<Vec<(Member, WriteHalf)>>,
    arrived: Notify,
}

/// Rank 0's waiting room, which is open for as long as this lives.
pub(crate) struct JoinQueue {
    client: RendezvousClient,
    room: Arc<Room>,
    task: AbortHandle,
}

impl JoinQueue {
    pub fn open(endpoint: Arc<Endpoint>, settings: Arc<Settings>, store: Arc<dyn Store>) -> Self {
        let (client, room) = (
            RendezvousClient { endpoint, store, settings, deadline: Instant::now() + FOREVER },
            Arc::<Room>::default(),
        );
        let task =
            client.endpoint.runtime().spawn(attend(client.clone(), room.clone())).abort_handle();
        Self { client, room, task }
    }

    /// Who waits now, in order of arrival.
    pub fn waiting(&self) -> Vec<Member> {
        self.room.waiting.lock().iter().map(|(member, _)| member.clone()).collect()
    }

    /// Runs a round in which the `members` count as having arrived first. It gives the newcomers
    /// that were counted, or `None` if they were too few.
    pub fn collect(
        &self,
        members: usize,
        quorum: Quorum,
    ) -> impl Future<Output = Option<Vec<Member>>> + Send + use<> {
        let (room, began) = (self.room.clone(), Instant::now());
        async move {
            loop {
                let arrived = room.arrived.notified();
                // Newcomers may give up meanwhile, so the round is replayed with those who are here.
                let here: Vec<_> =
                    room.waiting.lock().iter().map(|(member, _)| Some(member.clone())).collect();
                let mut round = Round::new("admission", quorum);
                let arrivals =
                    std::iter::repeat_n(None, members).chain(here).take(MAX_SIZE).zip(0..);
                let mut events: Vec<_> = arrivals
                    .flat_map(|(who, id)| round.arrive(Duration::ZERO, 0, id, who).events)
                    .collect();
                events.extend(round.expire(began.elapsed()));
                match events.pop() {
                    Some(Event::Closed { counted, .. }) => {
                        return Some(counted.into_iter().filter_map(|(_, who)| who).collect());
                    }
                    Some(Event::Failed { .. }) => return None,
                    _ => drop(
                        timeout(quorum.window().saturating_sub(began.elapsed()), arrived).await,
                    ),
                }
            }
        }
    }

    /// Sends the roster to the newcomers that are in it.
    pub fn welcome(&self, roster: &Roster, former: &[Option<usize>]) {
        let mut waiting = self.room.waiting.lock();
        for (_, mut writer) in
            waiting.extract_if(.., |(member, _)| roster.rank_of(member.contact.id).is_some())
        {
            let welcome = Welcome { roster: roster.clone(), former: former.to_vec(), key: None };
            let reply = Reply::Welcome(welcome);
            self.client
                .endpoint
                .runtime()
                .spawn(async move { frame::write(&mut writer, &reply).await });
        }
    }

    /// Sends away those who wait, and leaves the record to be replaced.
    pub fn abandon(&self) {
        self.task.abort();
        self.room.waiting.lock().clear();
    }

    /// Also removes the record. The future belongs on the background thread.
    pub fn close(self) -> impl Future<Output = ()> + Send + use<> {
        self.abandon();
        async move { drop(self.client.withdraw(Join).await) }
    }
}

/// Writes the record, and writes it again if it goes missing, since a store may restart empty. If
/// another running job of this name has written its own, that job's rank 0 is noted as the `rival`.
async fn keep_record(client: &RendezvousClient, rival: &Mutex<Option<Contact>>) {
    let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(5));
    let mut is_first = true;
    loop {
        let must_write = match client.read(Join).await {
            Ok(Some(writer)) if writer != *client.endpoint.contact() => {
                let is_rival = status::namesake(&client.endpoint, &writer).await.is_some();
                let mut rival = rival.lock();
                if is_rival {
                    *rival = Some(writer.clone());
                }
                // A living rival learns of this job from its record, and a dead one's leads nowhere.
                is_first || *rival == Some(writer)
            }
            Ok(None) => true,
            Ok(Some(_)) | Err(_) => is_first,
        };
        if must_write && let Err(error) = client.publish(Join).await {
            tracing::warn!(%error, "nobody can join this job, because its record cannot be written");
            return;
        }
        is_first = false;
        sleep(backoff.next_pause()).await;
    }
}

/// Says why a newcomer cannot wait here, if it cannot.
async fn objection(
    client: &RendezvousClient,
    arrival: &Arrival,
    rival: Option<Contact>,
) -> Option<String> {
    if let Some(setting) = arrival.conflict(&client.settings) {
        return Some(format!("this process and the job differ in {setting}"));
    }
    status::namesake(&client.endpoint, &rival?).await?;
    let job = &client.settings.job;
    Some(format!("two jobs named {job:?} take newcomers; set ALLHANDS_JOB to tell them apart"))
}

async fn attend(client: RendezvousClient, room: Arc<Room>) {
    let mut incoming = client.endpoint.tcp.open(client.service(Join));
    let rival = Mutex::new(None);
    let seat = async |mut stream: Connection| {
        let arrival = Arrival::read(&mut stream).await?;
        let rival = rival.lock().clone();
        if let Some(text) = objection(&client, &arrival, rival).await {
            let refusal = Reply::refusal(&Error::new(ErrorKind::Setting, text));
            return stream.write_all(&frame::encode(&refusal).ok()?).await.ok();
        }
        let ((mut reader, writer), id) = (stream.into_split(), arrival.member.contact.id);
        room.waiting.lock().push((arrival.member, writer));
        room.arrived.notify_waiters();
        let _ = reader.read_u8().await;
        room.waiting.lock().retain(|(member, _)| member.contact.id != id);
        Some(())
    };
    let serve = async {
        let mut seated = FuturesUnordered::new();
        loop {
            tokio::select! {
                (_, stream) = incoming.next() => seated.push(seat(stream)),
                Some(_) = seated.next() => {}
            }
        }
    };
    tokio::join!(keep_record(&client, &rival), serve);
}
