//! Joining a job that is running: rank 0 keeps a record in the store, and newcomers wait with it.

use super::record::{Arrival, Desk, Reply};
use crate::{
    Error, ErrorKind, Quorum, Result, Round,
    group::Seat,
    rendezvous::Store,
    round::Event,
    runtime::roster::{MAX_SIZE, Member, Roster},
    runtime::{Service::Join, frame},
    types::settings::FOREVER,
};
use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use std::{
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, tcp::OwnedWriteHalf},
    sync::Notify,
    task::AbortHandle,
    time::{sleep, timeout, timeout_at},
};

/// Waits to be admitted. `None` means that rank 0 has changed, and it is worth applying again.
pub(super) async fn apply(desk: Desk, arrival: Arrival) -> Result<Option<(Roster, Vec<usize>)>> {
    let (contact, mut stream) = desk.find_rank_0(Join, 0, &arrival).await?;
    tokio::select! {
        reply = timeout_at(desk.deadline.into(), frame::read::<Reply>(&mut stream)) => match reply {
            Ok(Ok(reply)) => return reply.open().map(Some),
            Ok(Err(_)) => sleep(Duration::from_millis(50)).await,
            Err(_) => return Err(desk.late("its members did not call `grow` to admit this process", Vec::new())),
        },
        () = desk.replaced(Join, &contact, Duration::from_secs(1)) => {}
    }
    Ok(None)
}

#[derive(Default)]
struct Room {
    waiting: Mutex<Vec<(Member, OwnedWriteHalf)>>,
    arrived: Notify,
}

/// Rank 0's waiting room, which is open for as long as this lives.
pub(crate) struct Reception {
    desk: Desk,
    room: Arc<Room>,
    task: AbortHandle,
}

impl Reception {
    pub fn open(seat: &Seat, store: Arc<dyn Store>) -> Self {
        let (endpoint, settings) = (seat.node.endpoint().clone(), seat.settings.clone());
        let (desk, room) = (
            Desk { endpoint, store, settings, deadline: Instant::now() + FOREVER },
            Arc::<Room>::default(),
        );
        let task = desk.endpoint.runtime().spawn(attend(desk.clone(), room.clone())).abort_handle();
        Self { desk, room, task }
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
    pub fn welcome(&self, roster: &Roster, kept: &[usize]) {
        let mut waiting = self.room.waiting.lock();
        for (_, mut writer) in
            waiting.extract_if(.., |(member, _)| roster.rank_of(member.contact.id).is_some())
        {
            let reply = Reply::Welcome(roster.clone(), kept.to_vec());
            self.desk
                .endpoint
                .runtime()
                .spawn(async move { frame::write(&mut writer, &reply).await });
        }
    }

    /// Removes the record. It must run on the node's thread.
    pub fn close(self) -> impl Future<Output = ()> + Send + use<> {
        self.task.abort();
        self.room.waiting.lock().clear();
        async move { drop(self.desk.withdraw(Join).await) }
    }
}

async fn attend(desk: Desk, room: Arc<Room>) {
    let mut visitors = desk.endpoint.open(desk.door(Join));
    let publish = async {
        if let Err(error) = desk.publish(Join).await {
            tracing::warn!(%error, "nobody can join this job, because its record cannot be written");
        }
    };
    let seat = async |mut stream: TcpStream| {
        let arrival: Arrival = frame::read(&mut stream).await.ok()?;
        if let Some(setting) = arrival.conflict(&desk.settings) {
            let error = Error::new(
                ErrorKind::Setting,
                format!("this process and the job differ in {setting}"),
            );
            return stream.write_all(&frame::encode(&Reply::refusal(&error)).ok()?).await.ok();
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
                (_, stream) = visitors.next() => seated.push(seat(stream)),
                Some(_) = seated.next() => {}
            }
        }
    };
    tokio::join!(publish, serve);
}
