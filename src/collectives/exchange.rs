//! Gather, scatter and alltoall, with even or uneven parts: each part goes straight to where it
//! belongs, all at once.

use super::Spans;
use crate::engine::{Buffer::*, Flow, Steps};
use std::ops::Range;

/// `outgoing` and `incoming` give the range, if any, that goes to or comes from each rank.
async fn exchange(
    steps: &mut Steps<'_>,
    outgoing: impl Fn(usize) -> Option<Range<usize>>,
    incoming: impl Fn(usize) -> Option<Range<usize>>,
) -> Flow {
    let all = &steps.layout.all;
    steps.engine.algorithm = "direct";
    for (peer, _) in all.others() {
        outgoing(peer).into_iter().for_each(|range| steps.send(peer, Input, range));
        incoming(peer).into_iter().for_each(|range| steps.recv(peer, Output, range));
    }
    steps.finish().await?;
    if let (Some(from), Some(to)) = (outgoing(all.me), incoming(all.me)) {
        steps.copy(from, to.start);
    }
    Ok(())
}

pub(crate) async fn gather(steps: &mut Steps<'_>, spans: Spans<'_>, root: usize) -> Flow {
    let (is_root, length) = (steps.layout.all.me == root, steps.input.map_or(0, <[u8]>::len));
    exchange(steps, |to| (to == root).then_some(0..length), |from| is_root.then(|| spans.of(from)))
        .await
}

pub(crate) async fn scatter(steps: &mut Steps<'_>, spans: Spans<'_>, root: usize) -> Flow {
    let (is_root, length) = (steps.layout.all.me == root, steps.output.len());
    exchange(steps, |to| is_root.then(|| spans.of(to)), |from| (from == root).then_some(0..length))
        .await
}

pub(crate) async fn alltoall(
    steps: &mut Steps<'_>,
    outgoing: Spans<'_>,
    incoming: Spans<'_>,
) -> Flow {
    exchange(steps, |to| Some(outgoing.of(to)), |from| Some(incoming.of(from))).await
}
