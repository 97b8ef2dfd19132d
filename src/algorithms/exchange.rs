//! Gather, scatter and alltoall, with even or uneven parts: each part goes straight to where it
//! belongs.

use super::{
    Buffer::*,
    Flow, Plan, Scheme, Spans, Steps, broadcast, select,
    shapes::{block, blocks},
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
pub(crate) async fn gather(steps: &mut Steps<'_>, spans: Spans<'_>, root: usize) -> Flow {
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
    let (is_root, length) = (steps.topology.all.me == root, steps.output.len());
    if plan.scheme == Scheme::Tree {
        return scatter_by_broadcast(steps, spans, root).await;
    }
    exchange(steps, |to| is_root.then(|| spans.of(to)), |from| (from == root).then_some(0..length))
        .await
}

/// For parts so short that a message costs more than all of them: the root sends to a few, not all.
async fn scatter_by_broadcast(steps: &mut Steps<'_>, spans: Spans<'_>, root: usize) -> Flow {
    let (all, mut whole) = (&steps.topology.all, std::mem::take(&mut steps.engine.spare));
    let total = spans.across(0..all.size()).len();
    steps.afford(whole.reserve(total))?;
    let bytes = &mut whole.bytes()[..total];
    if let Some(input) = steps.input.as_ref().filter(|_| all.me == root) {
        for part in (0..all.size()).map(|rank| spans.of(rank)) {
            bytes[part.clone()].copy_from_slice(&input[part]);
        }
    }
    broadcast(&mut steps.over(None, bytes), root).await?;
    let mine = spans.of(all.me);
    steps.output[0..mine.len()].copy_from_slice(&bytes[mine]);
    steps.engine.spare = whole;
    Ok(())
}

#[inline]
pub(crate) async fn alltoall(
    steps: &mut Steps<'_>,
    outgoing: Spans<'_>,
    incoming: Spans<'_>,
) -> Flow {
    let longest = outgoing.longest().max(incoming.longest());
    if let Some(piece) = select::alltoall_piece(steps.topology, longest) {
        return pairwise(steps, piece, outgoing, incoming).await;
    }
    exchange(steps, |to| Some(outgoing.of(to)), |from| Some(incoming.of(from))).await
}

/// One partner and one piece at a time, so that what is in flight stays in the cache.
async fn pairwise(
    steps: &mut Steps<'_>,
    piece: usize,
    outgoing: Spans<'_>,
    incoming: Spans<'_>,
) -> Flow {
    let (me, size) = (steps.topology.all.me, steps.topology.all.size());
    steps.spills = select::spills(steps.topology, steps.output.len());
    // In each round, the ranks of a pair add up to the round's number.
    for peer in (0..size).map(|round| (round + size - me) % size) {
        let (from, to) = (outgoing.of(peer), incoming.of(peer));
        if peer == me {
            steps.copy_in_gaps(from, to.start, select::GAP).await?;
            continue;
        }
        for index in 0..blocks(from.len().max(to.len()), piece) {
            steps.send(peer, Input, block(&from, piece, index));
            steps.recv(peer, Output, block(&to, piece, index));
            steps.wait(steps.ticket).await?;
        }
    }
    steps.finish().await
}
