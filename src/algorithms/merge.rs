//! A reduction of values whose sizes only their holders know: a binomial tree in rank order.

use super::{Buffer::*, Flow, Steps};
use crate::types::zeroed;
use bytemuck::bytes_of_mut;

/// What a rank does with the values of a run of ranks.
pub(crate) trait Merger {
    /// Adds the value of the run just before this rank's, or just after.
    fn add(&mut self, from: usize, bytes: &[u8], is_earlier: bool) -> Flow;
    /// The value so far.
    fn bytes(&mut self) -> Flow<&[u8]>;
}

/// In each of log n steps, neighbouring runs of ranks join. A run is held by `root` if it has that
/// rank, and otherwise by its first.
pub(crate) async fn run(steps: &mut Steps<'_>, merger: &mut impl Merger, root: usize) -> Flow {
    let (me, size) = (steps.topology.all.me, steps.topology.all.size());
    let holder =
        |rank: usize, run: usize| if rank / run == root / run { root } else { rank / run * run };
    for run in (0..size.next_power_of_two().ilog2()).map(|power| 1 << power) {
        let other = holder(me ^ run, run);
        if other >= size {
            continue;
        }
        if holder(me, 2 * run) != me {
            let bytes = merger.bytes()?;
            let mut length = bytes.len() as u64;
            let mut steps = steps.over(Some(bytes), bytes_of_mut(&mut length));
            steps.send(other, Output, 0..size_of::<u64>());
            steps.send(other, Input, 0..bytes.len());
            return steps.finish().await;
        }
        let mut length = 0_u64;
        receive(steps, other, bytes_of_mut(&mut length)).await?;
        let mut bytes = steps.afford(zeroed(length))?;
        receive(steps, other, &mut bytes).await?;
        merger.add(other, &bytes, other < me)?;
    }
    Ok(())
}

async fn receive(steps: &mut Steps<'_>, from: usize, bytes: &mut [u8]) -> Flow {
    let mut steps = steps.over(None, bytes);
    steps.recv(from, Output, 0..steps.output.len());
    steps.finish().await
}
