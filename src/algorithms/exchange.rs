//! Gather, scatter and alltoall, with even or uneven parts: each part goes straight to where it
//! belongs.

use super::{
    Buffer::*,
    Flow, Plan, Scheme, Spans, Steps, select,
    shapes::{block, blocks},
    short,
};
use std::ops::Range;

/// `outgoing` and `incoming` give the range, if any, that goes to or comes from each rank.
#[inline]
pub(super) async fn exchange(
    steps: &mut Steps<'_>,
    outgoing: impl Fn(usize) -> Option<Range<usize>>,
    incoming: impl Fn(usize) -> Option<Range<usize>>,
) -> Flow {
    let (me, size) = (steps.topology.all.me, steps.topology.all.size());
    steps.spills = select::spills(steps.topology, steps.output.len());
    for distance in 1..size {
        let peer = if me + distance < size { me + distance } else { me + distance - size };
        if let Some(range) = outgoing(peer) {
            steps.send_eagerly(peer, range);
        }
        if let Some(range) = incoming(peer) {
            steps.recv_eagerly(peer, Output, range);
        }
    }
    match (outgoing(me), incoming(me)) {
        (Some(from), Some(to)) if from.len() > select::GAP => {
            steps.copy_in_gaps(from, to.start, select::GAP).await?;
        }
        (Some(from), Some(to)) => steps.copy(from, to.start),
        _ => {}
    }
    if steps.is_unfinished() { steps.finish().await } else { Ok(()) }
}

#[inline]
pub(crate) async fn gather(
    steps: &mut Steps<'_>,
    plan: Plan,
    spans: Spans<'_>,
    root: usize,
) -> Flow {
    if plan.scheme == Scheme::Tree {
        return short::gather(steps, spans, root).await;
    }
    let (is_root, length) =
        (steps.topology.all.me == root, steps.input.as_ref().map_or(0, |it| it.len()));
    exchange(steps, |to| (to == root).then_some(0..length), |from| is_root.then(|| spans.of(from)))
        .await
}

#[inline]
pub(crate) async fn scatter(
    steps: &mut Steps<'_>,
    plan: Plan,
    spans: Spans<'_>,
    root: usize,
) -> Flow {
    if plan.scheme == Scheme::Tree {
        return short::scatter(steps, spans, root).await;
    }
    let (is_root, length) = (steps.topology.all.me == root, steps.output.len());
    exchange(steps, |to| is_root.then(|| spans.of(to)), |from| (from == root).then_some(0..length))
        .await
}

/// With even parts.
#[inline]
pub(crate) async fn alltoall(steps: &mut Steps<'_>, plan: Plan, spans: Spans<'_>) -> Flow {
    if plan.scheme == Scheme::Doubling {
        return short::alltoall(steps, spans.longest()).await;
    }
    swap(steps, spans.longest(), |to| Some(spans.of(to)), |from| Some(spans.of(from))).await
}

/// The ranks have agreed on the lengths, so two that have nothing for each other need no link.
pub(crate) async fn alltoallv(
    steps: &mut Steps<'_>,
    outgoing: Spans<'_>,
    incoming: Spans<'_>,
) -> Flow {
    let part = |spans: Spans<'_>, peer| Some(spans.of(peer)).filter(|part| !part.is_empty());
    let longest = outgoing.longest().max(incoming.longest());
    swap(steps, longest, |to| part(outgoing, to), |from| part(incoming, from)).await
}

/// These all send the same bytes on each link, so ranks need not take the same one.
#[inline]
async fn swap(
    steps: &mut Steps<'_>,
    longest: usize,
    outgoing: impl Fn(usize) -> Option<Range<usize>>,
    incoming: impl Fn(usize) -> Option<Range<usize>>,
) -> Flow {
    match select::alltoall_pace(steps.topology, longest) {
        Some(pace) => in_turns(steps, pace, outgoing, incoming).await,
        None => exchange(steps, outgoing, incoming).await,
    }
}

/// One partner at a time, in pieces of which only `depth` are awaited at once. On one machine that keeps
/// them in the cache, and on a network it keeps senders from meeting at a port.
async fn in_turns(
    steps: &mut Steps<'_>,
    (piece, depth): (usize, usize),
    outgoing: impl Fn(usize) -> Option<Range<usize>>,
    incoming: impl Fn(usize) -> Option<Range<usize>>,
) -> Flow {
    let (topology, me, size) = (steps.topology, steps.topology.all.me, steps.topology.all.size());
    steps.spills = select::spills(topology, steps.output.len());
    // Ranks count off host by host, so that those of one host have the same host or two as partners.
    let in_order = || topology.hosts.iter().flatten().copied();
    let place = in_order().take_while(|&rank| rank != me).count();
    // In each round, the places of a pair add up to the round's number.
    for peer in in_order().cycle().skip(size - place).take(size) {
        let (from, to) = (outgoing(peer), incoming(peer));
        if peer == me {
            if let Some((from, to)) = from.zip(to) {
                steps.copy_in_gaps(from, to.start, select::GAP).await?;
            }
            continue;
        }
        let Some(longer) = from.iter().chain(&to).map(Range::len).max() else { continue };
        for index in 0..blocks(longer, piece) {
            steps.ticket += 1;
            from.iter().for_each(|from| steps.send(peer, Input, block(from, piece, index)));
            to.iter().for_each(|to| steps.recv(peer, Output, block(to, piece, index)));
            steps.wait((steps.ticket + 1).saturating_sub(depth)).await?;
        }
    }
    steps.finish().await
}
