//! Recursive doubling, and recursive halving followed by doubling (Rabenseifner's algorithm).
//!
//! Doubling swaps whole buffers in log n steps: for short buffers in large teams. Halving swaps a
//! half, a quarter and so on, then gathers, in 2 log n steps and under 2 b bytes: for medium
//! buffers. Ranks beyond a power of two hand their buffer to a partner and get the result back.

use super::{Buffer::*, Flow, Kernel, RankSet, Steps, shapes::slice_size};

pub(super) async fn butterfly(
    steps: &mut Steps<'_>,
    team: &RankSet,
    kernel: &dyn Kernel,
    halve: bool,
) -> Flow {
    let (length, me, core) = (steps.output.len(), team.me, 1 << team.size().ilog2());
    if me >= core {
        steps.send(team.ranks[me - core], Input, 0..length);
        steps.recv(team.ranks[me - core], Output, 0..length);
        return steps.finish().await;
    }
    // What `position` is responsible for, once it has met the partner at `distance`.
    let slice = slice_size(length, core, kernel.width());
    let share = |position: usize, distance: usize| {
        let first = position / distance * distance;
        if halve {
            (first * slice).min(length)..((first + distance) * slice).min(length)
        } else {
            0..length
        }
    };
    let distances = (0..core.ilog2()).map(|power| 1 << power);
    let extra = team.ranks.get(me + core).copied();
    let mut own = Input;
    steps.reserve(length)?;
    if let Some(extra) = extra {
        steps.recv(extra, Scratch, 0..length);
        steps.finish().await?;
        steps.fold(kernel, 0..length, 2, (0, own, 0), |_| 0, 1);
        own = Output;
    }
    for distance in distances.clone().rev() {
        let (partner, kept) = (me ^ distance, share(me, distance));
        steps.send(team.ranks[partner], own, share(partner, distance));
        steps.recv(team.ranks[partner], Scratch, 0..kept.len());
        steps.finish().await?;
        let ranks = if distance == 1 { steps.topology.all.size() } else { 1 };
        steps.fold(kernel, kept.clone(), 2, (0, own, kept.start), |_| 0, ranks);
        own = Output;
    }
    for distance in distances.take(if halve { usize::MAX } else { 0 }) {
        steps.send(team.ranks[me ^ distance], Output, share(me, distance));
        steps.recv(team.ranks[me ^ distance], Output, share(me ^ distance, distance));
        steps.finish().await?;
    }
    if let Some(extra) = extra {
        steps.send(extra, Output, 0..length);
    }
    steps.finish().await
}
