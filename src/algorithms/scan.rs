//! Prefix reductions, in place. An exclusive one leaves rank 0's buffer for the caller to fill.

use super::{
    Buffer::*,
    Flow, Kernel, Plan, Reduction, Scheme, Steps, select,
    shapes::{block, blocks, doublings, whole},
    widened::Widened,
};
use allhands_transports::copy;

pub(crate) async fn run(
    steps: &mut Steps<'_>,
    plan: Plan,
    reduction: &Reduction<'_>,
    inclusive: bool,
) -> Flow {
    let Some(mut widened) = Widened::new(steps, reduction)? else {
        return in_own_type(steps, plan, reduction.kernel, inclusive).await;
    };
    let reduction = widened.reduction;
    for range in Widened::blocks(steps.output.len()) {
        let wide = widened.load(steps, range.clone());
        let plan = steps.follow(select::scan(steps.topology, wide.len(), &reduction), wide.len());
        in_own_type(&mut steps.over(None, wide), plan, reduction.kernel, inclusive).await?;
        widened.store(steps, range);
    }
    widened.end(steps);
    Ok(())
}

async fn in_own_type(
    steps: &mut Steps<'_>,
    plan: Plan,
    kernel: &dyn Kernel,
    inclusive: bool,
) -> Flow {
    match plan.scheme {
        Scheme::Doubling => doubling(steps, kernel, inclusive).await?,
        _ => chain(steps, whole(plan.block, kernel.width()), kernel, inclusive).await?,
    }
    // A result of one operand has been through no fold, which would have made its NaNs the usual one.
    if steps.topology.all.me == usize::from(!inclusive) {
        steps.fold(kernel, 0..steps.output.len(), 1, (0, Output, 0), |_| 0, 1);
    }
    Ok(())
}

/// Hillis and Steele's scan, for short buffers: in each of log n steps a rank passes on the total of
/// a run of ranks that ends with itself, and so doubles that run.
async fn doubling(steps: &mut Steps<'_>, kernel: &dyn Kernel, inclusive: bool) -> Flow {
    let (me, size, length) = (steps.topology.all.me, steps.topology.all.size(), steps.output.len());
    let (landing, total) = (0..length, length.next_multiple_of(64));
    steps.reserve(total + length)?;
    copy(&mut steps.engine.scratch.bytes()[total..][..length], &steps.output[0..length]);
    for distance in doublings(size) {
        if me + distance < size {
            steps.send(me + distance, Scratch, total..total + length);
        }
        if me >= distance {
            steps.recv(me - distance, Scratch, landing.clone());
        }
        steps.finish().await?;
        if me < distance || length == 0 {
            continue;
        }
        let (earlier, total) = steps.engine.scratch.bytes().split_at_mut(total);
        let (earlier, output) = (&earlier[..length], &mut steps.output[0..length]);
        prepend(kernel, earlier, &mut total[..length]);
        if inclusive || distance > 1 {
            prepend(kernel, earlier, output);
        } else {
            copy(output, earlier);
        }
    }
    Ok(())
}

/// From each rank to the next, in blocks: n - 1 steps, b bytes a rank, and a fold in rank order.
async fn chain(steps: &mut Steps<'_>, size: usize, kernel: &dyn Kernel, inclusive: bool) -> Flow {
    let (me, ranks, all) =
        (steps.topology.all.me, steps.topology.all.size(), 0..steps.output.len());
    let total = size.min(all.len()).next_multiple_of(64);
    steps.reserve(2 * total)?;
    for range in (0..blocks(all.len(), size)).map(|index| block(&all, size, index)) {
        if me > 0 {
            steps.recv(me - 1, Scratch, 0..range.len());
        }
        // This also frees the last block's total.
        steps.finish().await?;
        let (earlier, rest) = steps.engine.scratch.bytes().split_at_mut(total);
        let (earlier, output) = (&earlier[..range.len()], &mut steps.output[range.clone()]);
        let keeps_total = inclusive || me == 0;
        if keeps_total && me > 0 {
            prepend(kernel, earlier, output);
        } else if !keeps_total {
            copy(&mut rest[..range.len()], output);
            prepend(kernel, earlier, &mut rest[..range.len()]);
            copy(output, earlier);
        }
        match me + 1 {
            next if next == ranks => {}
            next if keeps_total => steps.send(next, Output, range),
            next => steps.send(next, Scratch, total..total + range.len()),
        }
    }
    steps.finish().await
}

fn prepend(kernel: &dyn Kernel, earlier: &[u8], later: &mut [u8]) {
    if !later.is_empty() {
        kernel.fold(later, 2, &|position| (position == 0).then_some(earlier), 1);
    }
}
