//! Allreduce within a host, folding in rank order straight out of shared memory.
//!
//! One shot: each rank posts its buffer, and all fold all of them. Reduce-scatter and allgather, for
//! long buffers: each posts the slices that others own, folds its own, and copies the rest out. Those
//! three stages run on consecutive blocks, so a block costs one round.

use super::super::{
    select::{self, Algorithm},
    shapes::{block, blocks, slice_size, whole},
};
use crate::{
    progress::{Flow, Steps},
    reduce::Kernel,
};
use allhands_transports::copy;
use std::ops::Range;

/// Posts a buffer so short that the call's own overhead would count, if that is the whole
/// algorithm. Returns whether it did, and then the caller meets the others and calls [`quick_fold`].
#[inline]
pub(crate) fn quick_allreduce(steps: &mut Steps<'_>) -> bool {
    let (topology, length) = (steps.topology, steps.output.len());
    let plain = topology.tuning.algorithm.is_none() && topology.tuning.block.is_none();
    let quick = plain
        && topology.is_one_host()
        && select::slots_allreduce(topology, length, 0) == Some(Algorithm::OneShot);
    steps.engine.algorithm = "one-shot";
    quick && draft(steps, 0..length)
}

#[inline]
pub(crate) fn quick_fold(steps: &mut Steps<'_>, kernel: &dyn Kernel) {
    fold(steps, kernel, 0..steps.output.len(), steps.topology.host.size());
}

#[inline]
fn draft(steps: &mut Steps<'_>, range: Range<usize>) -> bool {
    let Some(slots) = &mut steps.engine.slots else { return false };
    copy(slots.open(range.len()).0, &steps.input.unwrap_or(steps.output)[range]);
    true
}

#[inline]
fn fold(steps: &mut Steps<'_>, kernel: &dyn Kernel, range: Range<usize>, ranks: usize) {
    let (Some(slots), host, length @ 1..) =
        (&mut steps.engine.slots, &steps.topology.host, range.len())
    else {
        return;
    };
    let (posts, own) = (slots.open(0).1, steps.input.map(|input| &input[range.clone()]));
    let operand = |member| if member == host.me { own } else { Some(posts.of(member, length)) };
    kernel.fold(&mut steps.output[range], host.size(), &operand, ranks);
}

pub(super) async fn one_shot(steps: &mut Steps<'_>, kernel: &dyn Kernel, ranks: usize) -> Flow {
    let (all, size) =
        (0..steps.output.len(), whole(select::slot_block(steps.topology), kernel.width()));
    steps.engine.algorithm = "one-shot";
    for range in (0..blocks(all.len(), size)).map(|index| block(&all, size, index)) {
        if !draft(steps, range.clone()) {
            steps.copy(range.clone(), range.start);
        } else if steps.post(range.len())? {
            steps.meet().await?;
        }
        fold(steps, kernel, range, ranks);
    }
    Ok(())
}

pub(super) async fn reduce_scatter_allgather(steps: &mut Steps<'_>, kernel: &dyn Kernel) -> Flow {
    let (all, host) = (0..steps.output.len(), &steps.topology.host);
    let slice = slice_size(
        whole(select::slot_block(steps.topology).min(all.len()), kernel.width()),
        host.size(),
        kernel.width(),
    );
    // A post has a part for each owner: its slice of one block, or the poster's own result.
    let (size, stride) = (slice * host.size(), slice.next_multiple_of(64));
    let count = blocks(all.len(), size);
    let part = |index: usize, owner: usize| block(&block(&all, size, index), slice, owner);
    steps.engine.algorithm = "reduce-scatter-allgather";
    for round in 0..count + 2 {
        let Some(slots) = &mut steps.engine.slots else { break };
        let (draft, posts) = slots.open_part(host.me, stride);
        if let Some(mine) =
            round.checked_sub(1).map(|index| part(index, host.me)).filter(|it| !it.is_empty())
        {
            let own = steps.input.map(|input| &input[mine.clone()]);
            let operand = |member| {
                if member == host.me {
                    own
                } else {
                    Some(&posts.part(member, host.me, stride)[..mine.len()])
                }
            };
            kernel.fold(&mut steps.output[mine.clone()], host.size(), &operand, host.size());
            copy(&mut draft[..mine.len()], &steps.output[mine]);
        }
        for (owner, _) in host.others() {
            let (fresh, (draft, posts)) = (part(round, owner), slots.open_part(owner, stride));
            copy(&mut draft[..fresh.len()], &steps.input.unwrap_or(steps.output)[fresh]);
            if let Some(done) = round.checked_sub(2).map(|index| part(index, owner)) {
                copy(
                    &mut steps.output[done.clone()],
                    &posts.part(owner, owner, stride)[..done.len()],
                );
            }
        }
        if round <= count && steps.post(size)? {
            steps.meet().await?;
        }
    }
    Ok(())
}
