//! Connecting all pairs, and then moving those that can to shared memory.
//!
//! This is call number 0, so the watch judges a failure here like any other.

use crate::{
    ErrorKind, Group, Result,
    algorithms::{Spans, allgather, barrier},
    monitor::{Evidence, Watch},
    progress::{Fault, Flow, Steps},
    runtime::{self, Service},
    types::signature::{Operation, Signature},
};
use allhands_transports::{
    Link,
    shared::{self, Offer, Segment, Ticket},
    tcp::Stream,
};
use bytemuck::cast_slice_mut;
use futures_util::{StreamExt, stream};
use std::{collections::BTreeMap, sync::Arc};

/// Dials in progress at once. More would only fill the listeners' queues.
const DIALS: usize = 64;

impl Group {
    pub(crate) async fn wire(&mut self) -> Result<()> {
        let (watch, limit) = (self.watch().clone(), self.seat.settings.connect_timeout);
        let options = self.within(limit).claim_options();
        let call =
            self.begin(options, Signature::new(Operation::Connect), Operation::Connect, 0)?;
        let flow = call.group.connect_all(&watch).await;
        let outcome = call.finish(flow).await;
        match outcome {
            Ok(()) => self.formed(),
            Err(error) => {
                watch
                    .endpoint
                    .clone()
                    .run(async move {
                        watch.linger().await;
                        Ok(())
                    })
                    .await?;
                Err(error)
            }
        }
    }

    async fn connect_all(&mut self, watch: &Arc<Watch>) -> Flow {
        let system = |error| {
            Fault::proof(ErrorKind::System, vec![watch.rank], format!("cannot connect: {error}"))
        };
        let streams = watch
            .endpoint
            .run(streams(watch.clone()))
            .await
            .map_err(system)?
            .ok_or(Fault::VERDICT)?;
        for (peer, stream) in streams {
            watch.progress.gauges.lock().push((peer, stream.gauge()));
            self.engine.set_link(peer, Link::Tcp(stream.joining_runs()));
        }
        let mut neighbourhoods = BTreeMap::<_, Vec<usize>>::new();
        for (rank, member) in watch.roster.members.iter().enumerate() {
            neighbourhoods.entry(member.neighbourhood.ok_or(rank)).or_default().push(rank);
        }
        if neighbourhoods.len() == self.size() {
            return barrier(&mut self.steps(None, &mut [])).await;
        }
        let mates =
            &neighbourhoods[&watch.roster.members[watch.rank].neighbourhood.ok_or(watch.rank)];
        let (segment, mapped) = share_memory(&mut self.steps(None, &mut []), watch, mates).await?;
        let mut heads: Vec<usize> = (0..self.size()).collect();
        for ranks in neighbourhoods.values() {
            ranks
                .iter()
                .filter(|&&rank| mapped[rank] != 0)
                .for_each(|&rank| heads[rank] = ranks[0]);
        }
        let present: Vec<usize> =
            (0..mates.len()).filter(|&member| mapped[mates[member]] != 0).collect();
        if let Some(segment) = segment.filter(|_| present.len() > 1) {
            let (slots, doorbell, pipes) = segment.split(&present);
            self.engine.slots = Some(slots);
            self.engine.idler.waiter.set_doorbell(doorbell);
            for (&peer, [calls, messages]) in mates
                .iter()
                .zip(pipes)
                .filter(|&(&peer, _)| peer != watch.rank && mapped[peer] != 0)
            {
                self.engine.set_link(peer, Link::Shared(calls));
                self.post.lock().add_link(peer, Link::Shared(messages));
            }
        }
        self.set_hosts(&heads);
        Ok(())
    }
}

/// Dials the higher ranks and accepts the lower. `None` means that there is a verdict.
async fn streams(watch: Arc<Watch>) -> Result<Option<BTreeMap<usize, Stream>>> {
    let (me, size) = (watch.rank, watch.roster.members.len());
    let mut visitors = watch.endpoint.open(watch.door(Service::Calls));
    let dialler = &watch;
    let mut dials = stream::iter(me + 1..size)
        .map(|peer| async move { (peer, dialler.dial(peer, Service::Calls).await) })
        .buffer_unordered(DIALS);
    let mut streams = BTreeMap::new();
    let connect = async {
        watch.progress.awaited().extend((0..size).filter(|&peer| peer != me));
        while streams.len() + 1 < size {
            let (peer, stream) = tokio::select! {
                (peer, stream) = visitors.next() => if peer < me { (peer, stream) } else { continue },
                Some((peer, dialled)) = dials.next() => match dialled {
                    Ok(stream) => (peer, stream),
                    Err(cause) => {
                        tracing::debug!(peer, %cause, "a rank cannot be dialled");
                        watch.report(Evidence::Lost(peer));
                        continue;
                    }
                },
            };
            streams.insert(peer, Stream::new(stream)?);
            watch.progress.awaited().retain(|&other| other != peer);
        }
        watch.linked().await;
        std::io::Result::Ok(())
    };
    tokio::select! {
        biased;
        connected = connect => connected?,
        () = watch.trouble() => return Ok(None),
    }
    Ok(Some(streams))
}

/// The first of `mates` offers a segment and the rest try to take it. Gives this rank's segment,
/// and for every rank of the group whether it has one.
async fn share_memory(
    steps: &mut Steps<'_>,
    watch: &Arc<Watch>,
    mates: &[usize],
) -> Flow<(Option<Segment>, Vec<u8>)> {
    let (size, me, members) =
        (watch.roster.members.len(), mates.partition_point(|&rank| rank < watch.rank), mates.len());
    let explain =
        |error: &crate::Error| tracing::debug!(%error, "this rank shares no memory, and uses TCP");
    let (mut ticket, mut segment) = (Ticket::default(), None);
    let (_serving, done) = futures_channel::oneshot::channel::<()>();
    if me == 0 && members > 1 {
        let offer = async move {
            let ticket = runtime::random()?;
            let offer = Offer::new(ticket, members)?;
            let segment = offer.segment()?;
            tokio::spawn(async move {
                tokio::select! { () = offer.serve() => {}, _ = done => {} }
            });
            Result::Ok((ticket, Some(segment)))
        };
        (ticket, segment) =
            watch.endpoint.run(offer).await.inspect_err(explain).unwrap_or_default();
    }
    let mut tickets = vec![Ticket::default(); size];
    allgather(
        &mut steps.over(Some(&ticket), cast_slice_mut(&mut tickets)),
        Spans::Even(size_of::<Ticket>()),
    )
    .await?;
    let (ticket, watching) = (tickets[mates[0]], watch.clone());
    if me > 0 && ticket != Ticket::default() {
        let fetch = async move {
            tokio::select! {
                fetched = shared::fetch(ticket, me, members) => Ok(Some(fetched?)),
                () = watching.trouble() => Ok(None),
            }
        };
        segment = watch.endpoint.run(fetch).await.inspect_err(explain).unwrap_or_default();
    }
    let mut mapped = vec![0; size];
    allgather(&mut steps.over(Some(&[segment.is_some().into()]), &mut mapped), Spans::Even(1))
        .await?;
    Ok((segment, mapped))
}
