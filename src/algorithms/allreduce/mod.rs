//! Allreduce, and so barrier: from a plan to one of the algorithms in this folder.

mod butterfly;
mod one_shot;
mod pair_in_place;
mod reduce_scatter_allgather;
mod slots;

pub(crate) use slots::{quick_draft, quick_fold};

use super::{
    Buffer, Flow, Kernel, Plan, RankSet, Reduction, Scheme, Scratch, Steps, broadcast, select,
    shapes, source, widened::Widened,
};
use allhands_transports::copy;
use reduce_scatter_allgather::{Level, reduce_scatter_allgather};

pub(crate) async fn run(steps: &mut Steps<'_>, plan: Plan, reduction: &Reduction<'_>) -> Flow {
    let (topology, kernel) = (steps.topology, reduction.kernel);
    match plan.scheme {
        Scheme::Slots => slots::one_shot(steps, plan.block, kernel, topology.all.size()).await,
        Scheme::SlicedSlots => slots::sliced(steps, plan.block, kernel).await,
        Scheme::PairInPlace => pair_in_place::pair_in_place(steps, plan.block, kernel).await,
        _ if !topology.is_two_level() || reduction.ordered => {
            over_links(steps, plan, &topology.all, kernel).await
        }
        _ => {
            let Some(mut widened) = Widened::new(steps, reduction)? else {
                return two_level(steps, plan, reduction).await;
            };
            let reduction = widened.reduction;
            for range in Widened::blocks(steps.output.len()) {
                let wide = widened.load(steps, range.clone());
                let plan = select::allreduce(topology, wide.len(), &reduction);
                steps.follow(plan, wide.len());
                two_level(&mut steps.over(None, wide), plan, &reduction).await?;
                widened.store(steps, range);
            }
            widened.end(steps);
            Ok(())
        }
    }
}

async fn over_links(
    steps: &mut Steps<'_>,
    plan: Plan,
    team: &RankSet,
    kernel: &dyn Kernel,
) -> Flow {
    match plan.scheme {
        Scheme::OneShot => one_shot::one_shot(steps, team, kernel).await,
        Scheme::Doubling => butterfly::butterfly(steps, team, kernel, false).await,
        Scheme::Halving => butterfly::butterfly(steps, team, kernel, true).await,
        _ => {
            let level = Level { team: Some(team), owners: plan.fan, lag: plan.depth - 1 };
            reduce_scatter_allgather(steps, &[level], plan.block * plan.fan, kernel).await
        }
    }
}

/// Within each host, between hosts, and within each host again.
async fn two_level(steps: &mut Steps<'_>, plan: Plan, reduction: &Reduction<'_>) -> Flow {
    let (topology, kernel, bytes) = (steps.topology, reduction.kernel, steps.output.len());
    if plan.scheme == Scheme::Chain {
        let within = Level { team: Some(&topology.host), owners: plan.fan, lag: 1 };
        let (team, hosts) = (topology.across.as_ref(), topology.hosts.len());
        let across = Level { team, owners: hosts, lag: plan.depth - 1 };
        return reduce_scatter_allgather(steps, &[within, across], plan.block * plan.fan, kernel)
            .await;
    }
    let within = steps.follow(select::slots(topology), bytes);
    slots::one_shot(steps, within.block, kernel, 1).await?;
    steps.input = None;
    if let Some(leaders) = topology.across.as_ref().filter(|_| topology.host.me == 0) {
        steps.follow(plan, bytes);
        over_links(steps, plan, leaders, kernel).await?;
    }
    steps.follow(within, bytes);
    broadcast::in_slots(steps, within.block, 0).await
}

/// Reduces buffers of `plan.fan` bytes or more where they lie, and shorter ones packed together.
pub(crate) async fn many(
    steps: &mut Steps<'_>,
    plan: Plan,
    buffers: &mut [(usize, &mut [u8])],
    pack: &mut Scratch,
    reduction: &Reduction<'_>,
) -> Flow {
    let is_short = |buffer: &[u8]| buffer.len() < plan.fan;
    steps.afford(pack.reserve(plan.block + plan.fan))?;
    let (mut first, mut filled) = (0, 0);
    for next in 0..=buffers.len() {
        if filled >= plan.block || next == buffers.len() {
            super::allreduce(&mut steps.over(None, &mut pack.bytes()[..filled]), reduction).await?;
            let mut reduced = &*pack.bytes();
            for (_, buffer) in buffers[first..next].iter_mut().filter(|(_, it)| is_short(it)) {
                let (part, rest) = reduced.split_at(buffer.len());
                copy(buffer, part);
                reduced = rest;
            }
            (first, filled) = (next, 0);
        }
        match buffers.get_mut(next) {
            Some((_, buffer)) if is_short(buffer) => {
                copy(&mut pack.bytes()[filled..][..buffer.len()], buffer);
                filled += buffer.len();
            }
            Some((_, buffer)) => super::allreduce(&mut steps.over(None, buffer), reduction).await?,
            None => {}
        }
    }
    Ok(())
}
