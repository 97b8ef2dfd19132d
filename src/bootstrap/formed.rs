//! Rank 0's answer to check-ins that come after the group has formed.

use super::record::{Arrival, Reply};
use crate::{
    Error, ErrorKind,
    runtime::{Endpoint, Incoming, Service, ServiceId, frame, roster::Roster},
};
use allhands_transports::Connection;
use futures_util::{StreamExt, stream::FuturesUnordered};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::{io::AsyncWriteExt, time::timeout};

/// For answering one late check-in.
const PATIENCE: Duration = Duration::from_secs(15);

pub(super) struct Formed {
    pub endpoint: Arc<Endpoint>,
    pub roster: Roster,
    /// The two frames that every rank was sent.
    pub greeting: Vec<u8>,
    pub welcome: Vec<u8>,
    pub is_sealed: bool,
}

impl Formed {
    pub async fn serve(self, mut incoming: Incoming) {
        let mut answers = FuturesUnordered::new();
        loop {
            tokio::select! {
                (rank, stream) = incoming.next() => {
                    answers.push(timeout(PATIENCE, self.answer(rank, stream)));
                }
                Some(_) = answers.next() => {}
            }
        }
    }

    /// A process that gets no answer takes the record for an old one, and waits for the next.
    async fn answer(&self, rank: usize, mut stream: Connection) -> Option<()> {
        let arrival: Arrival = frame::read(&mut stream).await.ok()?;
        let holder = self.roster.members.get(rank)?;
        let reply = if holder.contact.id == arrival.member.contact.id {
            // Its connection broke before the roster reached it.
            self.welcome.clone()
        } else if self.is_sealed && self.is_second_claimant(rank, &arrival).await {
            let text = format!(
                "rank {rank} came twice ({}; {}), and the group has formed with the first. If that \
                 is no process of this job, a stranger has taken its place: set ALLHANDS_SECRET",
                holder.process(),
                arrival.member.process()
            );
            let error = Error::new(ErrorKind::Connect, text).blaming(vec![rank]);
            frame::encode(&Reply::refusal(&error)).ok()?
        } else {
            return None;
        };
        stream.write_all(&[&self.greeting[..], &reply].concat()).await.ok()
    }

    /// A member may be forming its next group, and so may the successor of one that has exited.
    async fn is_second_claimant(&self, rank: usize, arrival: &Arrival) -> bool {
        if self.roster.has_process(&arrival.member.host, arrival.member.pid) {
            return false;
        }
        let holder = &self.roster.members[rank].contact;
        let any_service = ServiceId { owner: holder.id, service: Service::CheckIn };
        let deadline = Instant::now() + PATIENCE / 2;
        rank == 0 || self.endpoint.dial_once(holder, any_service, 0, deadline).await.is_ok()
    }
}
