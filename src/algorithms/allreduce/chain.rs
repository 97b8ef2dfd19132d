//! Each block goes up the line of ranks, gathering their operands, and its result comes back down.
//!
//! For long buffers on a machine with far more ranks than cores. It moves as many bytes in all as
//! the sliced algorithm, but a rank passes each block on while its core's cache still holds it.

use super::super::shapes::{block, blocks, whole};
use crate::{
    progress::{Buffer::*, Flow, RankSet, Steps},
    reduce::Kernel,
};

pub(super) async fn chain(
    steps: &mut Steps<'_>,
    team: &RankSet,
    size: usize,
    kernel: &dyn Kernel,
) -> Flow {
    let all = 0..steps.output.len();
    let size = whole(size.min(all.len()), kernel.width());
    let count = blocks(all.len(), size);
    let previous = team.me.checked_sub(1).map(|position| team.ranks[position]);
    let next = team.ranks.get(team.me + 1).copied();
    // One block is in flight for each rank further up, so that every core finds work.
    let lag = team.size() - 1 - team.me;
    let ranks = if next.is_none() { steps.topology.all.size() } else { 1 };
    steps.engine.algorithm = "chain";
    steps.engine.scratch.reserve(size);
    for tick in 0..count + lag {
        if tick < count {
            let range = block(&all, size, tick);
            if let Some(previous) = previous {
                steps.recv(previous, Scratch, 0..range.len());
                steps.wait(steps.ticket).await?;
                steps.fold(kernel, range.clone(), 2, (1, Input, range.start), |_| 0, ranks);
            }
            if let Some(next) = next {
                steps.send(next, if previous.is_some() { Output } else { Input }, range);
            }
        }
        if let Some(index) = tick.checked_sub(lag) {
            let range = block(&all, size, index);
            // This overwrites what was sent, which the next rank must have had to answer.
            if let Some(next) = next {
                steps.recv_piece(next, Output, range.clone());
                steps.wait(steps.ticket).await?;
            }
            if let Some(previous) = previous {
                steps.send_piece(previous, Output, range);
            }
        }
    }
    steps.finish().await
}
